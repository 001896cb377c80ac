#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>
#include <utility>

#include "cuda/runtime.hpp"
#include "emulator.hpp"

// Stands in for src/cuda/hardware.cuh.

#define TRIMTAB_KERNEL(threads) void
#define TRIMTAB_KERNEL_WITH_OCCUPANCY(threads, blocks) void
#define TRIMTAB_DEVICE inline
#define TRIMTAB_CONSTANT const

namespace trimtab::cuda {

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "more than a kernel's arguments can be");
  check_range("launch: blocks", shape.blocks, 1, INT32_MAX);
  emulator::check_shared_memory(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  emulator::enqueue(shape.stream, [=] {
    emulator::run_grid(shape.blocks, shape.threads, shape.shared_bytes,
                       [&] { kernel(arguments...); });
  });
}

inline int block_index() { return emulator::position().block; }
inline int block_count() { return emulator::position().blocks; }
inline std::byte* shared_memory() { return emulator::position().shared; }

// A block's threads take turns, so these need no lock. Yielding lets others interleave.
struct Atomics {
  static int32_t atomic_add(int32_t* address, int32_t value) {
    return std::exchange(*address, *address + value);
  }
  static int32_t atomic_max(int32_t* address, int32_t value) {
    return std::exchange(*address, std::max(*address, value));
  }
  static int32_t atomic_min_unsigned(int32_t* address, int32_t value) {
    emulator::yield();
    return std::exchange(*address, static_cast<int32_t>(std::min<uint32_t>(*address, value)));
  }
};

struct Block : Atomics {
  static int index() { return emulator::position().thread; }
  static int size() { return emulator::position().threads; }
  static void sync() { emulator::gather(true, 0); }
  static bool all(bool value) {
    return std::ranges::min(emulator::gather(true, value ? 1 : 0)) == 1;
  }
};

struct Warp : Atomics {
  static int index() { return Block::index() % size(); }
  static constexpr int size() { return 32; }
  static void sync() { emulator::gather(false, 0); }
  static bool all(bool value) {
    return std::ranges::min(emulator::gather(false, value ? 1 : 0)) == 1;
  }
  static int32_t max(int32_t value) {
    return static_cast<int32_t>(std::ranges::max(emulator::gather(false, value)));
  }
  static int32_t sum(int32_t value) {
    const auto values = emulator::gather(false, value);
    return static_cast<int32_t>(std::reduce(values.begin(), values.end()));
  }
  static void store_shared_if(bool condition, int32_t* address, int32_t value) {
    if (condition) *address = value;
  }
  static int popcount(uint32_t bits) { return std::popcount(bits); }

  static uint32_t match(int value) { return find_lanes_with(value, value); }
  static uint32_t ballot(bool value) { return find_lanes_with(1, value ? 1 : 0); }
  static uint32_t find_lanes_with(int expected, int value) {
    const auto values = emulator::gather(false, value);
    uint32_t lanes = 0;
    for (unsigned lane = 0; lane < values.size(); ++lane)
      lanes |= (values[lane] == expected ? 1U : 0U) << lane;
    return lanes;
  }

  template <class T>
  static T shuffle(T value, int lane) {
    int64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    std::memcpy(&value, &emulator::gather(false, bits)[lane], sizeof(T));
    return value;
  }
};

inline void copy_to_shared(int32_t* shared, const int32_t* global) { *shared = *global; }
inline void wait_for_shared_copies() {}

inline uint64_t load_acquire(uint64_t* flag) {
  return std::atomic_ref(*flag).load(std::memory_order_acquire);
}
inline void store_release(uint64_t* flag, uint64_t value) {
  std::atomic_ref(*flag).store(value, std::memory_order_release);
}
inline void pause() {
  std::this_thread::sleep_for(std::chrono::microseconds(50));
  emulator::yield();
}
inline uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

namespace bulk {

inline constexpr bool kAvailable = true;

inline auto copying(std::byte* to, const std::byte* from, uint32_t bytes) {
  emulator::require(
      (std::bit_cast<uintptr_t>(to) | std::bit_cast<uintptr_t>(from) | bytes) % 16 == 0,
      "a misaligned bulk copy");
  return [=] { std::memcpy(to, from, bytes); };
}

inline void fence() {}
inline void init(uint64_t* barrier) { *barrier = 0; }
inline void load(std::byte* shared, const std::byte* global, uint32_t bytes, uint64_t* barrier) {
  // Whatever still needs the tile's old contents has lost them.
  std::memset(shared, 0xee, bytes);
  emulator::defer_load(barrier, copying(shared, global, bytes));
}
inline void await_load(uint64_t* barrier, uint32_t parity) {
  emulator::finish_load(barrier, parity);
}
inline void store(std::byte* global, const std::byte* shared, uint32_t bytes) {
  emulator::defer_store(copying(global, shared, bytes));
}
template <int kPending>
void await_stores() {
  emulator::finish_stores(kPending);
}

}  // namespace bulk
}  // namespace trimtab::cuda

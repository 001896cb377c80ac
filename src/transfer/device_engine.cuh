#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernel.cuh"
#include "transfer/protocol.hpp"
#include "transfer/tile_pipeline.cuh"

namespace trimtab::cuda {

// What a kernel of the device-driven mover knows of its rank.
struct DeviceRank {
  Peers peers;
  Alarm alarm;
  uint64_t timeout_ns;
};

// Runs the protocol inside a kernel. All of a warp's or block's threads make every call; the first
// one signals, waits, and drives the pipeline.
template <class Threads>
class DeviceEngine {
 public:
  TRIMTAB_DEVICE DeviceEngine(const DeviceRank& rank, TilePipeline pipeline)
      : rank_(rank), pipeline_(pipeline) {}

  TRIMTAB_DEVICE bool wait(const Expectation& expected) {
    return Threads::all(Threads::index() > 0 || poll(expected));
  }

  TRIMTAB_DEVICE void signal(uint64_t* flag, uint64_t value) {
    Threads::sync();
    if (Threads::index() == 0) pipeline_.signal(flag, value);
  }

  TRIMTAB_DEVICE void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (pipeline_.takes(to, from, bytes)) {
      if (Threads::index() == 0) pipeline_.copy(to, from, bytes);
      return;
    }
    const RowShape shape{.width = static_cast<int64_t>(bytes),
                         .aligned = aligned_to_packs(reinterpret_cast<uintptr_t>(to) |
                                                     reinterpret_cast<uintptr_t>(from))};
    copy_bytes(ThreadLanes<Threads>{}, shape, from, to);
  }

  TRIMTAB_DEVICE void add(const GradientSum& sum) const {
    add_gradients(ThreadLanes<Threads>{}, rank_.peers, sum);
  }

  // No bulk copy may outlive its block's shared memory.
  TRIMTAB_DEVICE void finish() {
    if (Threads::index() == 0) pipeline_.drain();
  }

 private:
  TRIMTAB_DEVICE bool poll(const Expectation& expected) {
    Fault fault{.phase = expected.phase, .rank = static_cast<int16_t>(expected.peer)};
    const uint64_t start = nanoseconds();
    while (!fault) {
      if (const uint64_t seen = load_acquire(expected.flag); seen >= expected.at_least) {
        if (expected.in_step(seen)) return true;
        fault.kind = Fault::Kind::kOtherOrder;
        break;
      }
      // The peer may itself be waiting for a signal that is still in the pipeline.
      pipeline_.drain();
      if (is_raised(rank_.alarm)) return false;
      if (nanoseconds() > start + rank_.timeout_ns) fault.kind = Fault::Kind::kTimeout;
      pause();
    }
    raise(rank_.alarm, fault, true);
    return false;
  }

  const DeviceRank& rank_;
  TilePipeline pipeline_;
};

}  // namespace trimtab::cuda

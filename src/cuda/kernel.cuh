#pragma once

#include <cstddef>
#include <cstdint>

#include <cuda/hardware.cuh>

#include "lanes/thread_lanes.hpp"
#include "transfer/abort_word.hpp"

// What all kernels share.
namespace trimtab::cuda {

// The whole launch, for loops that need no barrier.
struct Grid {
  TRIMTAB_DEVICE static int index() { return block_index() * Block::size() + Block::index(); }
  TRIMTAB_DEVICE static int size() { return block_count() * Block::size(); }
};

// A block's threads from `kBegin` on, for loops that need no barrier. `all` gives each thread its
// own value.
template <int kBegin>
struct ThreadsFrom {
  TRIMTAB_DEVICE static int index() { return Block::index() - kBegin; }
  TRIMTAB_DEVICE static int size() { return Block::size() - kBegin; }
  TRIMTAB_DEVICE static void sync() {}
  TRIMTAB_DEVICE static bool all(bool value) { return value; }
};

using WarpLanes = ThreadLanes<Warp>;
using BlockLanes = ThreadLanes<Block>;
using GridLanes = ThreadLanes<Grid>;

// The shuffle tells the compiler that a warp agrees on the result, so that it emits no code for
// divergence around the warp's reductions.
TRIMTAB_DEVICE int get_warp_index() { return Warp::shuffle(Block::index() / Warp::size(), 0); }
TRIMTAB_DEVICE bool in_first_warp() { return Block::index() < Warp::size(); }
TRIMTAB_DEVICE int32_t* shared_words() { return reinterpret_cast<int32_t*>(shared_memory()); }

// Whether this rank has a fault, its own or a peer's; if so the host is told. For one thread.
TRIMTAB_DEVICE bool is_raised(const Alarm& alarm) {
  const uint64_t word = alarm.flag != nullptr ? load_acquire(alarm.flag) : 0;
  if (word != 0 && alarm.mirror != nullptr) store_release(&alarm.mirror->word, word);
  return word != 0;
}

// As `is_raised`, for every thread of a large launch: a cached load sees what earlier kernels
// wrote.
TRIMTAB_DEVICE bool was_raised_before_launch(const Alarm& alarm) {
  if (alarm.flag == nullptr || *alarm.flag == 0) return false;
  if (Block::index() == 0) is_raised(alarm);
  return true;
}

// For one thread. If faults race, any of them may be the one that stays.
TRIMTAB_DEVICE void raise(const Alarm& alarm, const Fault& fault, bool tell_peers) {
  if (alarm.flag == nullptr || is_raised(alarm)) return;
  const uint64_t word = abort_word(fault.kind, fault.phase, fault.rank);
  alarm.mirror->value = fault.value;
  alarm.mirror->expected = fault.expected;
  store_release(&alarm.mirror->word, word);
  store_release(alarm.flag, word);
  for (int peer = 0; tell_peers && peer < alarm.domain_size; ++peer) {
    auto* flag = reinterpret_cast<uint64_t*>(alarm.windows[peer] + WindowLayout::abort_flag());
    if (load_acquire(flag) == 0) store_release(flag, word);
  }
}

}  // namespace trimtab::cuda

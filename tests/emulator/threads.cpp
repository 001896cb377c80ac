// A block's threads, as coroutines on the thread of their stream.

// The fortified longjmp rejects jumps between stacks.
#undef _FORTIFY_SOURCE

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <queue>
#include <random>
#include <utility>
#include <vector>

#include "emulator.hpp"

namespace trimtab::emulator {
namespace {

constexpr std::size_t kStackBytes = 64 << 10;
constexpr int kWarpSize = 32;
constexpr std::byte kGarbage{0xcd};

struct Barrier {
  int expected = 0;
  int arrived = 0;
  unsigned generation = 0;
  // Two alternate, since a thread may reach the next barrier before another has read this one.
  std::array<std::vector<int64_t>, 2> values;
};

struct Thread {
  std::jmp_buf context{};
  bool has_started = false;
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  const Barrier* blocked_on = nullptr;
  unsigned generation = 0;
  bool finished = false;

  bool can_run() const {
    return !finished && (blocked_on == nullptr || blocked_on->generation != generation);
  }
};

struct Multiprocessor {
  Position position{};
  const std::function<void()>* kernel = nullptr;
  std::jmp_buf scheduler{};
  std::vector<std::unique_ptr<Thread>> threads;
  std::vector<Barrier> barriers;  // the block's, then each warp's
  std::map<uint64_t*, std::function<void()>> loads;
  std::queue<std::function<void()>> stores;
  std::mt19937 random{0};
};

Multiprocessor& current() {
  thread_local Multiprocessor multiprocessor;
  return multiprocessor;
}

// swapcontext makes a system call for the signal mask, so it only starts each coroutine.
// NOLINTBEGIN(*-avoid-setjmp-longjmp, *-array-to-pointer-decay, *-vararg)
[[gnu::noinline]] void switch_context(std::jmp_buf& from, std::jmp_buf& to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

// A coroutine runs the same thread index of every block.
[[noreturn]] void run_thread() {
  while (true) {
    (*current().kernel)();
    current().threads[current().position.thread]->finished = true;
    yield();
  }
}

[[gnu::noinline]] void resume(Multiprocessor& sm, Thread& thread) {
  if (std::exchange(thread.has_started, true)) {
    switch_context(sm.scheduler, thread.context);
    return;
  }
  if (_setjmp(sm.scheduler) != 0) return;
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}
// NOLINTEND(*-avoid-setjmp-longjmp, *-array-to-pointer-decay, *-vararg)

void start_threads(Multiprocessor& sm, int threads) {
  while (std::ssize(sm.threads) < threads) sm.threads.push_back(std::make_unique<Thread>());
  sm.barriers.assign(1 + (threads + kWarpSize - 1) / kWarpSize,
                     {.expected = kWarpSize, .values = {}});
  sm.barriers[0].expected = threads;
  for (Barrier& barrier : sm.barriers) barrier.values.fill(std::vector<int64_t>(barrier.expected));
  for (int index = 0; index < threads; ++index) {
    Thread& thread = *sm.threads[index];
    thread.blocked_on = nullptr;
    thread.finished = false;
  }
}

void run_block(Multiprocessor& sm) {
  start_threads(sm, sm.position.threads);
  std::vector<int> order(sm.position.threads);
  std::iota(order.begin(), order.end(), 0);
  while (!order.empty()) {
    std::ranges::shuffle(order, sm.random);
    bool ran = false;
    for (const int index : order) {
      if (!sm.threads[index]->can_run()) continue;
      ran = true;
      sm.position.thread = index;
      resume(sm, *sm.threads[index]);
    }
    require(ran, "threads wait at a barrier that others never reach");
    std::erase_if(order, [&](int index) { return sm.threads[index]->finished; });
  }
  require(sm.loads.empty() && sm.stores.empty(), "a block ended with bulk copies in flight");
}

}  // namespace

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::cerr << "emulated GPU: " << otherwise << '\n';
  std::abort();
}

void run_grid(int blocks, int threads, std::size_t shared_bytes,
              const std::function<void()>& kernel) {
  constexpr std::size_t kGuardBytes = 4096;
  Multiprocessor& sm = current();
  sm.kernel = &kernel;
  for (int block = 0; block < blocks; ++block) {
    std::vector shared(shared_bytes + kGuardBytes, kGarbage);
    sm.position = {
        .thread = 0, .threads = threads, .block = block, .blocks = blocks, .shared = shared.data()};
    run_block(sm);
    require(std::cmp_equal(std::ranges::count(std::span(shared).last(kGuardBytes), kGarbage),
                           kGuardBytes),
            "a write past shared memory");
  }
}

const Position& position() { return current().position; }

void yield() { switch_context(current().threads[position().thread]->context, current().scheduler); }

std::span<const int64_t> gather(bool whole_block, int64_t value) {
  Multiprocessor& sm = current();
  const int index = sm.position.thread;
  Barrier& barrier = sm.barriers[whole_block ? 0 : 1 + index / kWarpSize];
  Thread& thread = *sm.threads[index];
  std::vector<int64_t>& values = barrier.values.at(barrier.generation % 2);
  values[index % barrier.expected] = value;
  thread.blocked_on = &barrier;
  thread.generation = barrier.generation;
  if (++barrier.arrived == barrier.expected) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
  yield();
  return values;
}

void defer_load(uint64_t* barrier, std::function<void()> copy) {
  require(current().loads.emplace(barrier, std::move(copy)).second, "two loads on one barrier");
}

void finish_load(uint64_t* barrier, uint32_t parity) {
  const auto load = current().loads.extract(barrier);
  require(!load.empty() && (*barrier)++ % 2 == parity, "a wait for the wrong phase of a barrier");
  load.mapped()();
}

void defer_store(std::function<void()> copy) { current().stores.push(std::move(copy)); }

void finish_stores(std::size_t pending) {
  for (auto& stores = current().stores; stores.size() > pending; stores.pop()) stores.front()();
}

}  // namespace trimtab::emulator

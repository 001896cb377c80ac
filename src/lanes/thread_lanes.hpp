#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes/shared.hpp"

namespace trimtab {

// Lanes as threads that run together. `Threads` supplies the hardware, such as a CUDA warp or
// block. It needs index, size, sync, all and the atomics. The reductions, `scan`,
// `compact` and `for_each_ranked` also need operations that only a warp has.
template <class Threads>
struct ThreadLanes {
  static constexpr int kPackBytes = 16;
  // Warps are many and sum many rows. Blocks are few and sum few rows, with more registers each.
  static constexpr bool kIsWarp = requires { Threads::match(0); };
  static constexpr int kPacksInFlight = kIsWarp ? 2 : 6;
  static constexpr int kTermsInFlight = kIsWarp ? 4 : 2;
  static constexpr bool kNeedsAlignedPacks = true;

  Threads threads;

  TRIMTAB_SHARED int index() const { return threads.index(); }
  TRIMTAB_SHARED int size() const { return threads.size(); }

  template <class T>
  TRIMTAB_SHARED T add_across(T value) const {
    for (int step = size() / 2; step > 0; step /= 2)
      value += threads.shuffle(value, index() ^ step);
    return value;
  }

  // The first barrier keeps a fast lane from overwriting what a slow one has yet to read.
  template <class F>
  TRIMTAB_SHARED void for_each(int count, F f) const {
    threads.sync();
    TRIMTAB_NO_UNROLL
    for (int i = index(); i < count; i += size()) f(i);
    threads.sync();
  }

  template <class F>
  TRIMTAB_SHARED void once(F f) const {
    threads.sync();
    if (index() == 0) f();
    threads.sync();
  }

  // A 64-bit value must be below 2^62.
  template <class T = int32_t, class Value>
  TRIMTAB_SHARED T max(int count, Value value) const {
    T best = 0;
    TRIMTAB_NO_UNROLL
    for (int i = index(); i < count; i += size()) best = greater<T>(best, value(i));
    if constexpr (sizeof(T) == sizeof(int32_t)) {
      return threads.max(best);
    } else {
      const int32_t high = threads.max(static_cast<int32_t>(best >> 31));
      const auto low = static_cast<int32_t>(best & INT32_MAX);
      return (T{high} << 31) + threads.max(best >> 31 == high ? low : 0);
    }
  }

  template <class Value>
  TRIMTAB_SHARED int64_t sum(int count, Value value) const {
    int64_t total = 0;
    TRIMTAB_NO_UNROLL
    for (int i = index(); i < count; i += size()) total += value(i);
    // Two independent 32-bit reductions are exact while a lane's total is below 2^50.
    constexpr int kLowBits = 24;
    const int32_t low = threads.sum(static_cast<int32_t>(total & ((1 << kLowBits) - 1)));
    return (int64_t{threads.sum(static_cast<int32_t>(total >> kLowBits))} << kLowBits) + low;
  }

  // Each lane takes a run of items, so the lanes talk once however long the scan is.
  template <class Value>
  TRIMTAB_SHARED int32_t scan(int count, Value value, int32_t* out) const {
    const int run = ceil_div(count, size());
    const int begin = index() * run;
    const int end = lesser(begin + run, count);
    int32_t own = 0;
    for (int i = begin; i < end; ++i) own += value(i);

    int32_t through = own;
    for (int step = 1; step < size(); step *= 2) {
      const int32_t earlier = threads.shuffle(through, greater(index() - step, 0));
      if (index() >= step) through += earlier;
    }
    const int32_t total = threads.shuffle(through, size() - 1);

    threads.sync();
    int32_t before = through - own;
    for (int i = begin; i < end; ++i) {
      const int32_t next = value(i);
      out[i] = before;
      before += next;
    }
    threads.sync();
    return total;
  }

  template <class Value>
  TRIMTAB_SHARED bool scan_columns(int rows, int columns, Value value, int32_t* out) const {
    // A batch of loads is in flight before the first store, which could alias them.
    constexpr int kBatch = 16;
    uint32_t bits = 0;
    for_each(columns, [&](int column) {
      uint32_t total = 0;
      out[column] = 0;
      for (int first = 0; first < rows; first += kBatch) {
        uint32_t batch[kBatch];
        for (int i = 0; i < kBatch; ++i) batch[i] = first + i < rows ? value(first + i, column) : 0;
        for (int i = 0; i < kBatch; ++i) {
          total += batch[i];
          bits |= batch[i] | total;
          const std::ptrdiff_t below = first + i + 1;
          if (below <= rows) out[below * columns + column] = static_cast<int32_t>(total);
        }
      }
    });
    return threads.all(bits >> 31U == 0);
  }

  template <class Value, class Predicate, class T>
  TRIMTAB_SHARED int compact(int count, Value value, Predicate is_kept, T* out) const {
    int out_size = 0;
    TRIMTAB_NO_UNROLL
    for (int first = 0; first < count; first += size()) {
      const T item = value(lesser(first + index(), count - 1));
      const bool keeps = first + index() < count && is_kept(item);
      const uint32_t keeping_lanes = threads.ballot(keeps);
      if (keeps) out[out_size + threads.popcount(keeping_lanes & lower_lanes())] = item;
      out_size += threads.popcount(keeping_lanes);
    }
    threads.sync();
    return out_size;
  }

  template <class Key>
  TRIMTAB_SHARED void histogram(int count, Key key, int32_t* counters) const {
    for_each(count, [&](int i) {
      if (const int bin = key(i); bin >= 0) threads.atomic_add(counters + bin, 1);
    });
  }

  template <class Key, class F>
  TRIMTAB_SHARED void for_each_ranked(int count, Key key, int32_t* counters, F f) const {
    threads.sync();
    for (int i = index(); i - index() < count; i += size()) {
      const int bin = i < count ? key(i) : -1;
      const uint32_t same_bin = threads.match(bin);
      const int ahead = threads.popcount(same_bin & lower_lanes());
      const int32_t counted = bin >= 0 ? counters[bin] : 0;
      threads.sync();
      if (bin >= 0) {
        if (ahead == 0) counters[bin] = counted + threads.popcount(same_bin);
        f(i, counted + ahead);
      }
      threads.sync();
    }
  }

  // Every item is inserted into its sorted list at once. Where an insertion displaces a larger
  // item, it goes on to insert that one. The unsigned form of -1, the end of a list, is the
  // largest.
  TRIMTAB_SHARED void link(int count, const int32_t* keys, int32_t* first, int32_t* next) const {
    TRIMTAB_NO_UNROLL
    for (int i = index(); i < count; i += size()) next[i] = -1;
    for_each(count, [&](int i) {
      if (keys[i] < 0) return;
      int32_t* pointer = first + keys[i];
      for (int32_t item = i;;) {
        const int32_t other = threads.atomic_min_unsigned(pointer, item);
        if (other < 0) return;
        pointer = next + lesser(item, other);
        item = greater(item, other);
      }
    });
  }

  TRIMTAB_SHARED uint32_t lower_lanes() const { return (1U << static_cast<unsigned>(index())) - 1; }
};

}  // namespace trimtab

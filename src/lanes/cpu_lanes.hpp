#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes/shared.hpp"
#include "trimtab/simd.hpp"

#ifdef __clang__
#define TRIMTAB_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define TRIMTAB_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace trimtab {

// Lanes as loops that the compiler vectorises.
struct CpuLanes {
  static constexpr int kPackBytes = 128;
  static constexpr int kPacksInFlight = 1;
  static constexpr int kTermsInFlight = 1;
  static constexpr bool kNeedsAlignedPacks = false;

  static constexpr int index() { return 0; }
  static constexpr int size() { return 1; }
  static constexpr float add_across(float value) { return value; }

  template <class F>
  TRIMTAB_SHARED static void for_each(int count, F f) {
    TRIMTAB_INDEPENDENT_ITERATIONS
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F>
  TRIMTAB_SHARED static void once(F f) {
    f();
  }

  template <class T = int32_t, class Value>
  TRIMTAB_SHARED static T max(int count, Value value) {
    T best = 0;
    for (int i = 0; i < count; ++i) best = greater<T>(best, value(i));
    return best;
  }

  template <class Value>
  TRIMTAB_SHARED static int64_t sum(int count, Value value) {
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += value(i);
    return total;
  }

  template <class Value>
  TRIMTAB_SHARED static int32_t scan(int count, Value value, int32_t* out) {
    int32_t total = 0;
    for (int i = 0; i < count; ++i) {
      const int32_t next = value(i);
      out[i] = total;
      total += next;
    }
    return total;
  }

  // Fills out [rows + 1, columns]. Returns whether every value and running sum was below 2^31.
  template <class Value>
  TRIMTAB_SHARED static bool scan_columns(int rows, int columns, Value value, int32_t* out) {
    uint32_t bits = 0;
    for_each(columns, [&](int column) { out[column] = 0; });
    for (int row = 0; row < rows; ++row, out += columns) {
      int32_t* below = out + columns;
      TRIMTAB_INDEPENDENT_ITERATIONS
      for (int column = 0; column < columns; ++column) {
        const uint32_t next = value(row, column);
        const uint32_t total = static_cast<uint32_t>(out[column]) + next;
        below[column] = static_cast<int32_t>(total);
        bits |= next | total;
      }
    }
    return bits >> 31U == 0;
  }

  template <class Value, class Predicate, class T>
  TRIMTAB_SHARED static int compact(int count, Value value, Predicate is_kept, T* out) {
    int size = 0;
    for (int i = 0; i < count; ++i) {
      out[size] = value(i);
      size += is_kept(out[size]) ? 1 : 0;
    }
    return size;
  }

  // A negative key skips its item.
  template <class Key>
  TRIMTAB_SHARED static void histogram(int count, Key key, int32_t* counters) {
    for_each_ranked(count, key, counters, [](int, int) {});
  }

  template <class Key, class F>
  TRIMTAB_SHARED static void for_each_ranked(int count, Key key, int32_t* counters, F f) {
    for (int i = 0; i < count; ++i) {
      if (const int bin = key(i); bin >= 0) f(i, counters[bin]++);
    }
  }

  // Prepends each item to the list first[key]. A negative key is on no list.
  TRIMTAB_SHARED static void link(int count, const int32_t* keys, int32_t* first, int32_t* next) {
    for (int i = count - 1; i >= 0; --i) {
      const int key = keys[i];
      next[i] = key >= 0 ? first[key] : -1;
      if (key >= 0) first[key] = i;
    }
  }
};

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::target("avx2,bmi,bmi2")]] auto with_avx2(Body body) {
  return body(CpuLanes{});
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,bmi,bmi2,avx512f,avx512vl,avx512bw,avx512dq")]] auto with_avx512(
    Body body) {
  return body(CpuLanes{});
}
#endif

// Runs body(lanes) compiled for the current instruction set. Everything is inlined into one
// function per set, so no wide instruction leaks into a symbol that other code shares.
template <class Body>
auto with_cpu_lanes(Body body) {
#ifdef __x86_64__
  const Simd level = current_simd();
  if (level == Simd::kAvx512) return with_avx512(body);
  if (level == Simd::kAvx2) return with_avx2(body);
#endif
  return body(CpuLanes{});
}

}  // namespace trimtab

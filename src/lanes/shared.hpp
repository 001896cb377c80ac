#pragma once

// Logic that runs on both CPUs and GPUs is a template over a *lanes* type. Every lane runs the
// same code with the same values, and memory is written only inside these operations:
//
//   for_each(n, f)        f(i) for each i, in any order
//   once(f)               f() on one lane
//   max / sum(n, value)   reduces value(i); max is over values >= 0
//   scan(n, value, out)   out[i] = the sum of value(j) for j < i; returns the total
//   scan_columns          running sums down the columns of a matrix
//   compact               writes the values that satisfy a predicate, in order; returns how many
//   histogram             ++counters[key(i)] for each i, in any order
//   for_each_ranked       f(i, counters[key(i)]++) as if in rising order of i
//   link                  chains the items that share a key, in rising order
//
// Each operation's writes are visible to all lanes when it returns.

// Forced inlining lets a CPU caller's instruction set reach the loops.
#ifdef __CUDACC__
#define TRIMTAB_SHARED __host__ __device__ __forceinline__
#else
#define TRIMTAB_SHARED [[gnu::always_inline]] inline
#endif

// Unrolling a loop of few iterations only makes a kernel fetch more instructions.
#ifdef __CUDA_ARCH__
#define TRIMTAB_UNROLL _Pragma("unroll")
#define TRIMTAB_NO_UNROLL _Pragma("unroll 1")
#else
#define TRIMTAB_UNROLL
#define TRIMTAB_NO_UNROLL
#endif

namespace trimtab {

// By value: std::min would take a constant's address, which device code cannot.
template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// Both values are computed first, so the compiler emits a select and no branch.
template <class T>
constexpr T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

}  // namespace trimtab

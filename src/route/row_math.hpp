#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

#include "lanes/shared.hpp"
#include "trimtab/rows.hpp"

namespace trimtab {

enum class BFloat16 : uint16_t {};

constexpr float widen(float value) { return value; }
constexpr float widen(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U);
}

// Rounds to nearest even, as PyTorch does.
template <class T>
constexpr T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    return static_cast<BFloat16>(is_nan ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
  }
}

// Calls body(T{}) for the type that `scalar` names.
template <class Body>
TRIMTAB_SHARED void with_scalar(Scalar scalar, Body body) {
  if (scalar == Scalar::kFloat32) {
    body(float{});
  } else {
    body(BFloat16{});
  }
}

// What one lane moves at once: `kRuns` runs, `stride` apart, of N neighbours. A run is a few vector
// registers on a CPU and one 16-byte access on a GPU, where several in flight hide the latency.
template <class T, int N, int kRuns = 1>
struct Pack {
  static constexpr int kSize = N * kRuns;
  struct alignas(lesser<std::size_t>(sizeof(T) * N, 16)) Run {
    T values[N];
  };
  Run runs[kRuns];

  constexpr T& operator[](int i) { return runs[i / N].values[i % N]; }

  // On a GPU, `load` and `store` take addresses in global memory.
  TRIMTAB_SHARED static Pack load(const T* from, int stride) {
    Pack pack{};
    for (int run = 0; run < kRuns; ++run) {
#ifdef __CUDA_ARCH__
      __builtin_assume(__isGlobal(from));
      pack.runs[run] = *reinterpret_cast<const Run*>(from + run * stride);
#else
      std::memcpy(&pack.runs[run], from + run * stride, sizeof(Run));
#endif
    }
    return pack;
  }

  TRIMTAB_SHARED void widen_to(float* values) const {
    for (int i = 0; i < kSize; ++i) values[i] = widen(runs[i / N].values[i % N]);
  }

  TRIMTAB_SHARED void add_to(float* totals, float weight) const {
    float values[kSize];
    widen_to(values);
    if (weight == 1) {
      for (int i = 0; i < kSize; ++i) totals[i] += values[i];
    } else {
      for (int i = 0; i < kSize; ++i) totals[i] += weight * values[i];
    }
  }

  TRIMTAB_SHARED static Pack narrow_from(const float* values) {
    Pack pack{};
    int i = 0;
#ifdef __CUDA_ARCH__
    // One instruction rounds two values.
    for (; std::is_same_v<T, BFloat16> && i + 1 < kSize; i += 2) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(values[i], values[i + 1]);
      std::memcpy(&pack[i], &pair, sizeof(pair));
    }
#endif
    for (; i < kSize; ++i) pack[i] = narrow<T>(values[i]);
    return pack;
  }

  TRIMTAB_SHARED void store(T* to, int stride) const {
    for (int run = 0; run < kRuns; ++run) {
#ifdef __CUDA_ARCH__
      // The compiler may split an ordinary 16-byte assignment into narrower stores.
      if constexpr (sizeof(Run) == sizeof(int4)) {
        int4 bits;
        std::memcpy(&bits, &runs[run], sizeof(bits));
        __stwb(reinterpret_cast<int4*>(to + run * stride), bits);
      } else {
        *reinterpret_cast<Run*>(to + run * stride) = runs[run];
      }
#else
      std::memcpy(to + run * stride, &runs[run], sizeof(Run));
#endif
    }
  }
};

struct RowShape {
  int64_t width;
  bool aligned;  // whether every row involved starts on 16 bytes
};

constexpr bool aligned_to_packs(uintptr_t addresses_and_strides) {
  return addresses_and_strides % 16 == 0;
}

// Calls visit(Pack{}, offset, stride) over this lane's share of a row, `kRuns` runs at a time.
template <class T, int kRuns, class Lanes, class Visit>
TRIMTAB_SHARED void for_each_pack(Lanes lanes, RowShape shape, Visit visit) {
  constexpr int kWide = Lanes::kPackBytes / sizeof(T);
  const int64_t packed =
      shape.aligned || !Lanes::kNeedsAlignedPacks ? shape.width / kWide * kWide : 0;
  const int stride = lanes.size() * kWide;
  int64_t at = int64_t{kWide} * lanes.index();
  if constexpr (kRuns > 1) {
    const int64_t reach = int64_t{stride} * kRuns;
    TRIMTAB_NO_UNROLL
    for (; at + reach - stride < packed; at += reach) visit(Pack<T, kWide, kRuns>{}, at, stride);
  }
  TRIMTAB_NO_UNROLL
  for (; at < packed; at += stride) visit(Pack<T, kWide>{}, at, 0);
  TRIMTAB_NO_UNROLL
  for (at = packed + lanes.index(); at < shape.width; at += lanes.size())
    visit(Pack<T, 1>{}, at, 0);
}

template <class T>
struct Term {
  const T* row;
  float weight;
};

// out = the sum of term(0), term(1), ... in that order, in fp32. A term may be `out` itself.
template <class T, class Lanes, class TermAt>
TRIMTAB_SHARED void sum_terms(Lanes lanes, RowShape shape, int terms, TermAt term_at, T* out) {
  constexpr int kBatch = Lanes::kTermsInFlight;
  const auto sum_pack = [&]<class P>(P /*pack*/, int64_t at, int stride) {
    float total[P::kSize] = {};
    TRIMTAB_NO_UNROLL
    for (int first = 0; first < terms; first += kBatch) {
      // All loads of a batch are in flight before the first addition.
      float weights[kBatch];
      P packs[kBatch];
      TRIMTAB_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const Term<T> term = term_at(lesser(first + k, terms - 1));
        weights[k] = term.weight;
        if (first + k < terms) packs[k] = P::load(term.row + at, stride);
      }
      TRIMTAB_UNROLL
      for (int k = 0; k < kBatch && first + k < terms; ++k) packs[k].add_to(total, weights[k]);
    }
    P::narrow_from(total).store(out + at, stride);
  };
  for_each_pack<T, Lanes::kPacksInFlight>(lanes, shape, sum_pack);
}

// Returns the sum of all lanes' `partial_sums`, in a fixed order. It overwrites them.
template <class Lanes, int kCount>
TRIMTAB_SHARED float add_partial_sums(Lanes lanes, float (&partial_sums)[kCount]) {
  TRIMTAB_UNROLL
  for (int half = kCount / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial_sums[i] += partial_sums[half + i];
  }
  return lanes.add_across(partial_sums[0]);
}

template <class T, class Lanes>
TRIMTAB_SHARED float dot(Lanes lanes, RowShape shape, const T* left, const T* right) {
  constexpr int kWide = Lanes::kPackBytes / sizeof(T);
  float partial[kWide] = {};
  for_each_pack<T, Lanes::kPacksInFlight>(lanes, shape,
                                          [&]<class P>(P /*pack*/, int64_t at, int stride) {
                                            P a = P::load(left + at, stride);
                                            P b = P::load(right + at, stride);
                                            for (int i = 0; i < P::kSize; ++i)
                                              partial[i % kWide] += widen(a[i]) * widen(b[i]);
                                          });
  return add_partial_sums(lanes, partial);
}

// In every float format that has a NaN, a value of these bytes is one.
inline constexpr std::byte kNanByte{0xff};

// In these two, `shape.width` counts bytes.
template <class Lanes>
TRIMTAB_SHARED void copy_bytes(Lanes lanes, RowShape shape, const std::byte* from, std::byte* to) {
  for_each_pack<std::byte, Lanes::kPacksInFlight>(
      lanes, shape, [&]<class P>(P /*pack*/, int64_t at, int stride) {
        P::load(from + at, stride).store(to + at, stride);
      });
}

template <class Lanes>
TRIMTAB_SHARED void fill_bytes(Lanes lanes, RowShape shape, std::byte value, std::byte* to) {
  for_each_pack<std::byte, 1>(lanes, shape, [&]<class P>(P pack, int64_t at, int stride) {
    for (int i = 0; i < P::kSize; ++i) pack[i] = value;
    pack.store(to + at, stride);
  });
}

template <class Lanes>
TRIMTAB_SHARED void fill_nan(Lanes lanes, std::byte* to, std::size_t bytes) {
  const bool aligned = aligned_to_packs(reinterpret_cast<uintptr_t>(to));
  fill_bytes(lanes, {.width = static_cast<int64_t>(bytes), .aligned = aligned}, kNanByte, to);
}

}  // namespace trimtab

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace trimtab {

/// The number formats that trimtab can sum. Sums accumulate in fp32 and round once.
enum class Scalar : uint8_t { kFloat32, kBFloat16 };

constexpr int size_of(Scalar scalar) { return scalar == Scalar::kFloat32 ? 4 : 2; }

/// A view of a [count, width] matrix whose rows are contiguous.
template <class Void>
struct BasicRows {
  Void* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  Scalar scalar = Scalar::kFloat32;
  int64_t stride = 0;  ///< the elements from one row to the next; 0 means `width`

  constexpr int64_t get_stride() const { return stride != 0 ? stride : width; }
};
using Rows = BasicRows<void>;
using ConstRows = BasicRows<const void>;

/// Links tokens to the rows of their routes.
struct RowMap {
  std::span<const int32_t> rows;  ///< [tokens, top_k], each row at most once; -1 for no route
  int top_k = 1;
  std::span<const float> weights{};  ///< [tokens, top_k]; empty means all ones
};

/// routed[rows[t, k]] = weights[t, k] * tokens[t]. Rows that no route names are left alone.
void scatter_rows(ConstRows tokens, const RowMap& map, Rows routed);

/// tokens[t] = the sum over k, in top-k order, of weights[t, k] * routed[rows[t, k]].
/// `routed_tail` continues the row numbers of `routed`.
void combine_rows(ConstRows routed, const RowMap& map, Rows tokens, ConstRows routed_tail = {});

/// As `combine_rows`, but the sum starts from tokens[t].
void add_rows(ConstRows routed, const RowMap& map, Rows tokens);

/// dots[t, k] = tokens[t] . routed[rows[t, k]], or 0 for no route: the gradient of the weights.
void dot_rows(ConstRows tokens, const RowMap& map, ConstRows routed, std::span<float> dots);

}  // namespace trimtab

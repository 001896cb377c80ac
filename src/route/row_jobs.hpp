#pragma once

#include <cstdint>

#include "lanes/shared.hpp"
#include "route/row_math.hpp"
#include "support/errors.hpp"
#include "trimtab/rows.hpp"

namespace trimtab {

enum class RowOp : uint8_t { kScatter, kCombine, kAdd, kDot };

// A matrix that a job reads or writes. `stride` is in elements.
struct RowArray {
  const void* data;
  int64_t count;
  int64_t stride;

  template <class T>
  constexpr T* get_row(int64_t row) const {
    // NOLINTNEXTLINE(*-const-cast): only an operation's output, given as `Rows`, is written
    return static_cast<T*>(const_cast<void*>(data)) + row * stride;
  }
};

// The arguments of one operation of rows.hpp, in a form that a kernel can take.
struct RowJob {
  Scalar scalar;
  RowShape shape;
  int top_k;
  const int32_t* rows;
  const float* weights;
  RowArray tokens;
  RowArray routed;
  RowArray routed_tail;  // continues the row numbers of `routed`
  float* dots;
};

template <class TokenVoid, class RoutedVoid>
RowJob make_row_job(BasicRows<TokenVoid> tokens, const RowMap& map, BasicRows<RoutedVoid> routed,
                    ConstRows routed_tail = {}, std::span<float> dots = {}) {
  check_size("rows: the row map", map.rows.size(), tokens.count * map.top_k);
  if (!map.weights.empty()) check_size("rows: weights", map.weights.size(), map.rows.size());
  uintptr_t address_bits = 0;
  const auto convert = [&](const auto& rows) {
    if (rows.scalar != tokens.scalar) refuse("rows: tokens and routed rows differ in type");
    check_size("rows: a routed row", rows.width, tokens.width);
    check_range("rows: stride", rows.get_stride(), rows.width, INT64_MAX);
    address_bits |= std::bit_cast<uintptr_t>(rows.data) |
                    static_cast<uintptr_t>(rows.get_stride() * size_of(rows.scalar));
    return RowArray{.data = rows.data, .count = rows.count, .stride = rows.get_stride()};
  };
  RowJob job{.scalar = tokens.scalar,
             .shape = {.width = tokens.width, .aligned = false},
             .top_k = map.top_k,
             .rows = map.rows.data(),
             .weights = map.weights.empty() ? nullptr : map.weights.data(),
             .tokens = convert(tokens),
             .routed = convert(routed),
             .routed_tail = routed_tail.count > 0 ? convert(routed_tail) : RowArray{},
             .dots = dots.data()};
  job.shape.aligned = aligned_to_packs(address_bits);
  return job;
}

// One token's part of a job, over `width` columns from `first_column`. A row past the end counts as
// no route.
template <class T, class Lanes>
class TokenJob {
 public:
  // `terms` is scratch space for `count_terms(job)` elements, which all lanes share.
  TRIMTAB_SHARED TokenJob(Lanes lanes, const RowJob& job, int64_t token, int64_t first_column,
                          int64_t width, Term<T>* terms)
      : lanes_(lanes),
        job_(job),
        first_route_(token * job.top_k),
        first_column_(first_column),
        shape_{.width = width, .aligned = job.shape.aligned},
        token_(job.tokens.get_row<T>(token) + first_column),
        terms_(terms) {}

  template <RowOp kOp>
  TRIMTAB_SHARED void run() const {
    if constexpr (kOp == RowOp::kScatter) scatter();
    if constexpr (kOp == RowOp::kCombine) sum_listed_terms(list_terms(terms_));
    if constexpr (kOp == RowOp::kAdd) add();
    if constexpr (kOp == RowOp::kDot) compute_dots();
  }

  TRIMTAB_SHARED void fill_token_with_nan() const {
    fill_nan(lanes_, reinterpret_cast<std::byte*>(token_), shape_.width * sizeof(T));
  }

 private:
  // Returns null if route `k` has no row.
  TRIMTAB_SHARED const T* find_row(int k) const {
    const int64_t row = job_.rows[first_route_ + k];
    if (row < 0 || row >= job_.routed.count + job_.routed_tail.count) return nullptr;
    const bool is_tail = row >= job_.routed.count;
    return first_column_ + (is_tail ? job_.routed_tail.get_row<T>(row - job_.routed.count)
                                    : job_.routed.get_row<T>(row));
  }

  // Lists the routes that have rows, in top-k order, and returns their number. On a GPU the lanes
  // share this address arithmetic, which would otherwise cost more than the sums.
  TRIMTAB_SHARED int list_terms(Term<T>* terms) const {
    const auto get_term = [&](int k) {
      return Term<T>{find_row(k), job_.weights != nullptr ? job_.weights[first_route_ + k] : 1.0F};
    };
    return lanes_.compact(
        job_.top_k, get_term, [](const Term<T>& term) { return term.row != nullptr; }, terms);
  }

  TRIMTAB_SHARED void sum_listed_terms(int count) const {
    sum_terms(lanes_, shape_, count, [&](int k) { return terms_[k]; }, token_);
  }

  // The token is read once. Without weights its bits are copied, so it may hold any data.
  TRIMTAB_SHARED void scatter() const {
    const int count = list_terms(terms_);
    const auto scatter_pack = [&]<class P>(P /*pack*/, int64_t column, int stride) {
      const P pack = P::load(token_ + column, stride);
      TRIMTAB_NO_UNROLL
      for (int k = 0; k < count; ++k) {
        const Term<T> term = terms_[k];
        T* row = const_cast<T*>(term.row) + column;  // NOLINT(*-const-cast): it is the output
        if (job_.weights == nullptr) {
          pack.store(row, stride);
          continue;
        }
        float values[P::kSize];
        pack.widen_to(values);
        for (float& value : values) value *= term.weight;
        P::narrow_from(values).store(row, stride);
      }
    };
    if (count > 0) for_each_pack<T, Lanes::kPacksInFlight>(lanes_, shape_, scatter_pack);
  }

  TRIMTAB_SHARED void add() const {
    lanes_.once([&] { terms_[0] = {token_, 1.0F}; });
    if (const int count = list_terms(terms_ + 1); count > 0) sum_listed_terms(count + 1);
  }

  TRIMTAB_SHARED void compute_dots() const {
    for (int k = 0; k < job_.top_k; ++k) {
      const T* row = find_row(k);
      const float product = row != nullptr ? dot<T>(lanes_, shape_, token_, row) : 0.0F;
      if (lanes_.index() == 0) job_.dots[first_route_ + k] = product;
    }
  }

  Lanes lanes_;
  const RowJob& job_;
  int64_t first_route_;
  int64_t first_column_;
  RowShape shape_;
  T* token_;
  Term<T>* terms_;
};

constexpr int count_terms(const RowJob& job) { return job.top_k + 1; }

}  // namespace trimtab

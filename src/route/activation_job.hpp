#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "lanes/shared.hpp"
#include "route/activation_math.hpp"
#include "route/row_math.hpp"
#include "support/errors.hpp"
#include "trimtab/activation.hpp"

namespace trimtab {

// The arguments of `activate_rows` or its backward, in a form that a kernel can take. Absent arrays
// are null.
struct ActivationJob {
  ActivationMath math;
  GateLayout layout;
  bool is_swiglu;
  Scalar scalar;
  RowShape shape;  // of the output
  int64_t row_count;
  int64_t route_count;
  int64_t expert_count;
  const void* pre_activation;
  const int32_t* row_routes;
  const float* route_weights;
  const void* bias;
  const int32_t* ends;
  void* output;
  void* grad_pre_activation;
  float* grad_weights;
};

// `grad_pre_activation` is null for the forward pass.
inline ActivationJob make_activation_job(const Activation& activation,
                                         const ActivationInputs& inputs, Rows output,
                                         const Rows* grad_pre_activation = nullptr,
                                         std::span<float> grad_weights = {}) {
  const int64_t inner_width = output.width * (activation.layout == GateLayout::kUngated ? 1 : 2);
  auto address_bits = static_cast<uintptr_t>(output.width * size_of(output.scalar));
  const auto check_rows = [&](const char* name, const auto& rows, int64_t count, int64_t width) {
    if (rows.count != count || rows.width != width || rows.scalar != output.scalar ||
        rows.get_stride() != width) {
      refuse("activation: ", name, " has shape [", rows.count, ", ", rows.width, "], expected [",
             count, ", ", width, "], contiguous and of the output's type");
    }
    address_bits |= std::bit_cast<uintptr_t>(rows.data);
  };
  check_rows("output", output, output.count, output.width);
  check_rows("pre_activation", inputs.pre_activation, output.count, inner_width);
  if (grad_pre_activation != nullptr)
    check_rows("grad_pre_activation", *grad_pre_activation, output.count, inner_width);
  if (inputs.bias.count > 0) check_rows("bias", inputs.bias, std::ssize(inputs.ends), inner_width);
  const bool has_routes = !inputs.row_routes.empty();
  if (has_routes) check_size("activation: row_routes", inputs.row_routes.size(), output.count);
  if (!grad_weights.empty())
    check_size("activation: grad_weights", grad_weights.size(), inputs.route_weights.size());
  return {
      .math = ActivationMath(activation),
      .layout = activation.layout,
      .is_swiglu = activation.function == ActivationFunction::kSilu &&
                   activation.layout == GateLayout::kHalves && activation.alpha == 1 &&
                   std::isinf(activation.limit) && activation.up_offset == 0 &&
                   inputs.bias.count == 0,
      .scalar = output.scalar,
      .shape = {.width = output.width, .aligned = aligned_to_packs(address_bits)},
      .row_count = output.count,
      .route_count = std::ssize(inputs.route_weights),
      .expert_count = inputs.bias.count,
      .pre_activation = inputs.pre_activation.data,
      .row_routes = has_routes ? inputs.row_routes.data() : nullptr,
      .route_weights = inputs.route_weights.data(),
      .bias = inputs.bias.count > 0 ? inputs.bias.data : nullptr,
      .ends = inputs.ends.data(),
      .output = output.data,
      .grad_pre_activation = grad_pre_activation != nullptr ? grad_pre_activation->data : nullptr,
      .grad_weights = has_routes && !grad_weights.empty() ? grad_weights.data() : nullptr};
}

// One row of a job. `kIsSwiglu` is `ActivationJob::is_swiglu`.
template <class T, GateLayout kLayout, bool kIsSwiglu, bool kIsBackward>
class ActivationRow {
 public:
  template <class Lanes>
  TRIMTAB_SHARED static void run(Lanes lanes, const ActivationJob& job, int64_t row) {
    float weight = 1;
    const int32_t route = job.row_routes != nullptr ? job.row_routes[row] : 0;
    if (job.row_routes != nullptr) {
      if (route < 0 || route >= job.route_count) return;
      weight = job.route_weights[route];
    }
    const int64_t width = job.shape.width;
    const int64_t inner_width = kIsGated ? 2 * width : width;
    const T* pre_activation = static_cast<const T*>(job.pre_activation) + row * inner_width;
    const T* bias = kIsSwiglu ? nullptr : find_bias(job, row, inner_width);
    T* output = static_cast<T*>(job.output) + row * width;

    constexpr int kSumCount = Lanes::kPackBytes / sizeof(T);
    float partial_sums[kSumCount] = {};
    const Row arguments{
        .math = job.math,
        .weight = weight,
        .width = width,
        .pre_activation = pre_activation,
        .bias = bias,
        .output = output,
        .gradient =
            kIsBackward ? static_cast<T*>(job.grad_pre_activation) + row * inner_width : nullptr};
    for_each_pack<T, 1>(lanes, job.shape, [&]<class P>(P /*pack*/, int64_t column, int /*stride*/) {
      run_pack<P>(arguments, column, partial_sums);
    });
    if (!kIsBackward || job.grad_weights == nullptr) return;
    const float grad_weight = add_partial_sums(lanes, partial_sums);
    if (lanes.index() == 0) job.grad_weights[route] = grad_weight;
  }

 private:
  static constexpr bool kIsGated = kLayout != GateLayout::kUngated;
  static constexpr bool kIsInterleaved = kLayout == GateLayout::kInterleaved;

  struct Row {
    ActivationMath math{Activation{}};
    float weight = 1;
    int64_t width = 0;
    const T* pre_activation;
    const T* bias;
    T* output;
    T* gradient;
  };

  // The backward pass adds the terms of the weight's gradient to `partial_sums`.
  template <class P>
  TRIMTAB_SHARED static void run_pack(const Row& row, int64_t column, float* partial_sums) {
    constexpr int kSize = P::kSize;
    float inputs[2 * kSize] = {};
    float outputs[kSize];
    load<P>(row.pre_activation, column, row.width, inputs);
    if constexpr (kIsBackward) P::load(row.output + column, 0).widen_to(outputs);
    if (row.bias != nullptr) {
      float biases[2 * kSize] = {};
      load<P>(row.bias, column, row.width, biases);
      for (int i = 0; i < 2 * kSize; ++i) inputs[i] += biases[i];
    }
    for (int i = 0; i < kSize; ++i) {
      const int gate = kIsInterleaved ? 2 * i : i;
      const int up = kIsInterleaved ? 2 * i + 1 : kSize + i;
      const ActivationValue result =
          row.math.template evaluate<kIsSwiglu, kIsGated>(inputs[gate], inputs[up]);
      if constexpr (kIsBackward) {
        partial_sums[i] += outputs[i] * result.value;
        inputs[gate] = outputs[i] * row.weight * result.gate_derivative;
        inputs[up] = outputs[i] * row.weight * result.up_derivative;
      }
      outputs[i] = result.value * row.weight;
    }
    P::narrow_from(outputs).store(row.output + column, 0);
    if constexpr (kIsBackward)
      P::narrow_from(inputs).store(row.gradient + get_first_offset(column), 0);
    if constexpr (kIsBackward && kIsGated)
      P::narrow_from(inputs + kSize)
          .store(row.gradient + get_second_offset(column, row.width, kSize), 0);
  }

  // An output pack at `column` comes from two packs of the pre-activation, at these offsets.
  static constexpr int64_t get_first_offset(int64_t column) {
    return kIsInterleaved ? 2 * column : column;
  }
  static constexpr int64_t get_second_offset(int64_t column, int64_t width, int pack_size) {
    return kIsInterleaved ? 2 * column + pack_size : width + column;
  }

  template <class P>
  TRIMTAB_SHARED static void load(const T* row, int64_t column, int64_t width, float* values) {
    P::load(row + get_first_offset(column), 0).widen_to(values);
    if constexpr (kIsGated)
      P::load(row + get_second_offset(column, width, P::kSize), 0).widen_to(values + P::kSize);
  }

  TRIMTAB_SHARED static const T* find_bias(const ActivationJob& job, int64_t row, int64_t width) {
    if (job.bias == nullptr) return nullptr;
    int64_t expert = 0;
    for (int64_t last = job.expert_count - 1; expert < last;) {
      const int64_t middle = (expert + last) / 2;
      if (row < job.ends[middle]) {
        last = middle;
      } else {
        expert = middle + 1;
      }
    }
    return static_cast<const T*>(job.bias) + expert * width;
  }
};

// Calls body(std::type_identity<Row>{}) with the `ActivationRow` type that `job` needs.
template <bool kIsBackward, class Body>
void select_activation_row(const ActivationJob& job, Body body) {
  const auto select_layout = [&]<class T>(T) {
    using enum GateLayout;
    if (job.is_swiglu) {
      body(std::type_identity<ActivationRow<T, kHalves, true, kIsBackward>>{});
    } else if (job.layout == kHalves) {
      body(std::type_identity<ActivationRow<T, kHalves, false, kIsBackward>>{});
    } else if (job.layout == kInterleaved) {
      body(std::type_identity<ActivationRow<T, kInterleaved, false, kIsBackward>>{});
    } else {
      body(std::type_identity<ActivationRow<T, kUngated, false, kIsBackward>>{});
    }
  };
  job.scalar == Scalar::kFloat32 ? select_layout(float{}) : select_layout(BFloat16{});
}

}  // namespace trimtab

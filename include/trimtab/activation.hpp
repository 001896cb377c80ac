#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "trimtab/rows.hpp"

namespace trimtab {

enum class ActivationFunction : uint8_t {
  kSilu,         ///< x * sigmoid(alpha * x)
  kGeluTanh,     ///< GELU in its tanh approximation
  kReluSquared,  ///< max(x, 0)^2
};

/// Where a row of the pre-activation has the gate and up values.
enum class GateLayout : uint8_t {
  kHalves,       ///< all gate values, then all up values
  kInterleaved,  ///< gate, up, gate, up, ...
  kUngated,      ///< gate values alone
};

/// function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), computed in fp32.
struct Activation {
  ActivationFunction function = ActivationFunction::kSilu;
  GateLayout layout = GateLayout::kHalves;
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

struct ActivationInputs {
  ConstRows pre_activation;
  /// [rows]: each row's index into `route_weights`. A row with -1 is skipped. If this is empty, no
  /// row is skipped and every weight is 1.
  std::span<const int32_t> row_routes{};
  std::span<const float> route_weights{};
  /// [experts, width], added to the pre-activation. It has no rows if the experts have no bias.
  ConstRows bias{};
  /// [experts]: where each expert's rows end. Only a bias needs it.
  std::span<const int32_t> ends{};
};

/// output[row] = weight * activation(pre_activation[row] + bias).
void activate_rows(const Activation& activation, const ActivationInputs& inputs, Rows output);

/// The gradients of `activate_rows`. `output` holds the output's gradient on entry, and the
/// recomputed output on return. `grad_weights` is indexed as `route_weights`, and may be empty; the
/// elements that no row names are left alone.
void activate_rows_backward(const Activation& activation, const ActivationInputs& inputs,
                            Rows output, Rows grad_pre_activation, std::span<float> grad_weights);

}  // namespace trimtab

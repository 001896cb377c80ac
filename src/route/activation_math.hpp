#pragma once

#include <bit>
#include <cstdint>
#include <numbers>

#include "lanes/shared.hpp"
#include "trimtab/activation.hpp"

// The activations on single values, without branches, so that a CPU's loops vectorize.
namespace trimtab {

// The relative error is about 1e-7 on a CPU. A GPU uses its exponential unit, whose error grows to
// 1e-6 at an argument of 10.
TRIMTAB_SHARED float compute_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float power = 0;
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -std::numbers::log2e_v<float>));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
#else
  constexpr float kMaxArgument = 80;
  // Adding this rounds to an integer, and leaves the integer in the low bits.
  constexpr float kRounder = 12582912;
  const float argument = lesser(greater(-x, -kMaxArgument), kMaxArgument);
  // exp(argument) = 2^n * exp(r), where ln 2 is split so that n times its high part is exact.
  const float rounded = argument * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = argument - n * (355.0F / 512) + n * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (1.0F / 2 +
                        r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127U) << 23U);
  return (x < -kMaxArgument ? 0.0F : 1.0F) / (1 + series * power);
#endif
}

struct ActivationValue {
  float value;
  float gate_derivative;
  float up_derivative;
};

// Every function is x * factor(x). The factor is sigmoid(x * (linear + cubic * x^2)) or max(x, 0).
struct ActivationMath {
  float linear;
  float cubic;
  float limit;
  float up_offset;
  bool is_relu;

  constexpr explicit ActivationMath(const Activation& activation)
      : linear(is_gelu(activation) ? 1.59576912F : activation.alpha),
        cubic(is_gelu(activation) ? 1.59576912F * 0.044715F : 0),
        limit(activation.limit),
        up_offset(activation.up_offset),
        is_relu(activation.function == ActivationFunction::kReluSquared) {}

  // SwiGLU needs none of the parameters, and `kIsSwiglu` leaves out their instructions. As in
  // PyTorch 2.16, a clamp passes NaN on, and has no gradient where its input equals the limit.
  template <bool kIsSwiglu, bool kIsGated>
  TRIMTAB_SHARED ActivationValue evaluate(float gate, float up) const {
    if constexpr (kIsSwiglu) {
      const float sigmoid = compute_sigmoid(gate);
      const float silu = gate * sigmoid;
      return {silu * up, up * (sigmoid + silu * (1 - sigmoid)), silu};
    } else {
      const float x = lesser(gate, limit);
      const float square_term = cubic * x * x;
      const float sigmoid = compute_sigmoid(x * (linear + square_term));
      const float factor = is_relu ? greater(x, 0.0F) : sigmoid;
      const float function = x * factor;
      const float sigmoid_term = function * (1 - sigmoid) * (linear + 3 * square_term);
      const float derivative = factor + (is_relu ? factor : sigmoid_term);
      const float scale = kIsGated ? lesser(greater(up, -limit), limit) + up_offset : 1;
      const float gate_derivative = derivative * scale;
      const float magnitude = greater(up, -up);
      return {function * scale, gate >= limit ? 0 : gate_derivative,
              magnitude >= limit ? 0 : function};
    }
  }

 private:
  static constexpr bool is_gelu(const Activation& activation) {
    return activation.function == ActivationFunction::kGeluTanh;
  }
};

}  // namespace trimtab

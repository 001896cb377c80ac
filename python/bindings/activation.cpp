#include "trimtab/activation.hpp"

#include "bindings.hpp"
#include "row_arrays.hpp"
#include "trimtab/cuda/rows.hpp"

namespace trimtab::python {
namespace {

using namespace nb::literals;

// Without `grad_pre_activation` this is the forward pass.
void activate(const Activation& activation, const Input& pre_activation,
              const std::optional<Input>& row_routes, const std::optional<Input>& route_weights,
              const std::optional<Input>& bias, const std::optional<Input>& ends,
              const Output& output, OptionalStream stream,
              const std::optional<Output>& grad_pre_activation,
              const std::optional<Output>& grad_weights) {
  const Memory memory = get_memory(stream);
  const ActivationInputs inputs{
      .pre_activation = get_rows<const void>({"pre_activation", pre_activation, memory}),
      .row_routes = get_optional_span<const int32_t>("row_routes", row_routes, memory),
      .route_weights = get_optional_span<const float>("route_weights", route_weights, memory),
      .bias = bias ? get_rows<const void>({"bias", *bias, memory}) : ConstRows{},
      .ends = get_optional_span<const int32_t>("ends", ends, memory)};
  const Rows rows = get_rows<void>({"output", Input(output), memory});
  if (!grad_pre_activation) {
    run_on_device(
        pre_activation, stream, [&] { activate_rows(activation, inputs, rows); },
        [&](auto on) { cuda::activate_rows(activation, inputs, rows, on); });
    return;
  }
  const Rows gradient =
      get_rows<void>({"grad_pre_activation", Input(*grad_pre_activation), memory});
  const auto weights = get_optional_span<float>("grad_weights", grad_weights, memory);
  run_on_device(
      pre_activation, stream,
      [&] { activate_rows_backward(activation, inputs, rows, gradient, weights); },
      [&](auto on) {
        cuda::activate_rows_backward(activation, inputs, rows, gradient, weights, on);
      });
}

}  // namespace

void bind_activation(nb::module_& module) {
  nb::enum_<ActivationFunction>(module, "ActivationFunction")
      .value("silu", ActivationFunction::kSilu)
      .value("gelu_tanh", ActivationFunction::kGeluTanh)
      .value("relu_squared", ActivationFunction::kReluSquared);
  nb::enum_<GateLayout>(module, "GateLayout")
      .value("halves", GateLayout::kHalves)
      .value("interleaved", GateLayout::kInterleaved)
      .value("ungated", GateLayout::kUngated);
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<ActivationFunction, GateLayout, float, float, float>(), "function"_a,
           "layout"_a, "alpha"_a, "limit"_a, "up_offset"_a);
  module.def("activate_rows", &activate, "activation"_a, "pre_activation"_a, "row_routes"_a.none(),
             "route_weights"_a.none(), "bias"_a.none(), "ends"_a.none(), "output"_a,
             "stream"_a.none(), "grad_pre_activation"_a = nb::none(),
             "grad_weights"_a = nb::none());
}

}  // namespace trimtab::python

#pragma once

#include <nanobind/stl/optional.h>

#include <optional>

#include "arrays.hpp"
#include "streams.hpp"
#include "trimtab/dispatch.hpp"
#include "trimtab/rows.hpp"

// What the bindings of operations that run on a CPU or a GPU share.
namespace trimtab::python {

template <class Void>
BasicRows<Void> get_rows(const Argument& argument) {
  constexpr nb::dlpack::dtype kBFloat16{
      .code = static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), .bits = 16, .lanes = 1};
  argument.check_dimensions(2, "[rows, width]");
  if (!argument.holds<float>() && argument.array.dtype() != kBFloat16)
    argument.refuse_dtype("float32 or bfloat16");
  const Input& array = argument.array;
  const bool is_contiguous = argument.is_contiguous();
  if (!is_contiguous && ((array.shape(1) > 1 && array.stride(1) != 1) || array.stride(0) <= 0))
    refuse(argument.name, " has strides [", array.stride(0), ", ", array.stride(1),
           "], expected contiguous rows");
  return {.data = argument.get_strided_data(),
          .count = static_cast<int64_t>(array.shape(0)),
          .width = static_cast<int64_t>(array.shape(1)),
          .scalar = argument.holds<float>() ? Scalar::kFloat32 : Scalar::kBFloat16,
          .stride = is_contiguous ? 0 : array.stride(0)};
}

// An absent array gives an empty span.
template <class T, class Array>
std::span<T> get_optional_span(std::string_view name, const std::optional<Array>& array,
                               Memory memory) {
  return array ? Argument{name, Input(*array), memory}.template span<T>() : std::span<T>();
}

inline SortedRoutes get_sorted_routes(const Output& rows, const Output& ends,
                                      const std::optional<Output>& row_routes, Memory memory) {
  return {.rows = Argument{"rows", Input(rows), memory}.span<int32_t>(),
          .ends = Argument{"ends", Input(ends), memory}.span<int32_t>(),
          .row_routes = get_optional_span<int32_t>("row_routes", row_routes, memory)};
}

// With a stream the work is enqueued on it, for arrays on its GPU; without, it is done on the CPU.
using OptionalStream = std::optional<uintptr_t>;

inline Memory get_memory(OptionalStream stream) { return stream ? Memory::kDevice : Memory::kHost; }

// Calls on_cpu(), or on_gpu(stream) on the GPU of `array`, without the GIL. `on_gpu` must be
// generic, so that a build without CUDA does not instantiate it.
template <class OnCpu, class OnGpu>
void run_on_device(const Input& array, OptionalStream stream, OnCpu on_cpu,
                   [[maybe_unused]] OnGpu on_gpu) {
  [[maybe_unused]] const int device = array.device_id();
  const nb::gil_scoped_release released;
  if (!stream) {
    on_cpu();
    return;
  }
#ifdef TRIMTAB_WITH_CUDA
  on_gpu(enter(device, *stream));
#else
  refuse("trimtab was built without CUDA");
#endif
}

}  // namespace trimtab::python

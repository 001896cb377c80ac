#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "support/errors.hpp"

namespace trimtab::python {

namespace nb = nanobind;

// Types are checked by hand: nanobind would convert in silence, or refuse without naming the value.
using Input = nb::ndarray<nb::ro>;
using Output = nb::ndarray<>;
using Table = nb::ndarray<nb::numpy, int32_t>;
using ConstTable = nb::ndarray<nb::numpy, const int32_t>;

enum class Memory : uint8_t { kHost, kDevice };

#ifdef TRIMTAB_EMULATED_CUDA
using DeviceTag = nb::device::cpu;
#else
using DeviceTag = nb::device::cuda;
#endif

std::string name_of(nb::dlpack::dtype dtype);

// An array that a caller gave us, with the name to use in errors.
struct Argument {
  std::string_view name;
  const Input& array;
  Memory memory = Memory::kHost;

  std::string shape_text() const;
  bool is_contiguous() const;
  // Throws unless the array is contiguous and in `memory`.
  void* data() const;
  // Throws unless the array is in `memory`.
  void* get_strided_data() const;
  void check_dimensions(std::size_t expected, std::string_view axes) const;

  template <class T>
  bool holds() const {
    return array.dtype() == nb::dtype<std::remove_const_t<T>>();
  }

  template <class T>
  std::span<T> span() const {
    if (!holds<T>()) refuse_dtype(name_of(nb::dtype<std::remove_const_t<T>>()));
    return {static_cast<T*>(data()), array.size()};
  }

  // Calls body(span) with the array's own index type.
  template <class Body>
  auto with_indices(Body body) const {
    if (holds<int32_t>()) return body(span<const int32_t>());
    if (!holds<int64_t>()) refuse_dtype("int32 or int64");
    return body(span<const int64_t>());
  }

  [[noreturn]] void refuse_dtype(std::string_view expected) const;
};

// Any integer array or sequence as contiguous int32 or int64: the same memory if it already is.
Input as_indices(std::string_view name, nb::handle value);

// A new NumPy array, and its memory.
template <class T>
nb::ndarray<nb::numpy, T> new_array(std::span<const std::size_t> shape) {
  std::size_t size = 1;
  for (const std::size_t extent : shape) size *= extent;
  T* data = std::make_unique_for_overwrite<T[]>(size).release();
  const nb::capsule owner(
      data, [](void* memory) noexcept { std::default_delete<T[]>()(static_cast<T*>(memory)); });
  return {data, shape.size(), shape.data(), owner};
}

inline Table new_table(std::initializer_list<std::size_t> shape) {
  return new_array<int32_t>(shape);
}

template <class Array>
auto span_of(const Array& array) {
  return std::span(array.data(), array.size());
}

}  // namespace trimtab::python

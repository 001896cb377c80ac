#include "arrays.hpp"

namespace trimtab::python {

std::string name_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const int bits = dtype.bits;
  switch (static_cast<Code>(dtype.code)) {
    case Code::Int:
      return concat("int", bits);
    case Code::UInt:
      return concat("uint", bits);
    case Code::Bfloat:
      return concat("bfloat", bits);
    case Code::Complex:
      return concat("complex", bits);
    case Code::Bool:
      return "bool";
    default:
      return concat("float", bits);
  }
}

std::string Argument::shape_text() const {
  std::string text;
  for (std::size_t axis = 0; axis < array.ndim(); ++axis)
    text += concat(axis > 0 ? ", " : "", array.shape(axis));
  return concat("[", text, "]");
}

bool Argument::is_contiguous() const {
  int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return array.size() == 0;
    stride *= static_cast<int64_t>(array.shape(axis));
  }
  return true;
}

void* Argument::data() const {
  if (!is_contiguous()) refuse(name, " is not contiguous");
  return get_strided_data();
}

void* Argument::get_strided_data() const {
  const int type = array.device_type();
  const bool on_host = type == nb::device::cpu::value || type == nb::device::cuda_host::value;
  if (memory == Memory::kHost && !on_host) refuse(name, " is on a GPU, expected host memory");
  if (memory == Memory::kDevice && type != DeviceTag::value)
    refuse(name, " is not on a CUDA device");
  return const_cast<void*>(array.data());  // NOLINT(*-const-cast): outputs arrive as `Output`
}

void Argument::check_dimensions(std::size_t expected, std::string_view axes) const {
  if (array.ndim() != expected) refuse(name, " has shape ", shape_text(), ", expected ", axes);
}

void Argument::refuse_dtype(std::string_view expected) const {
  throw nb::type_error(
      concat(name, " has dtype ", name_of(array.dtype()), ", expected ", expected).c_str());
}

Input as_indices(std::string_view name, nb::handle value) {
  Input array;
  const Argument argument{.name = name, .array = array};
  if (nb::try_cast(value, array, false)) {
    const bool usable =
        (argument.holds<int32_t>() || argument.holds<int64_t>()) && argument.is_contiguous();
    if (usable || array.device_type() != nb::device::cpu::value) return array;
    const auto code = static_cast<nb::dlpack::dtype_code>(array.dtype().code);
    if (code != nb::dlpack::dtype_code::Int && code != nb::dlpack::dtype_code::UInt)
      argument.refuse_dtype("integers");
  }
  const nb::object given = nb::module_::import_("numpy").attr("asarray")(value);
  const nb::object dtype = given.attr("dtype");
  if (!nb::cast<bool>(nb::str("iu").attr("__contains__")(dtype.attr("kind")))) {
    throw nb::type_error(
        concat(name, " has dtype ", nb::str(dtype).c_str(), ", expected integers").c_str());
  }
  return nb::cast<Input>(given.attr("astype")("int64", "C"));
}

}  // namespace trimtab::python

#include "trimtab/rows.hpp"

#include <nanobind/stl/optional.h>

#include <sys/mman.h>

#include <memory>
#include <optional>

#include "arrays.hpp"
#include "bindings.hpp"
#include "row_arrays.hpp"
#include "trimtab/cuda/routes.hpp"
#include "trimtab/cuda/rows.hpp"
#include "trimtab/route.hpp"

namespace trimtab::python {
namespace {

using namespace nb::literals;

RowMap get_row_map(const Input& rows, const std::optional<Input>& weights, Memory memory) {
  const Argument argument{"rows", rows, memory};
  argument.check_dimensions(2, "[tokens, top_k]");
  return {.rows = argument.span<const int32_t>(),
          .top_k = static_cast<int>(rows.shape(1)),
          .weights = get_optional_span<const float>("weights", weights, memory)};
}

// The arguments that scatter, combine and add have in common.
struct RowArguments {
  ConstRows source;
  RowMap map;
  Rows out;

  RowArguments(const Input& source_array, const Input& rows, const std::optional<Input>& weights,
               const Output& out_array, Memory memory)
      : source(get_rows<const void>({"source", source_array, memory})),
        map(get_row_map(rows, weights, memory)),
        out(get_rows<void>({"out", Input(out_array), memory})) {}
};

void scatter(const Input& source, const Input& rows, const std::optional<Input>& weights,
             const Output& out, OptionalStream stream) {
  const RowArguments job(source, rows, weights, out, get_memory(stream));
  run_on_device(
      rows, stream, [&] { scatter_rows(job.source, job.map, job.out); },
      [&](auto on) { cuda::scatter_rows(job.source, job.map, job.out, on); });
}

void combine(const Input& source, const Input& rows, const std::optional<Input>& weights,
             const Output& out, OptionalStream stream, const std::optional<Input>& source_tail,
             const std::optional<cuda::Alarm>& alarm) {
  const RowArguments job(source, rows, weights, out, get_memory(stream));
  const ConstRows tail =
      source_tail ? get_rows<const void>({"source_tail", *source_tail, get_memory(stream)})
                  : ConstRows{};
  run_on_device(
      rows, stream, [&] { combine_rows(job.source, job.map, job.out, tail); },
      [&](auto on) {
        cuda::combine_rows(job.source, job.map, job.out, on, tail, alarm.value_or(cuda::Alarm{}));
      });
}

void add(const Input& source, const Input& rows, const std::optional<Input>& weights,
         const Output& out, OptionalStream stream) {
  const RowArguments job(source, rows, weights, out, get_memory(stream));
  run_on_device(
      rows, stream, [&] { add_rows(job.source, job.map, job.out); },
      [&](auto on) { cuda::add_rows(job.source, job.map, job.out, on); });
}

void compute_dots(const Input& tokens, const Input& rows, const Input& routed, const Output& out,
                  OptionalStream stream) {
  const Memory memory = get_memory(stream);
  const ConstRows left = get_rows<const void>({"tokens", tokens, memory});
  const ConstRows right = get_rows<const void>({"routed", routed, memory});
  const RowMap map = get_row_map(rows, std::nullopt, memory);
  const auto products = Argument{"out", Input(out), memory}.span<float>();
  run_on_device(
      rows, stream, [&] { dot_rows(left, map, right, products); },
      [&](auto on) { cuda::dot_rows(left, map, right, products, on); });
}

void list_routes(const Input& routing_map, const Output& out, OptionalStream stream) {
  const Argument map{"routing_map", routing_map, get_memory(stream)};
  const Input listed(out);
  const Argument ids{"out", listed, get_memory(stream)};
  map.check_dimensions(2, "[tokens, experts]");
  ids.check_dimensions(2, "[tokens, top_k]");
  const auto cells = map.span<const bool>();
  const auto words = ids.span<int32_t>();
  const auto experts = static_cast<int>(routing_map.shape(1));
  const auto top_k = static_cast<int>(out.shape(1));
  run_on_device(
      routing_map, stream, [&] { ids_from_map(cells, experts, top_k, words); },
      [&](auto on) { cuda::ids_from_map(cells, experts, top_k, words, on); });
}

#ifdef TRIMTAB_WITH_CUDA
void copy_groups(const Input& source, const Input& ends, const Output& out, uintptr_t stream,
                 const std::optional<cuda::Alarm>& alarm) {
  const auto get_bytes = [](std::string_view name, const Input& array) {
    return std::span(static_cast<std::byte*>(Argument{name, array, Memory::kDevice}.data()),
                     array.nbytes());
  };
  cuda::copy_nonempty_groups(get_bytes("source", source), on_gpu<const int32_t>("ends", ends),
                             get_bytes("out", Input(out)), enter(source, stream),
                             alarm.value_or(cuda::Alarm{}));
}
#endif

// A hint, so its failure is no error.
void prefer_huge_pages([[maybe_unused]] const Output& array) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2U << 20U;
  void* start = Argument{"array", Input(array)}.data();
  std::size_t bytes = array.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("prefer_huge_pages", &prefer_huge_pages, "array"_a);
  const nb::class_<cuda::Alarm> alarm(module, "Alarm");
  module.def("scatter_rows", &scatter, "source"_a, "rows"_a, "weights"_a.none(), "out"_a,
             "stream"_a.none());
  module.def("combine_rows", &combine, "source"_a, "rows"_a, "weights"_a.none(), "out"_a,
             "stream"_a.none(), "source_tail"_a = nb::none(), "alarm"_a = nb::none());
  module.def("add_rows", &add, "source"_a, "rows"_a, "weights"_a.none(), "out"_a,
             "stream"_a.none());
  module.def("dot_rows", &compute_dots, "tokens"_a, "rows"_a, "routed"_a, "out"_a,
             "stream"_a.none());
#ifdef TRIMTAB_WITH_CUDA
  module.def("copy_nonempty_groups", &copy_groups, "source"_a, "ends"_a, "out"_a, "stream"_a,
             "alarm"_a.none());
#endif
  module.def("ids_from_map", &list_routes, "routing_map"_a, "out"_a, "stream"_a.none());
}

}  // namespace trimtab::python

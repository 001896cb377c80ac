#include <nanobind/stl/optional.h>

#include <optional>

#include "arrays.hpp"
#include "bindings.hpp"
#include "row_arrays.hpp"
#include "trimtab/report.hpp"
#include "trimtab/route.hpp"

namespace trimtab::python {
namespace {

using namespace nb::literals;

// None if a rank refused its input, since only that rank knows why.
std::optional<Plan> plan_reports(SharedPlanner& planner, const Input& reports,
                                 const std::optional<Input>& layout) {
  const auto slots =
      layout ? Argument{"layout", *layout}.span<const int32_t>() : std::span<const int32_t>();
  const auto words = Argument{"reports", reports}.span<const int32_t>();
  const nb::gil_scoped_release released;
  const Fault fault = find_fault(planner.topology(), words);
  if (fault.kind == Fault::Kind::kBadInput) return std::nullopt;
  if (fault.kind >= Fault::Kind::kTimeout) throw PeerError(describe(fault));
  if (fault) refuse(describe(fault));
  const std::scoped_lock lock(planner.mutex);
  return planner.plan(load_in(planner.topology(), words.data()), slots);
}

void report(const Topology& topology, const Call& call, const Input& ids, const Output& out) {
  const auto words = Argument{"out", Input(out)}.span<int32_t>();
  Argument{"ids", ids}.with_indices([&](auto span) {
    const nb::gil_scoped_release released;
    write_report(topology, call, span, words);
  });
}

void reroute(const Plan& plan, int source, const Input& ids, const Output& out) {
  Argument{"ids", ids}.with_indices([&]<class Id>(std::span<const Id> experts) {
    const auto physical = Argument{"out", Input(out)}.span<Id>();
    const nb::gil_scoped_release released;
    Router(plan.topology(), source).reroute(plan, experts, physical);
  });
}

void sort(const Topology& topology, const Input& physical, int capacity, const Output& out) {
  const auto rows = Argument{"out", Input(out)}.span<int32_t>();
  Argument{"physical", physical}.with_indices([&](auto ids) {
    const nb::gil_scoped_release released;
    Router(topology, 0).sort(ids, rows, capacity);
  });
}

void sort_ranks(const Topology& topology, const Input& physical, int top_k, int capacity,
                const Output& rows, const Output& ends) {
  const SortedRoutes out = get_sorted_routes(rows, ends, std::nullopt, Memory::kHost);
  Argument{"physical", physical}.with_indices([&](auto ids) {
    const nb::gil_scoped_release released;
    sort_by_rank(topology, ids, top_k, capacity, out);
  });
}

void sort_slots(const Input& ids, const SlotGroups& groups, const Output& rows, const Output& ends,
                const Output& row_routes) {
  const SortedRoutes out = get_sorted_routes(rows, ends, row_routes, Memory::kHost);
  Argument{"ids", ids}.with_indices([&](auto span) {
    const nb::gil_scoped_release released;
    sort_by_slot(span, groups, out);
  });
}

void order(const Topology& topology, const Input& arrivals, int capacity, const Output& out) {
  const auto counts = Argument{"arrivals", arrivals}.span<const int32_t>();
  const auto rows = Argument{"out", Input(out)}.span<int32_t>();
  const nb::gil_scoped_release released;
  order_by_slot(topology, counts, rows, capacity);
}

Table by_layer(const Input& ids, int experts) {
  const Argument argument{"ids", ids};
  argument.check_dimensions(4, "[sources, tokens, layers, top_k]");
  check_range("experts", experts, 1, kMaxExperts);
  Table counts = new_table({ids.shape(2), ids.shape(0), static_cast<std::size_t>(experts)});
  const auto words = argument.span<const int32_t>();
  const nb::gil_scoped_release released;
  count_by_layer(words, static_cast<int>(ids.shape(0)), static_cast<int>(ids.shape(2)),
                 static_cast<int>(ids.shape(3)), span_of(counts));
  return counts;
}

}  // namespace

void bind_routing(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def(nb::init<int32_t, int32_t, int32_t, int32_t, bool>(), "layer"_a, "number"_a,
           "layout_hash"_a, "gradients"_a, "bad_input"_a);
  module.def("count_by_layer", &by_layer, "ids"_a, "experts"_a);
  module.attr("REPORT_HEADER_WORDS") = kReportHeaderWords;
  module.def("report_words", &report_words, "topology"_a);
  module.def("write_report", &report, "topology"_a, "call"_a, "ids"_a, "out"_a);
  module.def("plan_reports", &plan_reports, "planner"_a, "reports"_a, "layout"_a = nb::none());
  module.def("reroute", &reroute, "plan"_a, "source"_a, "ids"_a, "out"_a);
  module.def("sort_routes", &sort, "topology"_a, "physical"_a, "capacity"_a, "out"_a);
  nb::class_<SlotGroups>(module, "SlotGroups")
      .def(nb::init<int, int, int, int>(), "first_id"_a, "slot_count"_a, "local_count"_a,
           "capacity"_a);
  module.def("sort_by_rank", &sort_ranks, "topology"_a, "physical"_a, "top_k"_a, "capacity"_a,
             "rows"_a, "ends"_a);
  module.def("sort_by_slot", &sort_slots, "ids"_a, "groups"_a, "rows"_a, "ends"_a, "row_routes"_a);
  module.def("order_by_slot", &order, "topology"_a, "arrivals"_a, "capacity"_a, "out"_a);
  module.def(
      "remember",
      [](const Plan& plan, const Output& ring) {
        remember(plan, Argument{"ring", Input(ring)}.span<int32_t>());
      },
      "plan"_a, "ring"_a);
  module.def("check_capacity", &check_capacity, "plan"_a, "capacity"_a);
}

}  // namespace trimtab::python

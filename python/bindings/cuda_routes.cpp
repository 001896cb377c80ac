#include <nanobind/stl/optional.h>

#include <optional>
#include <utility>

#include "bindings.hpp"
#include "row_arrays.hpp"
#include "trimtab/cuda/routes.hpp"

namespace trimtab::python {
namespace {

using namespace nb::literals;

class OwningRoutes {
 public:
  OwningRoutes(const Topology& topology, int rank, int id_count, const Output& workspace,
               const std::optional<cuda::Alarm>& alarm)
      : workspace_(workspace),
        routes_(topology, rank, id_count, on_gpu<int32_t>("workspace", workspace),
                alarm.value_or(cuda::Alarm{})) {}

  void write_report(const Call& call, const Input& ids, const Output& out, uintptr_t stream) const {
    Argument{"ids", ids, Memory::kDevice}.with_indices([&](auto span) {
      routes_.write_report(call, span, on_gpu<int32_t>("out", out), enter(workspace_, stream));
    });
  }

  void plan(const SharedPlanner& planner, const Input& home_words, const Input& reports,
            const Output& ring, uintptr_t stream, bool is_checked_by_host) const {
    using enum cuda::Routes::InvalidLoad;
    routes_.plan(planner, on_gpu<const int32_t>("home_words", home_words),
                 on_gpu<const int32_t>("reports", reports), on_gpu<int32_t>("ring", ring),
                 enter(workspace_, stream), is_checked_by_host ? kLeaveToHost : kRaiseAlarm);
  }

  void upload(const Plan& plan, uintptr_t stream, const std::optional<Output>& ring) const {
    const auto history = get_optional_span<int32_t>("ring", ring, Memory::kDevice);
    unlocked([&] { routes_.upload(plan, enter(workspace_, stream), history); });
  }
  Plan download(uintptr_t stream) const { return routes_.download(enter(workspace_, stream)); }

  void reroute(const Input& ids, const Output& out, uintptr_t stream) const {
    Argument{"ids", ids, Memory::kDevice}.with_indices([&]<class Id>(std::span<const Id> span) {
      routes_.reroute(span, on_gpu<Id>("out", out), enter(workspace_, stream));
    });
  }

  void sort(const Input& physical, int capacity, const Output& scratch, const Output& out,
            uintptr_t stream) const {
    Argument{"physical", physical, Memory::kDevice}.with_indices([&](auto span) {
      routes_.sort(span, on_gpu<int32_t>("out", out), capacity, on_gpu<int32_t>("scratch", scratch),
                   enter(workspace_, stream));
    });
  }

  void sort_by_rank(const Input& physical, int top_k, int capacity, const Output& rows,
                    const Output& ends, const Output& scratch, uintptr_t stream) const {
    const SortedRoutes out = get_sorted_routes(rows, ends, std::nullopt, Memory::kDevice);
    Argument{"physical", physical, Memory::kDevice}.with_indices([&](auto span) {
      routes_.sort_by_rank(span, top_k, capacity, out, on_gpu<int32_t>("scratch", scratch),
                           enter(workspace_, stream));
    });
  }

  void sort_by_slot(const Input& ids, const SlotGroups& groups, const Output& rows,
                    const Output& ends, const Output& row_routes, const Output& scratch,
                    uintptr_t stream) const {
    const SortedRoutes out = get_sorted_routes(rows, ends, row_routes, Memory::kDevice);
    Argument{"ids", ids, Memory::kDevice}.with_indices([&](auto span) {
      routes_.sort_by_slot(span, groups, out, on_gpu<int32_t>("scratch", scratch),
                           enter(workspace_, stream));
    });
  }

  void order_by_slot(int capacity, const Output& out, uintptr_t stream) const {
    routes_.order_by_slot(on_gpu<int32_t>("out", out), capacity, enter(workspace_, stream));
  }

 private:
  Input workspace_;
  cuda::Routes routes_;
};

}  // namespace

void bind_cuda_routes(const nb::module_& module) {
  // For the calls that can block on a stream that a peer holds up.
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.attr("MAX_DEVICE_SLOTS") = cuda::kMaxDeviceSlots;
  module.attr("MAX_DEVICE_DOMAIN") = cuda::kMaxDeviceDomain;
  nb::class_<OwningRoutes>(module, "CudaRoutes")
      .def(nb::init<const Topology&, int, int, const Output&, const std::optional<cuda::Alarm>&>(),
           "topology"_a, "rank"_a, "id_count"_a, "workspace"_a, "alarm"_a.none())
      .def_static("workspace_words", &cuda::Routes::workspace_words, "topology"_a, "id_count"_a)
      .def_static("sort_words", &cuda::Routes::sort_words, "topology"_a, "id_count"_a)
      .def_static("slot_tokens_offset", &cuda::Routes::slot_tokens_offset, "topology"_a)
      .def_static("split_offset", &cuda::Routes::split_offset, "topology"_a)
      .def("write_report", &OwningRoutes::write_report, "call"_a, "ids"_a, "out"_a, "stream"_a)
      .def("plan", &OwningRoutes::plan, "planner"_a, "home_words"_a, "reports"_a, "ring"_a,
           "stream"_a, "is_checked_by_host"_a = false)
      .def("upload", &OwningRoutes::upload, "plan"_a, "stream"_a, "ring"_a = nb::none())
      .def("download", &OwningRoutes::download, "stream"_a, Unlocked())
      .def("reroute", &OwningRoutes::reroute, "ids"_a, "out"_a, "stream"_a)
      .def("sort", &OwningRoutes::sort, "physical"_a, "capacity"_a, "scratch"_a, "out"_a,
           "stream"_a)
      .def("sort_by_rank", &OwningRoutes::sort_by_rank, "physical"_a, "top_k"_a, "capacity"_a,
           "rows"_a, "ends"_a, "scratch"_a, "stream"_a)
      .def("sort_by_slot", &OwningRoutes::sort_by_slot, "ids"_a, "groups"_a, "rows"_a, "ends"_a,
           "row_routes"_a, "scratch"_a, "stream"_a)
      .def("order_by_slot", &OwningRoutes::order_by_slot, "capacity"_a, "out"_a, "stream"_a);
}

}  // namespace trimtab::python

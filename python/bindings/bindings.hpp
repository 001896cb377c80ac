#pragma once

#include <nanobind/nanobind.h>

#include <mutex>

#include "trimtab/planner.hpp"

namespace trimtab::python {

// Without the GIL, two threads could enter one planner.
struct SharedPlanner : Planner {
  using Planner::Planner;
  std::mutex mutex;
};

// Runs `work` without the GIL.
template <class Work>
auto unlocked(Work work) {
  const nanobind::gil_scoped_release released;
  return work();
}

void bind_planning(nanobind::module_& module);
void bind_foresight(nanobind::module_& module);
void bind_placement(nanobind::module_& module);
void bind_routing(nanobind::module_& module);
void bind_activation(nanobind::module_& module);
void bind_rows(nanobind::module_& module);
void bind_simulation(nanobind::module_& module);
void bind_transfers(nanobind::module_& module);
void bind_cuda_routes(const nanobind::module_& module);
void bind_cuda_movers(nanobind::module_& module);

}  // namespace trimtab::python

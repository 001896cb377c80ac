#include "bindings.hpp"

NB_MODULE(_core, module) {
  module.doc() = "trimtab's C++ library. The public names are in `trimtab`.";
  // Other libraries keep objects past shutdown, which would read as leaks of ours.
  nanobind::set_leak_warnings(false);
  trimtab::python::bind_planning(module);
  trimtab::python::bind_placement(module);
  trimtab::python::bind_simulation(module);
  trimtab::python::bind_foresight(module);
  trimtab::python::bind_routing(module);
  trimtab::python::bind_rows(module);
  trimtab::python::bind_activation(module);
  trimtab::python::bind_transfers(module);
#ifdef TRIMTAB_WITH_CUDA
  trimtab::python::bind_cuda_routes(module);
  trimtab::python::bind_cuda_movers(module);
#endif
}

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings/bindings.h"
#include "ops/collectives.h"
#include "ops/known.h"
#include "torch/bridge.h"
#include "torch/numbers/symbolic_node.h"

NB_MODULE(_C, module) {
  using namespace fulmen;
  nb::set_leak_warnings(false);  // Operator records live as long as the process.
  nb::exception<InternalError> internal_error(module, "InternalError", PyExc_RuntimeError);
  module.def("connect_bridge", &torch::connect_bridge);
  module.def("known_targets", &ops::known_targets);
  module.def("leave_to_pytorch", &ops::leave_to_pytorch);
  module.def("set_clamp_gradient_at_bounds", &ops::set_clamp_gradient_at_bounds);
  module.def("define_group", [](const std::string& name, int64_t rank, int64_t size, int64_t bucket, int64_t window) {
    collectives::define_group(name, {rank, size, bucket, window});
  });
  torch::bind_symbolic_node(module);
  bind_constants(module);
  bind_system(module);
  bind_cuda_graphs(module);
  bind_traces(module);
  bind_driver(module);
  bind_inspection(module);
  bind_interpreter(module);
}

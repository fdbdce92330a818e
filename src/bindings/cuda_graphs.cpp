// What `fulmen._pytorch.cuda_graphs` needs of the CUDA driver. All of it works on PyTorch's current stream.
#include "bindings/bindings.h"
#include "runtime/graph_analysis.h"
#include "runtime/kernels/cuda_graph.h"
#include "runtime/kernels/cuda_streams.h"
#include "torch/tensor.h"

namespace fulmen {
namespace {

void* current_stream(int device) { return torch::current_stream({Device::kCuda, device}); }

}  // namespace

void bind_cuda_graphs(nb::module_& module) {
  using kernels::CudaGraph;
  module.def("new_stream", [](int device) { return reinterpret_cast<uintptr_t>(kernels::new_stream(device)); });
  module.attr("LANE_COUNT") = kLaneCount;
  module.def("begin_capture", [](int device) { kernels::begin_capture(device, current_stream(device)); });
  module.def("restart_failed_capture",
             [](int device) { return kernels::restart_failed_capture(device, current_stream(device)); });
  nb::class_<CudaGraph>(module, "CudaGraph").def("replay", [](const CudaGraph& graph) {
    void* stream = current_stream(graph.device());
    nb::gil_scoped_release unlocked;  // A launch waits if the stream is full.
    graph.launch(stream);
  });
  module.def(
      "end_capture", [](int device) { return new CudaGraph(device, current_stream(device)); },
      nb::rv_policy::take_ownership);
}

}  // namespace fulmen

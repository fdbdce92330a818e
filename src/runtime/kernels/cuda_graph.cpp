#include "runtime/kernels/cuda_graph.h"

#include <memory>

#include "runtime/kernels/cuda_driver.h"

namespace fulmen::kernels {
namespace {

constexpr int kRelaxedCapture = 2;
constexpr int kActiveCapture = 1;

const CudaDriver& driver() { return *cuda_driver(); }

}  // namespace

void begin_capture(int device, void* stream) {
  ContextScope scope = on_device(device);
  driver().check(driver().begin_capture(stream, kRelaxedCapture), "starting a capture");
}

bool restart_failed_capture(int device, void* stream) {
  ContextScope scope = on_device(device);
  int status = 0;
  if (driver().stream_capture_status(stream, &status) == 0 && status == kActiveCapture) return false;
  void* no_graph = nullptr;
  driver().end_capture(stream, &no_graph);
  begin_capture(device, stream);
  return true;
}

CudaGraph::CudaGraph(int device, void* stream) : device_(device) {
  ContextScope scope = on_device(device);
  void* captured = nullptr;
  driver().check(driver().end_capture(stream, &captured), "capturing a graph");
  std::unique_ptr<void, int (*)(void*)> graph(captured, driver().destroy_graph);
  size_t nodes = 0;
  driver().check(driver().graph_nodes(graph.get(), nullptr, &nodes), "reading a graph");
  if (nodes > 0) driver().check(driver().instantiate_graph(&executable_, graph.get(), 0), "instantiating a graph");
}

// The driver lets a launch that is under way finish.
CudaGraph::~CudaGraph() {
  if (executable_ != nullptr) driver().destroy_executable(executable_);
}

void CudaGraph::launch(void* stream) const {
  if (executable_ == nullptr) return;
  ContextScope scope = on_device(device_);
  driver().check(driver().launch_graph(executable_, stream), "launching a graph");
}

}  // namespace fulmen::kernels

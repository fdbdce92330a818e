#include "runtime/kernels/cuda_driver.h"

#include <dlfcn.h>

#include <map>
#include <optional>
#include <stdexcept>

#include "base/text.h"
#include "runtime/kernels/symbol_finder.h"

namespace fulmen::kernels {
namespace {

// Values of CUdevice_attribute.
constexpr int kMultiprocessorCount = 16;
constexpr int kMemoryKilohertz = 36;
constexpr int kMemoryBusBits = 37;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr int kMostSharedBytesOfBlock = 97;

std::optional<CudaDriver> open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  SymbolFinder find{library};
  CudaDriver driver{};
  int (*initialize)(unsigned) = nullptr;
  find(initialize, "cuInit");
  find(driver.error_string, "cuGetErrorString");
  find(driver.device_count, "cuDeviceGetCount");
  find(driver.device, "cuDeviceGet");
  find(driver.device_name, "cuDeviceGetName");
  find(driver.device_attribute, "cuDeviceGetAttribute");
  find(driver.retain_primary_context, "cuDevicePrimaryCtxRetain");
  find(driver.current_context, "cuCtxGetCurrent");
  find(driver.set_current_context, "cuCtxSetCurrent");
  find(driver.load_module, "cuModuleLoadData");
  find(driver.module_function, "cuModuleGetFunction");
  find(driver.set_function_attribute, "cuFuncSetAttribute");
  find(driver.launch, "cuLaunchKernel");
  find(driver.copy, "cuMemcpyDtoDAsync_v2");
  find(driver.copy_to_host, "cuMemcpyDtoHAsync_v2");
  find(driver.allocate_pinned, "cuMemHostAlloc");
  find(driver.create_stream, "cuStreamCreate");
  find(driver.stream_capture_status, "cuStreamIsCapturing");
  find(driver.begin_capture, "cuStreamBeginCapture_v2");
  find(driver.end_capture, "cuStreamEndCapture");
  find(driver.graph_nodes, "cuGraphGetNodes");
  find(driver.instantiate_graph, "cuGraphInstantiateWithFlags");
  find(driver.launch_graph, "cuGraphLaunch");
  find(driver.destroy_graph, "cuGraphDestroy");
  find(driver.destroy_executable, "cuGraphExecDestroy");
  find(driver.create_event, "cuEventCreate");
  find(driver.destroy_event, "cuEventDestroy_v2");
  find(driver.record_event, "cuEventRecord");
  find(driver.finish_event, "cuEventSynchronize");
  find(driver.time_between_events, "cuEventElapsedTime");
  find(driver.wait_for_event, "cuStreamWaitEvent");
  int (*read_version)(int*) = nullptr;
  find(read_version, "cuDriverGetVersion");
  if (find.found_all && read_version(&driver.version) == 0 && driver.version >= 12030) {
    find(driver.launch_configured, "cuLaunchKernelEx");
    find(driver.encode_tensor_map, "cuTensorMapEncodeTiled");
    find(driver.encode_window_map, "cuTensorMapEncodeIm2col");
  }
  if (!find.found_all || initialize(0) != 0) return std::nullopt;
  return driver;
}

}  // namespace

void CudaDriver::check(int status, const char* action) const {
  if (status == 0) return;
  const char* text = nullptr;
  error_string(status, &text);
  throw std::runtime_error(cat("CUDA error while ", action, ": ", text != nullptr ? text : cat(status)));
}

int CudaDriver::architecture(int index) const {
  int handle = 0;
  int major = 0;
  int minor = 0;
  check(device(&handle, index), "finding a device");
  check(device_attribute(&major, kComputeCapabilityMajor, handle), "querying a device");
  check(device_attribute(&minor, kComputeCapabilityMinor, handle), "querying a device");
  return major * 10 + minor;
}

std::string CudaDriver::model(int index) const {
  int handle = 0;
  std::array<char, 256> name{};
  check(device(&handle, index), "finding a device");
  check(device_name(name.data(), name.size() - 1, handle), "querying a device");
  return name.data();
}

CudaDriver::Context CudaDriver::primary_context(int index) const {
  int handle = 0;
  Context context = nullptr;
  check(device(&handle, index), "finding a device");
  check(retain_primary_context(&context, handle), "opening a device");
  return context;
}

const CudaDriver* cuda_driver() {
  static const std::optional<CudaDriver> kDriver = open_driver();
  return kDriver ? &*kDriver : nullptr;
}

std::vector<Gpu> all_gpus() {
  const CudaDriver* driver = cuda_driver();
  int devices = 0;
  if (driver != nullptr) driver->device_count(&devices);
  std::vector<Gpu> all;
  for (int index = 0; index < devices; ++index) {
    auto attribute = [&](int which) {
      int handle = 0;
      int value = 0;
      driver->check(driver->device(&handle, index), "finding a device");
      driver->check(driver->device_attribute(&value, which, handle), "querying a device");
      return value;
    };
    Gpu& gpu = all.emplace_back(typical_gpu(driver->architecture(index)));
    gpu.flops *= static_cast<double>(attribute(kMultiprocessorCount)) / gpu.multiprocessors;
    gpu.multiprocessors = attribute(kMultiprocessorCount);
    gpu.shared_bytes = attribute(kMostSharedBytesOfBlock);
    // Memory moves data twice in each cycle. A GPU that shares the host's reports no clock.
    if (double bandwidth = 2e-3 / 8 * attribute(kMemoryKilohertz) * attribute(kMemoryBusBits); bandwidth > 0)
      gpu.bandwidth = bandwidth;
    gpu.has_tma &= driver->encode_tensor_map != nullptr;
  }
  return all;
}

ContextScope::ContextScope(const CudaDriver& driver, CudaDriver::Context context) : driver_(driver) {
  CudaDriver::Context current = nullptr;
  driver.check(driver.current_context(&current), "reading the current context");
  if (current == context) return;
  driver.check(driver.set_current_context(context), "selecting a device");
  displaced_ = current;
}

ContextScope::~ContextScope() {
  if (displaced_ != nullptr) driver_.set_current_context(displaced_);
}

ContextScope on_device(int device) {
  thread_local std::map<int, CudaDriver::Context> contexts;
  CudaDriver::Context& context = contexts[device];
  if (context == nullptr) context = cuda_driver()->primary_context(device);
  return {*cuda_driver(), context};
}

}  // namespace fulmen::kernels

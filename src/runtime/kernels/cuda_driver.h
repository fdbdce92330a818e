#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/target.h"

namespace fulmen::kernels {

// The part of the CUDA driver's C interface that is used. Every function gives 0 on success.
struct CudaDriver {
  using Context = void*;
  using Module = void*;
  using Function = void*;

  struct LaunchAttribute {
    int kind;
    alignas(8) std::array<int, 16> value;
  };
  struct LaunchConfiguration {
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    void* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  int (*error_string)(int error, const char** text);
  int (*device_count)(int* count);
  int (*device)(int* device, int index);
  int (*device_name)(char* name, int length, int device);
  int (*device_attribute)(int* value, int attribute, int device);
  int (*retain_primary_context)(Context* context, int device);
  int (*current_context)(Context* context);
  int (*set_current_context)(Context context);
  int (*load_module)(Module* module, const void* image);
  int (*module_function)(Function* function, Module module, const char* name);
  int (*set_function_attribute)(Function function, int attribute, int value);
  int (*launch)(Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                void** extra);
  int (*copy)(void* target, const void* source, size_t bytes, void* stream);
  int (*copy_to_host)(void* target, const void* source, size_t bytes, void* stream);
  int (*allocate_pinned)(void** memory, size_t bytes, unsigned flags);
  int (*create_stream)(void** stream, unsigned flags);
  int (*stream_capture_status)(void* stream, int* status);
  int (*begin_capture)(void* stream, int mode);
  int (*end_capture)(void* stream, void** graph);
  int (*graph_nodes)(void* graph, void** nodes, size_t* count);
  int (*instantiate_graph)(void** executable, void* graph, uint64_t flags);
  int (*launch_graph)(void* executable, void* stream);
  int (*destroy_graph)(void* graph);
  int (*destroy_executable)(void* executable);
  int (*create_event)(void** event, unsigned flags);
  int (*destroy_event)(void* event);
  int (*record_event)(void* event, void* stream);
  int (*finish_event)(void* event);
  int (*time_between_events)(float* milliseconds, void* start, void* end);
  int (*wait_for_event)(void* stream, void* event, unsigned flags);

  // These two are null before CUDA 12.3, whose graphs are the first to keep the attributes that are used.
  int (*launch_configured)(const LaunchConfiguration* configuration, Function function, void** parameters,
                           void** extra);
  int (*encode_tensor_map)(void* map, int type, unsigned rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill);
  int (*encode_window_map)(void* map, int type, unsigned rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const int* lower_corner, const int* upper_corner, uint32_t channels,
                           uint32_t pixels, const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill);

  int version;  // 12030 for 12.3.

  // Throws std::runtime_error unless `status` is 0.
  void check(int status, const char* action) const;

  // 90 for sm_90.
  int architecture(int index) const;

  std::string model(int index) const;

  // The context that PyTorch uses on this device.
  Context primary_context(int index) const;
};

// Null where there is no driver or no GPU.
const CudaDriver* cuda_driver();

// What each GPU of this machine can do.
std::vector<Gpu> all_gpus();

// Makes a context current for a scope. A thread that had none keeps it, as with the CUDA runtime.
class ContextScope {
 public:
  ContextScope(const CudaDriver& driver, CudaDriver::Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const CudaDriver& driver_;
  CudaDriver::Context displaced_ = nullptr;
};

// With PyTorch's context on that device.
ContextScope on_device(int device);

}  // namespace fulmen::kernels

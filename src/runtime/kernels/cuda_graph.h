#pragma once

// Stream capture through the driver. Unlike PyTorch's, it leaves the default generator alone. `device` is an index.
namespace fulmen::kernels {

// Other threads may go on using CUDA, short of waiting for the whole device.
void begin_capture(int device, void* stream);

// Throws away a capture that has failed and starts an empty one, for whoever must see theirs end well.
// False if it has not failed.
bool restart_failed_capture(int device, void* stream);

class CudaGraph {
 public:
  // Ends the stream's capture, also where it throws std::runtime_error because that has failed.
  CudaGraph(int device, void* stream);
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph();

  int device() const { return device_; }
  void launch(void* stream) const;

 private:
  int device_;
  void* executable_ = nullptr;  // Null if nothing was captured.
};

}  // namespace fulmen::kernels

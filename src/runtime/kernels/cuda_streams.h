#pragma once

#include <cstdint>
#include <span>
#include <string>

// The small jobs on streams that replaying a CUDA graph needs. `device` is an index.
namespace fulmen::kernels {

struct Transfer {
  const void* source;
  void* target;
  uint64_t bytes;
};

// Copies on the device, with one launch for many.
void copy_all(std::span<const Transfer> transfers, int device, void* stream);
std::string copy_kernel_source();

bool is_capturing(int device, void* stream);

// A stream that nothing else in the process uses. It is never destroyed.
void* new_stream(int device);

// Makes work that shares memory take turns, on whichever streams it runs.
class Turns {
 public:
  explicit Turns(int device);
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;
  ~Turns();

  void begin(void* stream);
  void end(void* stream);

 private:
  int device_;
  void* event_ = nullptr;
  void* last_stream_ = nullptr;
};

}  // namespace fulmen::kernels

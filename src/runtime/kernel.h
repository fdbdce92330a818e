#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ir/trace.h"

namespace fulmen {

struct LaunchContext {
  void* stream = nullptr;            // For CUDA.
  int threads = 1;                   // For the CPU.
  std::span<const int64_t> numbers;  // The value of each symbol.
};

// A kernel found an error in its input, which eager reports with the Python exception of this name.
struct KernelFault : std::runtime_error {
  KernelFault(std::string exception, const std::string& message)
      : std::runtime_error(message), exception(std::move(exception)) {}
  std::string exception;
};

// The compiled code of a fusion.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // `buffers` points at the first element of each of the fusion's arguments, then of each of its results.
  // Results are aligned to 16 bytes. May be called from any thread. Sizes of a kind that it has not met before may
  // make it compile another variant. Nothing is read from the address of a tensor without elements.
  virtual void launch(void* const* buffers, const LaunchContext& context) const = 0;

  // Of the variant for the sizes that were traced.
  virtual const std::string& source() const = 0;
};

// One kernel for each fusion. Distinct ones are compiled in parallel, unless they are in memory or on disk.
std::vector<std::shared_ptr<const Kernel>> load_kernels(const std::vector<const Op*>& fusions);

bool cpu_compiler_available();

// Whether there is an NVRTC that can compile for every GPU of this machine, which need not have any.
// Starts the CUDA driver, so a process that may fork should ask only once it has a CUDA tensor.
bool cuda_compiler_available();

// Why there is not, or the empty string.
std::string cuda_compiler_problem();

// Where to look for NVRTC, after the libraries already loaded and before those of the system.
void set_library_folders(std::vector<std::string> folders);

}  // namespace fulmen

#pragma once

#include "codegen/cuda/embedded_loops.h"
#include "codegen/cuda/emit.h"
#include "codegen/indented_text.h"
#include "kernels/device_code.h"
#include "kernels/instance.h"
#include "kernels/target.h"

namespace fulmen::kernels {

using codegen::Surroundings;

// The frame of a template's CUDA kernel, which its instance fills with lines. Buffer 2 is `p2`.
//
// Such a kernel may start while the one before it runs. Until `fm_await_inputs()` it only prefetches.
class CudaWriter : public codegen::IndentedText, public DeviceCode {
 public:
  // The variant for these values of the program's parameters.
  static codegen::CudaSource emit(const loops::Program& program, CudaInstance& instance, const Gpu& gpu,
                                  std::span<const int64_t> parameters, bool has_aligned_arguments);

  // Names the kernel, sets the size of a block, and lays out the hooks for it. Comes before `number` and any line.
  void begin(std::string name, int64_t threads);

  // Left to aim for over two blocks on a multiprocessor, ptxas saves registers by making loads wait for each other.
  void finish(int64_t cluster_blocks = 1, int64_t resident_blocks = 2);

  // `hook` is a member of the instance. One of grid scope is told its block. One of thread scope needs `i`.
  void write_hook(const Hook& hook, Surroundings surroundings = {});

  const loops::Schedule& schedule_of(const Hook& hook) const { return layouts_.at(&hook).schedule; }
  const Expr& blocks_of(const Hook& hook) const { return layouts_.at(&hook).blocks; }

  // Asks for the small arguments of a hook, such as the weight of a norm, which are seldom in the cache.
  void prefetch_arguments(const Hook& hook);

  std::string number(const Expr& value);
  std::string argument(const Expr& value);  // An i32 that is passed even if fixed, so that more kernels share a source.
  std::string pointer(const Window& window);
  std::string tensor_map(codegen::TensorMap map);

  // Whether 16-byte vectors along its contiguous dimension are aligned. The kernel then depends on it.
  bool use_alignment(const Window& window);

  // The same for the codes of a packed weight, whose rows take care of themselves.
  bool use_alignment_of_codes(const Window& window);

  codegen::CudaSource& source;  // The instance sets `tasks`, and whatever else its launch needs.
  const Gpu& gpu;

 private:
  CudaWriter(const loops::Program& program, CudaInstance& instance, const Gpu& gpu, codegen::CudaSource& source,
             bool has_aligned_arguments);

  const loops::Program& program_;
  bool has_aligned_arguments_;
  std::vector<const Hook*> hooks_;
  std::unordered_map<const Hook*, codegen::CudaLayout> layouts_;
};

// The device library's name for the elements of a floating type, such as `fm_bf16`.
std::string element_type(DType dtype);

}  // namespace fulmen::kernels

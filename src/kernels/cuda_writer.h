#pragma once

#include "codegen/cuda/emit.h"
#include "codegen/cuda/embedded_loops.h"
#include "codegen/indented_text.h"

namespace fulmen::codegen {

// The frame of a compound kernel, which the schedule of its form fills in. Its buffer 2 is `p2`.
//
// Such a kernel may start while the one before it runs. Until `fm_await_inputs()` it only prefetches.
class CompoundWriter : public IndentedText {
 public:
  CompoundWriter(const fusion::Program& program, CudaSource& source, bool has_aligned_arguments, int architecture);

  // Sets the size of a block, and lays out the parts for it.
  void begin(int64_t threads, int64_t epilogue_lanes = 1);

  // Left to aim for over two blocks on a multiprocessor, ptxas saves registers by making loads wait for each other.
  void finish(int64_t cluster_blocks = 1, int64_t resident_blocks = 2);

  // `handed` names each window that the part exchanges with the schedule.
  void write_part(size_t position, const Surroundings& surroundings,
                  const std::function<std::string(int)>& handed = {});

  // The same for a pointwise part, for element or vector `i`. What is handed over is that of each window.
  void write_epilogue(size_t position, const std::function<std::string(int)>& handed);

  const Expr& blocks_of_part(size_t position) const { return layouts_[position].blocks; }

  // Asks for the small arguments of a part, such as the weight of a norm, which are seldom in the cache.
  void prefetch_arguments(size_t position);

  std::string number(const Expr& value);
  std::string pointer(const fusion::Window& window);
  std::string tensor_map(TensorMap map);

  // Whether 16-byte vectors along its contiguous dimension are aligned. The kernel then depends on it.
  bool use_alignment(const fusion::Window& window);

  // The same for the codes of a packed weight, whose rows take care of themselves.
  bool use_alignment_of_codes(const fusion::Window& window);

  const fusion::Program& program;
  CudaSource& source;
  const int architecture;

 private:
  bool has_aligned_arguments_;
  std::vector<CudaLayout> layouts_;
};

// The prelude's name for the elements of a floating type, such as `fm_bf16`.
std::string element_type(DType dtype);

void write_products(CompoundWriter& writer);
void write_warpgroup_products(CompoundWriter& writer);
void write_matmul(CompoundWriter& writer);
void write_attention(CompoundWriter& writer);
void write_tiled_attention(CompoundWriter& writer);
void write_sum_rows(CompoundWriter& writer);
void write_transpose(CompoundWriter& writer);
void write_unpack(CompoundWriter& writer);

CudaSource emit_compound(const fusion::Program& program, std::span<const int64_t> parameters,
                         bool has_aligned_arguments, int architecture);

}  // namespace fulmen::codegen

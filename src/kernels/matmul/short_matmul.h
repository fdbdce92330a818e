#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/matmul/group.h"

// What the two CUDA kernels for inference share. Both gain where a matmul takes little longer than its launch, by
// starting early and by sharing one launch among neighbours.
namespace fulmen::kernels {

using ShortMatmul = MatmulInstance<CudaInstance>;

// From the end of the kernel before, as measured on an H100.
inline constexpr double kEarlyLaunch = 1.6;

class ShortMatmulTemplate : public MatmulTemplate {
 public:
  explicit ShortMatmulTemplate(std::string_view name) : MatmulTemplate(name, kSmallStepKernel, Device::kCuda) {}

 private:
  Answer propose_for(const Site& site, const Operands& matmul) const final;

  virtual std::optional<Refusal> refusal(const Site& site, const Operands& matmul) const = 0;

  // Of the matmul by itself.
  virtual double time(const Operands& matmul, const Gpu& gpu) const = 0;

  virtual void add_hooks(MatmulGroup& group, const Operands& first) const = 0;
  virtual std::shared_ptr<ShortMatmul> instance() const = 0;

  // The names of those that can be forced.
  virtual std::vector<std::string> tilings(const Operands& /*matmul*/, const Gpu& /*gpu*/) const { return {}; }
};

// Their kernels have the types `E` and, for a packed b, `P`.
class ShortMatmulWriter {
 protected:
  ShortMatmulWriter(const MatmulKernel& kernel, CudaWriter& out);

  const Window& result(int matmul) const { return kernel_.matmuls[matmul].result; }
  int64_t n(int matmul) const { return result(matmul).sizes[1].value(); }

  void begin(std::string_view kind, int64_t threads);

  // The matmuls lie side by side in tiles of this width, except those that an epilogue combines.
  int64_t count_tiles(int64_t width) const;

  // Declares the `operands` and `columns` of the matmul that has a tile, and `tile`, its number within that matmul.
  void choose_operands(std::string_view tile, int64_t width);

  bool use_alignment_of_weights();

  CudaWriter& out_;
  const MatmulKernel& kernel_;
  const Window& a_;
  const int count_;
  const int64_t k_;
  const int together_;
  const bool is_k_major_;

 private:
  std::string operands(int matmul);
};

}  // namespace fulmen::kernels

// The libraries' candidates for attention. Each is only an estimate: `select_attention` makes the calls.
#include "kernels/attention/library_attention.h"

#include <algorithm>

#include "kernels/attention/operands.h"
#include "passes/attention/canonicalize_attention.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

// Beyond a launch. cuDNN first clears memory, and the others fill long pipelines.
constexpr double kLeastGpuTime = 8.8;
constexpr double kTimeAroundBackward = 20;

// However short a head is, it takes a multiprocessor this long. With fewer queries, a kernel may pack several heads.
constexpr double kLeastTimeOfHead = 1.6;
constexpr double kLeastTimeOfHeadBackward = 4.4;
constexpr int64_t kLeastUnpackedQueries = 16;

// The share of its scores that the CPU's kernel computes for a causal mask over more than one block.
constexpr double kCausalShareOfCpu = 0.6;

// A BLAS that is not tuned for the processor is as fast as vectors of this many bits.
constexpr int kUntunedBits = 256;

// Where scores are stored, they are written or read this often, by this many more kernels. Products of float32 use no
// tensor cores.
constexpr double kPassesOverScores = 6;
constexpr double kKernelsForScores = 3;
constexpr double kTimeOfKernel = 2.5;
constexpr double kEfficiencyOfFloats = 0.05;
constexpr double kEfficiencyOfHalves = 0.5;

PytorchAttention library_of(const Op& op) {
  const auto* library = dynamic_cast<const PytorchAttention*>(op.attachment.get());
  return library != nullptr ? *library : PytorchAttention();
}

// The share of the tensor cores' peak. Only cuDNN uses wgmma, and a dense mask keeps it from its best kernels.
// Its figures were measured on an H100.
double gpu_efficiency(const Attention& a, const PytorchAttention& library, const Gpu& gpu) {
  PytorchAttention::Kernel kernel = library.kernel;
  bool is_dense = a.score || (a.mask && !a.is_causal());
  double of_mma = gpu.has_wgmma ? 0.55 : 1;
  if (kernel == PytorchAttention::kNone) return library.has_half_scores ? kEfficiencyOfHalves : kEfficiencyOfFloats;
  if (kernel == PytorchAttention::kEfficient) return 0.3 * of_mma / (is_half(a.queries.dtype()) ? 1 : 6);
  if (kernel != PytorchAttention::kCudnn || (!gpu.has_wgmma && !is_dense)) return 0.6 * of_mma;
  bool is_narrow = guess(a.keys.size(kFeatures)) <= 64;
  if (is_dense) return is_narrow ? 0.27 : a.is_backward() ? 0.31 : 0.39;
  return a.is_backward() ? (is_narrow ? 0.42 : 0.53) : (is_narrow ? 0.47 : 0.65);
}

double bytes_of(const Shape& sizes, DType dtype) {
  return static_cast<double>(guess(product(sizes))) * item_size(dtype);
}

double gpu_time(const Attention& a, const PytorchAttention& library, const Gpu& gpu) {
  double time = a.flops() * (a.is_causal() ? 0.5 : 1) / (gpu.flops * gpu_efficiency(a, library, gpu));
  if (library.kernel != PytorchAttention::kNone && guess(a.queries.size(kPositions)) >= kLeastUnpackedQueries) {
    double heads = static_cast<double>(guess(a.queries.size(kBatch) * a.queries.size(kHeads))) / gpu.multiprocessors;
    time = std::max(time, heads * (a.is_backward() ? kLeastTimeOfHeadBackward : kLeastTimeOfHead));
  }
  // Small kernels before and after a masked backward pass clear and narrow float32 sums for the queries.
  if (a.is_backward() && !a.is_causal() && (a.score || a.mask))
    time += kTimeAroundBackward + 3.5 * bytes_of(a.queries.sizes(), DType::kF32) / gpu.bandwidth;
  if (library.repeats_keys) {
    // Keys and values are each written and read again.
    Shape repeated = a.keys.sizes();
    repeated[kHeads] = a.queries.size(kHeads);
    time += 4 * bytes_of(repeated, a.keys.dtype()) / gpu.bandwidth;
  }
  return std::max(kLeastGpuTime, time) +
         (library.kernel == PytorchAttention::kEfficient ? unsplit_keys_time(a, gpu) : 0);
}

double cpu_time(const Attention& a, const Cpu& cpu) {
  int64_t keys = guess(a.keys.size(kPositions));
  bool skips = a.is_causal() && keys > kCpuLibraryBlock && guess(a.queries.size(kPositions)) <= keys;
  double efficiency = cpu.has_tuned_blas ? 1 : std::min(1.0, static_cast<double>(kUntunedBits) / cpu.vector_bits);
  return a.flops() * (skips ? kCausalShareOfCpu : 1) / (cpu.flops() * efficiency);
}

struct CudnnAttentionTemplate final : Template {
  CudnnAttentionTemplate() : Template(kCudnnAttention, kLibrary) {}

  bool handles(const Op& op) const override { return ops::is_attention(op) && op.result().device().is_cuda(); }

  Answer propose(const Site& site) const override {
    Attention a = Attention::of(site.op());
    PytorchAttention library = library_of(site.op());
    // PyTorch knows which versions of cuDNN are sound, and what the program has allowed.
    if (library.kernel != PytorchAttention::kCudnn) return Refusal{"PyTorch did not choose cuDNN"};
    if (a.score || (a.mask && !a.is_causal()) || a.dropout != 0)
      return Refusal{"with a mask or dropout, PyTorch's own call stands"};
    library.repeats_keys = false;
    return Candidates{{.time = site.kernel_time() + gpu_time(a, library, site.target.gpu)}};
  }
};

struct PytorchAttentionTemplate final : Template {
  PytorchAttentionTemplate() : Template("pytorch_attention", kLibrary) {}

  bool handles(const Op& op) const override { return ops::is_attention(op); }

  Answer propose(const Site& site) const override {
    Attention a = Attention::of(site.op());
    PytorchAttention library = library_of(site.op());
    const auto& [gpu, cpu] = site.target;
    bool is_cuda = a.queries.device().is_cuda();
    double time = is_cuda ? gpu_time(a, library, gpu) : cpu_time(a, cpu);
    if (library.kernel == PytorchAttention::kNone) {
      double bytes = bytes_of(a.score_sizes(), library.has_half_scores ? a.queries.dtype() : DType::kF32);
      time += kKernelsForScores * kTimeOfKernel + kPassesOverScores * bytes / (is_cuda ? gpu.bandwidth : cpu.bandwidth);
    }
    return Candidates{{.time = site.kernel_time() + time}};
  }
};

}  // namespace

const Template& cudnn_attention_template() {
  static const CudnnAttentionTemplate kTemplate;
  return kTemplate;
}

const Template& pytorch_attention_template() {
  static const PytorchAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

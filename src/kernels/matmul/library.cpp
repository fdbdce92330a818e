#include "kernels/matmul/library.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/precision/unpack.h"

namespace fulmen::kernels {
namespace {

// Fitted to cuBLASLt on an H100. Its epilogue overlaps nothing, and costs as much as a longer K would.
constexpr double kLargeLaunch = 2.6;
constexpr double kLargeExtraK = 190;
constexpr double kLargePerMultiplication = 1 / 3.1e6;  // On one multiprocessor.
constexpr double kLargeShareOfBandwidth = 0.85;

// With few rows. These are set so that the estimates cross where, on an H100, the measured times did.
constexpr double kShortLaunch = 6.7;
constexpr double kMisalignedSlowdown = 3;  // cuBLAS has only slow kernels for a result whose rows are not aligned.

constexpr double kGroupedSlowdown = 1.6;
constexpr double kCallsInFloat32 = 4;  // To widen the operands of Fulmen's own ops, and to join them.
constexpr double kSlowdownWithoutTensorCores = 16;

// The least that was measured for a BLAS that keeps its best kernels for other processors.
constexpr double kUntunedSlowdown = 4.0 / 3;

// PyTorch unpacks a weight in about this many ops, each of which reads and writes it as floats.
constexpr double kUnpackingOps = 8;

constexpr int64_t kLeastLargeSide = 256;
constexpr double kLeastLargeWork = 4e9;

struct ForCublasLt : Attachment {};

// Those of a batch are taken together.
MatmulSizes sizes_of(const Op& op) {
  if (op.is(ops::kPackedLinear)) {
    ops::PackedMatrix weight(op.args);
    return {DType::kF32, guess(op.result().numel()) / weight.rows, weight.rows, weight.depth};
  }
  ops::Matmul matmul = op.is(ops::kMatmul) ? ops::as_matmul(op).value() : ops::matmul_of_call(op).value();
  int64_t k = guess(matmul.k());
  return {matmul.a.dtype(), guess(matmul.a.numel()) / std::max<int64_t>(k, 1), guess(matmul.n()), k};
}

bool is_for_kernels(const Op& op) { return op.is(ops::kSumOfMatmuls) || op.is(ops::kMatmulInParts); }

double time_at(const Site& site) {
  if (is_for_kernels(site.op())) return library_time(site.op(), site.target.gpu);
  MatmulSizes sizes = sizes_of(site.op());
  bool is_cuda = site.op().result().device().is_cuda();
  double time = is_cuda ? library_time(site.op(), site.target.gpu)
                        : site.library_time(2 * sizes.multiplications()) *
                              (site.target.cpu.has_tuned_blas ? 1 : kUntunedSlowdown);
  if (!site.op().is(ops::kPackedLinear)) return time;
  double bandwidth = is_cuda ? site.target.gpu.bandwidth : site.target.cpu.bandwidth;
  return time + kUnpackingOps * (kShortLaunch + 2 * sizeof(float) * sizes.weights() / bandwidth);
}

bool has_library_epilogue(const Op& op) { return op.is(ops::kMmAdd) || op.is(ops::kMmGelu); }

struct CublasLtTemplate final : Template {
  CublasLtTemplate() : Template("cublaslt_matmul", kLibrary) {}

  bool handles(const Op& op) const override {
    return (op.is(ops::kMatmul) || has_library_epilogue(op)) && op.result().device().is_cuda();
  }

  Answer propose(const Site& site) const override {
    const Op& op = site.op();
    if (!site.target.gpu.has_cublaslt) return Refusal{"it is called only through PyTorch on this GPU"};
    std::optional<ops::Matmul> matmul = op.is(ops::kMatmul) ? ops::as_plain_matmul(op) : ops::matmul_of_call(op);
    if (!matmul || !is_half(op.result().dtype())) return Refusal{"the operands are not two matrices of a half type"};
    // Each call decides for its own symbolic sizes.
    MatmulSizes sizes = sizes_of(op);
    if (matmul->multiplications().is_constant() && !is_large_matmul(sizes.m, sizes.n, sizes.k))
      return Refusal{"the matmul is too short to gain from a choice of algorithms"};
    return Candidates{{.time = time_at(site), .build = [&site] {
                         Op call = site.op().is(ops::kMatmul) ? ops::call_beneath(site.op()) : site.op();
                         call.attachment = std::make_shared<ForCublasLt>();
                         return op_launch(site.graph, std::make_shared<const Op>(std::move(call)));
                       }}};
  }
};

struct PytorchTemplate final : Template {
  PytorchTemplate() : Template("pytorch_matmul", kLibrary) {}

  bool handles(const Op& op) const override { return is_matmul(op) || has_library_epilogue(op) || is_for_kernels(op); }
  Answer propose(const Site& site) const override { return Candidates{{.time = time_at(site)}}; }
};

}  // namespace

double library_time(const MatmulSizes& sizes, const Gpu& gpu) {
  if (gpu.has_wgmma && is_half(sizes.dtype) && sizes.m >= kLeastLargeM) {
    double multiplications = sizes.elements() * (static_cast<double>(sizes.k) + kLargeExtraK);
    double elements = sizes.elements() + static_cast<double>(sizes.m + sizes.n) * static_cast<double>(sizes.k);
    return kLargeLaunch + std::max(multiplications * kLargePerMultiplication / gpu.multiprocessors,
                                   elements * item_size(sizes.dtype) / (gpu.bandwidth * kLargeShareOfBandwidth));
  }
  bool is_misaligned = is_half(sizes.dtype) && sizes.m > kMmaRows && sizes.n % ops::kHalfAlignment != 0;
  double reading = sizes.weights() * item_size(sizes.dtype) / gpu.bandwidth;
  double arithmetic = 2 * sizes.multiplications() / gpu.flops;
  if (item_size(sizes.dtype) > 2) arithmetic *= kSlowdownWithoutTensorCores;
  return kShortLaunch + std::max(reading, arithmetic) * (is_misaligned ? kMisalignedSlowdown : 1);
}

double library_time(const Op& op, const Gpu& gpu) {
  if (is_for_kernels(op)) {
    int64_t m = guess(op.result().size(-2));
    int64_t n = guess(op.result().size(-1));
    return kCallsInFloat32 * kShortLaunch +
           library_time({DType::kF32, m, n, guess(ops::multiplications_of(op)) / (m * n)}, gpu);
  }
  std::optional<ops::Matmul> matmul = ops::as_matmul(op);
  double time = library_time(sizes_of(op), gpu);
  if (!matmul || (!matmul->is_batched() && !matmul->is_grouped)) return time;
  double bytes = 0;
  for (const Value& tensor : {matmul->a, matmul->b, op.result()})
    bytes += static_cast<double>(guess(tensor.numel())) * item_size(tensor.dtype());
  time = std::max(time, kLargeLaunch + bytes / (gpu.bandwidth * kLargeShareOfBandwidth));
  return matmul->is_grouped ? kShortLaunch + time * kGroupedSlowdown : time;
}

bool is_large_matmul(int64_t m, int64_t n, int64_t k) {
  return std::min({m, n, k}) >= kLeastLargeSide &&
         MatmulSizes{.m = m, .n = n, .k = k}.multiplications() >= kLeastLargeWork;
}

bool is_marked_for_cublaslt(const Op& call) {
  return dynamic_cast<const ForCublasLt*>(call.attachment.get()) != nullptr;
}

const Template& cublaslt_matmul_template() {
  static const CublasLtTemplate kTemplate;
  return kTemplate;
}

const Template& pytorch_matmul_template() {
  static const PytorchTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

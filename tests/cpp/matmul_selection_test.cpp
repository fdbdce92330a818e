// Who runs a matmul on a given target. No device is needed, and no tensor is allocated.
#include <gtest/gtest.h>

#include <algorithm>

#include "fusion/fuse.h"
#include "kernel_harness.h"
#include "kernels/choose.h"
#include "ops/matmul.h"
#include "passes/matmul/pad_matmuls.h"
#include "passes/matmul/thin_matmuls.h"
#include "runtime/library_product.h"

namespace fulmen::testing {
namespace {

using kernels::Verdict;

class MatmulSelection : public ::testing::Test {
 protected:
  void use_gpu(int architecture) {
    options_.target.gpu = kernels::typical_gpu(architecture);
    device_ = {Device::kCuda, 0};
    dtype_ = DType::kBF16;
  }

  std::vector<Verdict> verdicts(int64_t m, int64_t n, int64_t k) const {
    Sketch sketch(device_);
    ops::matmul(sketch.b, sketch.input(dtype_, {m, k}), sketch.input(dtype_, {n, k}), {}, /*is_transposed=*/true);
    return kernels::choose_alone(sketch.trace.ops.back(), options_).verdicts;
  }

  std::string winner(int64_t m, int64_t n, int64_t k) const { return verdicts(m, n, k)[0].name; }

  Verdict verdict_on(const std::string& name, int64_t m, int64_t n, int64_t k) const {
    std::vector<Verdict> all = verdicts(m, n, k);
    return *std::ranges::find(all, name, &Verdict::name);
  }

  kernels::Options options_{.is_inference = true};
  Device device_;
  DType dtype_ = DType::kF32;
};

TEST_F(MatmulSelection, EveryLayerOfADecodingStepGetsAKernelOnEveryGpu) {
  for (int architecture : {70, 75, 80, 86, 89, 90, 100, 120}) {
    use_gpu(architecture);
    for (auto [n, k] : {std::pair(256, 1536), {4096, 4096}, {4096, 14336}, {128256, 2048}, {50257, 768}})
      EXPECT_EQ(winner(1, n, k), "small_matmul") << architecture << ": " << n << " x " << k;
  }
}

TEST_F(MatmulSelection, TheSmallKernelLosesOnItsEstimateWhereItsBlocksAreFewOrNearlyEmpty) {
  use_gpu(90);
  for (auto [n, k] : {std::pair(8, 1 << 18), {1 << 18, 8}}) {
    EXPECT_EQ(winner(1, n, k), "pytorch_matmul");
    EXPECT_EQ(verdict_on("small_matmul", 1, n, k).refusal, "");
  }
}

TEST_F(MatmulSelection, KernelsTakeShortMatmulsAndThoseThatTheLibraryFindsMisaligned) {
  use_gpu(90);
  for (int64_t m : {32, 64, 128}) {
    EXPECT_EQ(winner(m, 1024, 4096), "short_hopper_matmul");
    EXPECT_EQ(winner(m, 14336, 4096), "pytorch_matmul");
    EXPECT_EQ(winner(m, 50257, 768), "warpgroup_matmul");
  }
}

TEST_F(MatmulSelection, CapabilitiesDecideAndForcingLiftsNoHardLimit) {
  use_gpu(90);
  for (const char* name : {"warpgroup_matmul", "hopper_matmul"}) {
    options_.target.gpu.has_wgmma = true;
    options_.forced = {};
    EXPECT_NE(winner(8, 64, 64), name);
    options_.forced[name] = "";
    EXPECT_EQ(winner(8, 64, 64), name);
    EXPECT_NE(verdict_on(name, 8, 64, 60).refusal, "");
    options_.target.gpu.has_wgmma = false;
    EXPECT_NE(verdict_on(name, 8, 64, 64).refusal, "");
  }
}

TEST_F(MatmulSelection, ASliceOfAGpuIsOfferedNoClusterLargerThanItself) {
  use_gpu(90);
  for (const char* name : {"warpgroup_matmul", "hopper_matmul"}) {
    options_.forced = {{name, ""}};
    options_.target.gpu.multiprocessors = 100;
    size_t on_whole = verdicts(512, 4096, 4096).size();
    double time_on_whole = verdicts(512, 4096, 4096)[0].time;
    options_.target.gpu.multiprocessors = 1;
    EXPECT_LT(verdicts(512, 4096, 4096).size(), on_whole);
    EXPECT_GT(verdicts(512, 4096, 4096)[0].time, time_on_whole);
  }
}

TEST_F(MatmulSelection, CublasLtTakesLongMatmulsFromPytorchWhereItIsCalled) {
  use_gpu(90);
  EXPECT_EQ(winner(4096, 4096, 4096), "pytorch_matmul");
  options_.target.gpu.has_cublaslt = true;
  EXPECT_EQ(winner(4096, 4096, 4096), "cublaslt_matmul");
  EXPECT_EQ(winner(512, 512, 512), "pytorch_matmul");
}

TEST_F(MatmulSelection, TheRuntimeGetsEachCallThatCublasLtWinsWithOrWithoutAnEpilogue) {
  use_gpu(90);
  options_.target.gpu.has_cublaslt = true;
  Sketch sketch(device_);
  auto square = [&](int64_t side) { return sketch.input(dtype_, {side, side}); };
  ops::Term x = square(4096);
  sketch.output(x.of(ops::matmul(sketch.b, x, square(4096), {}, /*is_transposed=*/true)));
  sketch.output(x.of(ops::matmul(sketch.b, square(4096), square(4096))) + x);
  sketch.output(x.of(ops::matmul(sketch.b, square(512), square(512))));
  Trace fused = fusion::prepare_and_fuse(sketch.trace, options_);
  verify(fused);
  std::vector<std::string> calls;
  for (const OpRef& op : fused.ops) {
    if (!op->is(Family::kView)) calls.push_back(cat(op->info->name, LibraryProduct::of(*op) ? " by cuBLASLt" : ""));
  }
  EXPECT_EQ(calls, (std::vector<std::string>{"linear by cuBLASLt", "mm_add by cuBLASLt", "mm"}));
}

TEST_F(MatmulSelection, PaddedAndSplitMatmulsAreMatmulsAgain) {
  use_gpu(90);
  auto rewritten = [&](Trace (*pass)(const Trace&), DType dtype, int64_t m, int64_t n) {
    Sketch sketch(device_);
    ops::Term x = sketch.input(dtype, {m, 2048});
    sketch.output(x.of(ops::matmul(sketch.b, x, sketch.input(dtype, {n, 2048}), sketch.input(dtype, {n}), true)));
    Trace trace = pass(sketch.trace);
    verify(trace);
    return ops::as_matmul(**std::ranges::find(trace.ops, &ops::kMatmul, &Op::info)).value();
  };
  EXPECT_EQ(rewritten(pad_matmuls, DType::kBF16, 4096, 5003).n(), 5008);
  EXPECT_TRUE(rewritten(reshape_thin_matmuls, DType::kF32, 60, 24).is_batched());
}

TEST_F(MatmulSelection, TheBlockedKernelNeedsAnUntunedBlasAndWorkForEveryCoreAndLane) {
  kernels::Cpu& cpu = options_.target.cpu = {.cores = 8, .vector_bits = 256};
  EXPECT_EQ(winner(128, 3072, 768), "pytorch_matmul");
  cpu.has_tuned_blas = false;
  EXPECT_EQ(winner(128, 3072, 768), "blocked_matmul");
  EXPECT_EQ(winner(1, 3072, 768), "blocked_matmul");
  EXPECT_EQ(winner(128, 64, 768), "pytorch_matmul");
  EXPECT_EQ(winner(8192, 4, 768), "pytorch_matmul");
}

}  // namespace
}  // namespace fulmen::testing

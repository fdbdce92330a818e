#include <algorithm>
#include <set>

#include "codegen/cpu/emit.h"
#include "codegen/cuda/emit.h"
#include "fusion/fuse.h"
#include "fusion/kernel.h"
#include "kernel_layers.h"
#include "runtime/kernel.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/without_gpu.h"

namespace fulmen::testing {
namespace {

using ops::Term;

constexpr Device kGpu{Device::kCuda, 0};
constexpr DType kHalf = DType::kBF16;

std::vector<const loops::Program*> programs_of(const Trace& trace) {
  std::vector<const loops::Program*> programs;
  for (const OpRef& op : trace.ops) {
    if (op->is(Family::kFusion)) programs.push_back(&fusion::fusion_of(*op).program);
  }
  return programs;
}

Numbers parameters_of(const Op& op, const Numbers& numbers) {
  Numbers parameters;
  for (const Expr& value : fusion::fusion_of(op).parameter_values) parameters.push_back(evaluate(value, numbers));
  return parameters;
}

codegen::Source source_of(const Op& op, const Numbers& numbers) {
  const loops::Program& program = fusion::fusion_of(op).program;
  if (program.device.is_cuda()) return codegen::emit_cuda(program, parameters_of(op, numbers), true);
  return codegen::emit_cpu(program, parameters_of(op, numbers));
}

// Grouping needs no device, so both are always tested.
class Grouping : public ::testing::TestWithParam<Device::Kind> {
 protected:
  template <class Layer, class... Arguments>
  static int kernels_of(Layer layer, const Arguments&... arguments) {
    Sketch sketch({GetParam(), 0});
    layer(sketch, kHalf, arguments...);
    return sketch.count_kernels();
  }
};

TEST_P(Grouping, ALayerIsOneKernel) {
  EXPECT_EQ(kernels_of(layers::softmax, Shape{8, 512, 1024}, 2), 1);
  EXPECT_EQ(kernels_of(layers::softmax, Shape{8, 24, 1024}, 1), 1);
  EXPECT_EQ(kernels_of(layers::residual_rms_norm, 8192, 2048), 1);
  EXPECT_EQ(kernels_of(layers::residual_layer_norm, 25216, 768), 1);
  EXPECT_EQ(kernels_of(layers::rotary, 4, 2048, 32, 64), 1);
  EXPECT_EQ(kernels_of(layers::swiglu_backward, Shape{8192, 8192}), 1);
  EXPECT_EQ(kernels_of(layers::cross_entropy_backward, 8192, 128256), 1);
}

TEST_P(Grouping, CrossEntropyLeavesOnlyTheMeanForASecondKernel) {
  EXPECT_EQ(kernels_of(layers::cross_entropy, 8192, 128256), 2);
}

TEST_P(Grouping, AWeightGradientSharesThePassOverTheRows) {
  Sketch s({GetParam(), 0});
  layers::rms_norm_backward(s, kHalf, 8192, 2048);
  Trace fused = s.fused();
  auto programs = programs_of(fused);
  ASSERT_EQ(programs.size(), 2) << print(fused);
  EXPECT_GT(programs[0]->folded_rows, 1);
  EXPECT_LE(programs[1]->reduced, 8192 / 16);
}

TEST_P(Grouping, IdenticalLayersGiveIdenticalPrograms) {
  Sketch s({GetParam(), 0});
  Value x = s.input(kHalf, {512, 256});
  for (int layer = 0; layer < 12; ++layer) {
    Term sum = s.term(x) + s.b.emit_one(kOpaque, {x});
    Term normal = sum.wide() * (sum.wide() * sum.wide()).mean({1})(prims::kRsqrt);
    x = s.b.emit_one(kOpaque, {normal.to(kHalf) * s.input(kHalf, {256})});
  }
  s.output(x);
  Trace fused = s.fused();
  std::set<std::string> distinct;
  for (const loops::Program* program : programs_of(fused)) distinct.insert(loops::print(*program));
  EXPECT_EQ(programs_of(fused).size(), 12);
  EXPECT_EQ(distinct.size(), 1);
}

TEST_P(Grouping, SymbolicSizesFuseAsStaticOnesDo) {
  Expr batch = Expr::symbol(0, {2, kUnbounded}, 4);
  Expr length = Expr::symbol(1, {2, kUnbounded}, 2048);
  Expr rows = batch * length * 2;
  EXPECT_EQ(kernels_of(layers::softmax, Shape{batch, 8, length - 1, length + 1}, 3), 1);
  EXPECT_EQ(kernels_of(layers::residual_rms_norm, rows, 2048), 1);
  EXPECT_EQ(kernels_of(layers::rms_norm_backward, rows, 2048), 2);
  EXPECT_EQ(kernels_of(layers::gelu_backward_with_bias, rows, 3072), 2);
  EXPECT_EQ(kernels_of(layers::rotary, batch, length + 1, 32, 64), 1);
  EXPECT_EQ(kernels_of(layers::cross_entropy, batch * (length - 1), 128256), 2);
}

TEST_P(Grouping, AContiguousOpOnSymbolicSizesIsOneFlatLoop) {
  Sketch s({GetParam(), 0});
  Expr batch = s.symbol(4);
  Expr length = s.symbol(100);
  layers::swiglu(s, kHalf, {batch, length - 1, length + batch, 768});
  std::string kernel = source_of(*s.fused().ops[0], s.numbers).kernel;
  EXPECT_EQ(kernel.find("fm_quot"), std::string::npos) << kernel;
  EXPECT_EQ(kernel.find("fm_rem"), std::string::npos) << kernel;
}

TEST_P(Grouping, AProgramDoesNotDependOnWhatItsSymbolsAreCalled) {
  std::set<std::string> distinct;
  for (int first = 0; first < 12; ++first) {
    Sketch s({GetParam(), 0});
    s.numbers.resize(first);
    Expr batch = s.symbol(4 + first);
    Expr past = s.symbol(100 + first);
    layers::grown_cache(s, kHalf, batch, past, s.symbol(30 - first));
    distinct.insert(loops::print(*programs_of(s.fused())[0]));
  }
  EXPECT_EQ(distinct.size(), 1) << join(distinct, "\n");
}

TEST_P(Grouping, AStreamOfLengthsNeedsFewVariants) {
  Sketch s({GetParam(), 0});
  Expr length = s.symbol(100);
  layers::softmax(s, kHalf, {32, 12, length, length}, 3);
  layers::rms_norm_backward(s, kHalf, length * 32, 768);
  layers::gelu_backward_with_bias(s, kHalf, length * 32, 3072);
  for (const OpRef& op : s.fused().ops) {
    std::vector<codegen::Source> variants;
    for (int64_t value = 2; value <= 512 && op->is(Family::kFusion); ++value) {
      auto serves = [&](const codegen::Source& source) { return source.sizes.contains(parameters_of(*op, {value})); };
      if (std::ranges::none_of(variants, serves)) variants.push_back(source_of(*op, {value}));
    }
    EXPECT_LE(variants.size(), 4) << print(*op);
  }
}

TEST_P(Grouping, RepeatedStencilsStaySmall) {
  Sketch s({GetParam(), 0});
  Value x = s.input(DType::kF32, {4096});
  for (int step = 0; step < 200; ++step) {
    Expr length = x.size(0) - 1;
    x = s.term(ops::slice(s.b, x, 0, 0, length)) * 0.5 + ops::slice(s.b, x, 0, 1, length);
  }
  s.output(x);
  Trace fused = s.fused();
  for (const loops::Program* program : programs_of(fused)) EXPECT_LT(program->instructions.size(), 500);
}

TEST_P(Grouping, RepeatedDoublingStaysSmall) {
  Sketch s({GetParam(), 0});
  Value x = s.input(DType::kF32, {3});
  for (int step = 0; step < 24; ++step) x = s.b.emit_one(prims::kCat, {Values{x, x}, 0});
  s.output(x);
  Trace fused = s.fused();
  for (const loops::Program* program : programs_of(fused)) EXPECT_LT(program->instructions.size(), 500);
}

FULMEN_ON_EACH_DEVICE(Grouping);

TEST(Fuse, ALibraryOpBetweenTwoKernelsKeepsThemApartAndSaysSo) {
  Sketch s;
  Term y = s.input(DType::kF32, {64})(prims::kExp);
  s.output(y + s.b.emit_one(kOpaque, {y}));
  Trace fused = s.fused();
  ASSERT_EQ(fused.ops.size(), 3);
  EXPECT_EQ(fused.ops[2]->label, "cpu_fusion1");
  EXPECT_NE(fusion::fusion_of(*fused.ops[2]).refusals.at(0).find("must run between"), std::string::npos);
}

TEST(Fuse, AViewThatLeavesTheKernelsStaysAndItsRootIsStored) {
  Sketch s;
  Term y = s.input(DType::kF32, {4, 6}) + 1;
  s.output(ops::transpose(s.b, y, 0, 1));
  Trace fused = s.fused();
  ASSERT_EQ(fused.ops.size(), 2);
  EXPECT_EQ(fused.ops[0]->results, Values{y.value});
  EXPECT_TRUE(fused.ops[1]->is(prims::kPermute));
}

TEST(Fuse, EffectsKeepTheirOrderAndWritesStayLast) {
  const OpInfo draw = {.module = "test", .name = "draw", .effects = kRandom, .shape = kOpaque.shape};
  Sketch s;
  Term x = s.input(DType::kF32, {64});
  Value first = s.b.emit_one(draw, {x + 1});
  Value second = s.b.emit_one(draw, {x});
  s.output(first);
  s.b.emit(prims::kWrite, {x, x * second});
  Trace fused = s.fused();
  Values drawn;
  for (const OpRef& op : fused.ops) {
    if (op->is(draw)) drawn.push_back(op->result());
  }
  EXPECT_EQ(drawn, (Values{first, second}));
  const Op& last = *fused.ops.back();
  ASSERT_TRUE(last.is(Family::kFusion));
  EXPECT_TRUE(fusion::fusion_of(last).is_final);
  EXPECT_EQ(last.args.tensors().at(fusion::fusion_of(last).destinations.at(0)), x.value);
}

TEST(Fuse, OtherTypesAndDisabledDevicesAreLeftAlone) {
  Sketch s;
  s.output(s.input(DType::kC64, {4}) + 1);
  EXPECT_EQ(s.count_kernels(), 0);
  s.output(s.input(DType::kF32, {4}) + 1);
  EXPECT_EQ(fusion::prepare_and_fuse(s.trace, {.enabled = [](Device device) { return device.is_cuda(); }}).ops,
            s.trace.ops);
}

TEST(CudaSource, RotaryEmbeddingMovesWholeVectors) {
  Sketch s(kGpu);
  layers::rotary(s, kHalf, 4, 2048, 32, 64);
  Trace fused = s.fused();
  codegen::CudaSource source = codegen::emit_cuda(*programs_of(fused)[0], {}, true);
  EXPECT_EQ(source.alignments, std::vector<int>(4, 16));
  EXPECT_EQ(source.kernel.find("b0["), std::string::npos) << source.kernel;
  EXPECT_EQ(codegen::emit_cuda(*programs_of(fused)[0], {}, false).alignments, (std::vector{2, 2, 2, 16}));
}

TEST(CudaSource, SymbolicRowsMoveWholeVectorsWhereTheirLengthAllows) {
  Sketch s(kGpu);
  Expr rows = s.symbol(64);
  layers::softmax(s, kHalf, {rows, s.symbol(100) + 1}, 1);
  Trace fused = s.fused();
  for (int64_t length : {199, 200}) {
    codegen::CudaSource source =
        codegen::emit_cuda(*programs_of(fused)[0], parameters_of(*fused.ops[0], {64, length - 1}), true);
    EXPECT_EQ(source.alignments[0] == 16, length == 200) << source.kernel;
  }
}

TEST(CudaSource, CrossEntropyReadsALongRowOnce) {
  Sketch s(kGpu);
  layers::cross_entropy(s, kHalf, 8192, 128256);
  Trace fused = s.fused();
  std::string kernel = codegen::emit_cuda(*programs_of(fused)[0], {}, true).kernel;
  EXPECT_EQ(kernel.find("(b0 + "), kernel.rfind("(b0 + ")) << kernel;
}

TEST(CudaSource, LayersCompileWithNvrtc) {
  if (!kernels::has_nvrtc()) GTEST_SKIP() << "no NVRTC";
  Sketch s;
  layers::cross_entropy(s, kHalf, 8192, 128256);
  layers::rms_norm_backward(s, DType::kF16, 8192, 2048);
  layers::softmax(s, DType::kF64, {1 << 16, 1 << 16}, 1);
  layers::gelu(s, kHalf, {25216, 3072});
  EXPECT_EQ(compile_trace_for_cuda(s.trace, "sm_90").size(), 5);
}

TEST(CudaSource, IndicesAreWideOnlyWhereTheyMustBe) {
  for (int64_t rows : {1 << 10, 1 << 16}) {
    Sketch s(kGpu);
    layers::softmax(s, kHalf, {rows, 1 << 16}, 1);
    Trace fused = s.fused();
    std::string kernel = codegen::emit_cuda(*programs_of(fused)[0], {}, true).kernel;
    EXPECT_EQ(kernel.find("const i64 i") != std::string::npos, rows == 1 << 16);
  }
}

}  // namespace
}  // namespace fulmen::testing

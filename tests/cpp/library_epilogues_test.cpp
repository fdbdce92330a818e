#include "kernels/matmul/library_epilogues.h"

#include <numbers>

#include "base/text.h"
#include "kernel_harness.h"
#include "ops/matmul.h"
#include "passes/simplify/dce.h"

namespace fulmen::testing {
namespace {

using ops::Term;
using Names = std::vector<std::string>;

constexpr kernels::Gpu kHopper = {.has_wgmma = true, .has_cublaslt = true};
constexpr double kSlope = 0.7978845608;

Term tanh_gelu(const Term& x) { return x * 0.5 * (((x + x * x * x * 0.044715) * kSlope)(prims::kTanh) + 1); }
Term erf_gelu(const Term& x) { return x * 0.5 * ((x / std::numbers::sqrt2)(prims::kErf) + 1); }

// Folding needs no GPU.
class Epilogues : public ::testing::Test {
 protected:
  Term matrix(int64_t rows = 4096) { return sketch_.input(DType::kBF16, {rows, 2048}); }

  Term product(const Term& x, bool has_bias = false) {
    Value bias = has_bias ? sketch_.input(DType::kBF16, {2048}).value : Value();
    return x.of(ops::matmul(sketch_.b, x, matrix(2048), bias, /*is_transposed=*/true));
  }

  // What is left of the ops that give these, views aside, with a "2" after those that have a second result.
  Names folded(const Values& outputs, kernels::Gpu gpu = kHopper) {
    sketch_.trace.outputs = outputs;
    Trace trace = kernels::fold_library_epilogues(eliminate_dead_code(sketch_.trace), {.target = {gpu}});
    verify(trace);
    Names names;
    for (const OpRef& op : trace.ops) {
      if (!op->is(Family::kView)) names.push_back(cat(op->info->name, op->results.size() > 1 ? "2" : ""));
    }
    return names;
  }

  bool has_gelu(const Value& output, kernels::Gpu gpu = kHopper) {
    return folded({output}, gpu)[0].starts_with("mm_gelu");
  }

  Sketch sketch_{{Device::kCuda, 0}};
};

TEST_F(Epilogues, AGeluIsFoundHoweverItIsWritten) {
  Term x = product(matrix());
  EXPECT_EQ(folded({tanh_gelu(x)}), Names{"mm_gelu"});
  EXPECT_EQ(folded({tanh_gelu(x.wide()).to(DType::kBF16)}), Names{"mm_gelu"});
  EXPECT_EQ(folded({x / 2 + (x * kSlope * (x * 0.044715 * x + 1))(prims::kTanh)*x / 2}), Names{"mm_gelu"});
  EXPECT_EQ(folded({tanh_gelu(x.of(ops::reshape(x.b, x, {4, 1024, 2048})))}), Names{"mm_gelu"});
}

TEST_F(Epilogues, WhatOnlyResemblesAGeluIsLeft) {
  Term x = product(matrix());
  EXPECT_FALSE(has_gelu(tanh_gelu(x * 1.001)));
  EXPECT_FALSE(has_gelu(tanh_gelu(x) + 1e-9));
  EXPECT_FALSE(has_gelu(tanh_gelu(x)(prims::kMinimum, 10)));
  EXPECT_FALSE(has_gelu(tanh_gelu(x.wide())));
  EXPECT_FALSE(has_gelu(tanh_gelu(x.to(DType::kF16)).to(DType::kBF16)));
  EXPECT_FALSE(has_gelu(x * 0.5 * ((x * kSlope)(prims::kTanh) + 1)));
  EXPECT_FALSE(has_gelu(tanh_gelu(x + 256 + -256)));
  EXPECT_FALSE(has_gelu(product(matrix()) * 0.5 * (((x + x * x * x * 0.044715) * kSlope)(prims::kTanh) + 1)));
}

TEST_F(Epilogues, TheErfFormIsLeft) {
  Term activated = erf_gelu(product(matrix(), true));
  EXPECT_FALSE(has_gelu(activated));
  EXPECT_FALSE(has_gelu(activated, {}));
}

TEST_F(Epilogues, AGelusInputIsKeptOnlyIfItIsRead) {
  Term x = product(matrix(), true);
  EXPECT_EQ(folded({tanh_gelu(x), x}), Names{"mm_gelu2"});
  EXPECT_EQ(folded({tanh_gelu(x)}, {}), Names{"mm_gelu"});
  EXPECT_EQ(folded({tanh_gelu(x), x}, {})[0], "matmul");
}

TEST_F(Epilogues, AGeluThatAKernelReadsStaysInThatKernel) {
  EXPECT_FALSE(has_gelu(tanh_gelu(product(matrix())) * matrix()));
}

TEST_F(Epilogues, SumsAreChainedThroughTheirProducts) {
  Term first = product(matrix());
  Term two = first + product(matrix());
  Term three = product(matrix(), true) + two;
  EXPECT_EQ(folded({three}), (Names{"matmul", "mm_add", "mm_add"}));
  EXPECT_EQ(folded({three}, {}), (Names{"matmul", "matmul", "add", "matmul", "add"}));
}

TEST_F(Epilogues, OtherSumsStayInKernels) {
  Term residual = matrix();
  Term doubled = residual * 2;
  Term x = product(residual);
  EXPECT_EQ(folded({x + residual, x}), (Names{"matmul", "add"}));
  EXPECT_EQ(folded({x + x}), (Names{"matmul", "add"}));
  EXPECT_EQ(folded({x + doubled}), (Names{"mul", "matmul", "add"}));
  EXPECT_EQ(folded({x + matrix(1)}), (Names{"matmul", "add"}));
  EXPECT_EQ(folded({product(matrix(128)) + matrix(128)}), (Names{"matmul", "add"}));
}

}  // namespace
}  // namespace fulmen::testing

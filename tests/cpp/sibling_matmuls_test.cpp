#include "kernels/matmul/siblings.h"

#include "kernel_harness.h"
#include "ops/matmul.h"

namespace fulmen::testing {
namespace {

using ops::Term;

constexpr int64_t kRows = 16384;
constexpr int64_t kWidth = 1024;

// Merging needs no GPU.
class Siblings : public ::testing::Test {
 protected:
  Term matrix(const Expr& rows, int64_t columns) { return sketch_.input(DType::kBF16, {rows, columns}); }
  static Term mm(const Term& left, const Value& right) { return left.of(ops::matmul(left.b, left, right)); }

  // The sizes of the products' results, and the number of joins.
  std::pair<std::vector<Shape>, int> merged(const Values& outputs) {
    sketch_.trace.outputs = outputs;
    Trace trace = kernels::merge_sibling_matmuls(sketch_.trace);
    verify(trace);
    std::vector<Shape> products;
    int joins = 0;
    for (const OpRef& op : trace.ops) {
      if (op->is(ops::kMatmul)) products.push_back(op->result().sizes());
      joins += op->is(prims::kCat) ? 1 : 0;
    }
    return {products, joins};
  }

  Values project(const Term& x, const std::vector<int64_t>& widths) {
    Values results;
    for (int64_t width : widths) results.push_back(mm(x, matrix(kWidth, width))(prims::kSin));
    return results;
  }

  Sketch sketch_{{Device::kCuda, 0}};
};

TEST_F(Siblings, NarrowOnesTakeOneWideOneAlong) {
  auto [products, joins] = merged(project(matrix(kRows, kWidth), {2048, 1024, 128, 128}));
  EXPECT_EQ(products, (std::vector<Shape>{{kRows, 2048}, {kRows, 1280}}));
}

TEST_F(Siblings, WideOnesAndShortOnesStayApart) {
  EXPECT_EQ(merged(project(matrix(kRows, kWidth), {1024, 512, 512})).second, 0);
  EXPECT_EQ(merged(project(matrix(512, kWidth), {1024, 128, 128})).second, 0);
}

TEST_F(Siblings, BothGradientsShareOneJoinOfTheCotangents) {
  Term x = matrix(kRows, kWidth);
  Values weight_gradients;
  Value input_gradient;
  for (int64_t width : {128, 128, 1024}) {
    Term g = matrix(kRows, width)(prims::kSin);
    Term part = mm(g, matrix(width, kWidth));
    input_gradient = input_gradient ? (part + input_gradient).value : part.value;
    weight_gradients.push_back(mm(g.of(ops::transpose(g.b, g, 0, 1)), x));
  }
  weight_gradients.push_back(input_gradient);
  auto [products, joins] = merged(weight_gradients);
  EXPECT_EQ(products, (std::vector<Shape>{{kRows, kWidth}, {1280, kWidth}}));
  EXPECT_EQ(joins, 2);
}

TEST_F(Siblings, AProductThatNeedsItsSiblingStaysApart) {
  Term x = matrix(kRows, kWidth);
  Term first = mm(x, matrix(kWidth, 128));
  EXPECT_EQ(merged({mm(x, ops::slice(x.b, first, 0, 0, kWidth))(prims::kSin)}).second, 0);
}

TEST_F(Siblings, NothingMovesPastAWrite) {
  Term x = matrix(kRows, kWidth);
  Values results = project(x, {128});
  x.b.emit(prims::kWrite, {x, matrix(kRows, kWidth)});
  results.push_back(project(x, {128})[0]);
  EXPECT_EQ(merged(results).second, 0);
}

}  // namespace
}  // namespace fulmen::testing

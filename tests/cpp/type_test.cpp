#include "ir/type.h"

#include <gtest/gtest.h>

#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

TensorType strided(Shape sizes, Shape strides) { return {DType::kF32, {}, std::move(sizes), std::move(strides)}; }

TEST(Type, ViewsNeedContiguousRuns) {
  TensorType transposed = strided({4, 6}, {1, 4});
  EXPECT_EQ(view_strides(transposed, {2, 2, 3, 2}), (Shape{2, 1, 8, 4}));
  EXPECT_EQ(view_strides(transposed, {24}), std::nullopt);
}

TEST(Type, ElementwiseLayoutFollowsTheFirstOperandWithAnOpinion) {
  TensorType row = strided({3}, {1});
  TensorType transposed = strided({2, 3}, {1, 2});
  TensorType plain = strided({2, 3}, {3, 1});
  EXPECT_EQ(elementwise_strides({2, 3}, {&row, &transposed, &plain}), (Shape{1, 2}));
  EXPECT_EQ(elementwise_strides({2, 3}, {&plain, &transposed}), (Shape{3, 1}));
}

TEST(Type, PreservedStridesCloseGaps) { EXPECT_EQ(preserved_strides(strided({2, 3}, {2, 8})), (Shape{1, 2})); }

class SymbolicType : public testing::Test {
 protected:
  Expr size(int64_t value) { return assumptions.new_symbol(value, {2, kUnbounded}); }
  Expr count(int64_t value) { return assumptions.new_symbol(value, {0, kUnbounded}); }
  std::string guards() {
    std::string text;
    for (const Condition& condition : assumptions.take_conditions()) {
      append(text, condition);
      text += ";";
    }
    return text;
  }

  Assumptions assumptions;
  Assumptions::Scope scope{&assumptions};
};

TEST_F(SymbolicType, LayoutQuestionsNeedNoGuards) {
  Expr rows = count(0);
  Expr columns = size(2) - 1;
  TensorType permuted = strided({4, rows, 1, columns}, {1, columns * 4, 7, 4});
  TensorType row = strided({columns}, {1});
  EXPECT_TRUE(is_dense(permuted));
  EXPECT_FALSE(is_contiguous(permuted));
  Shape strides = elementwise_strides(permuted.sizes, {&permuted, &row});
  EXPECT_TRUE(same_layout(permuted, strided(permuted.sizes, strides)));
  EXPECT_EQ(memory_order(strided({columns, rows}, {1, columns})), (Dims{1, 0}));
  EXPECT_EQ(guards(), "");
}

TEST_F(SymbolicType, ViewsOfPolynomialSizesNeedNoGuards) {
  Expr batch = size(3);
  Expr length = size(2) - 1;
  TensorType x = strided({batch * length, 8}, {16, 1});
  EXPECT_EQ(decide_view_strides(x, {batch, length, 2, 4}), (Shape{length * 16, 16, 4, 1}));
  EXPECT_EQ(view_strides(x, {batch * length * 8}), std::nullopt);
  EXPECT_EQ(guards(), "");
}

TEST_F(SymbolicType, AViewTiesOnlyTheSizesThatItSplits) {
  Expr tokens = count(0);
  EXPECT_TRUE(decide_view_strides(contiguous_type(DType::kF32, {}, {tokens, size(8)}), {tokens, 2, 4}));
  EXPECT_EQ(guards(), "s1 == 8;");
}

TEST_F(SymbolicType, AViewThatNeedsASizeOfOneGuardsOnIt) {
  Expr tokens = count(1);
  Expr width = size(8);
  TensorType transposed = strided({width, tokens}, {1, width});
  EXPECT_EQ(view_strides(transposed, {width * tokens}), std::nullopt);
  EXPECT_EQ(decide_view_strides(transposed, {width * tokens}), Shape{1});
  EXPECT_EQ(guards(), "s0 == 1;");
}

}  // namespace
}  // namespace fulmen

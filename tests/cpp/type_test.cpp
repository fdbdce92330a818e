#include "ir/type.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace fulmen

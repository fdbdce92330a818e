#include "ops/matmul.h"

#include "ops/known.h"
#include "ops/tensor.h"

namespace fulmen::ops {
namespace {

std::vector<TensorType> gelu_types(const Args& args) {
  const Value& left = args[0].tensor();
  std::vector<TensorType> types = {contiguous_type(left.dtype(), left.device(), args[3].shape())};
  if (!args[4].is_none()) types.push_back(contiguous_type(left.dtype(), left.device(), args[4].shape()));
  return types;
}

std::vector<TensorType> sum_types(const Args& args) {
  const Value& addend = args[3].tensor();
  return {contiguous_type(addend.dtype(), addend.device(), addend.sizes())};
}

}  // namespace

const OpInfo kMmAdd = {.module = "prims", .name = "mm_add", .shape = sum_types};
const OpInfo kMmGelu = {.module = "prims", .name = "mm_gelu", .shape = gelu_types};

Expr MatrixProduct::rows() const { return extent(left, all_dims(left.rank() - 1)); }
Value MatrixProduct::left_matrix(Builder& b) const { return reshape(b, left, {rows(), depth()}); }
Value MatrixProduct::right_matrix(Builder& b) const { return is_linear ? transpose(b, right, 0, 1) : right; }

std::optional<MatrixProduct> as_plain_product(const Op& op) {
  static const OpInfo& linear = aten("linear");
  static const OpInfo& mm = aten("mm");
  static const OpInfo& addmm = aten("addmm");
  auto operand = [&](size_t position) { return op.args[position].tensor_or_none(); };
  if (op.is(linear)) return MatrixProduct{operand(0), operand(1), operand(2), {}, true};
  if (op.is(mm)) return MatrixProduct{operand(0), operand(1)};
  if (op.is(addmm)) return MatrixProduct{operand(1), operand(2), operand(0)};
  return std::nullopt;
}

std::optional<MatrixProduct> as_matrix_product(const Op& op) {
  if (!op.is(kMmAdd) && !op.is(kMmGelu)) return as_plain_product(op);
  Value addend = op.is(kMmAdd) ? op.args[3].tensor() : Value();
  return MatrixProduct{op.args[0].tensor(), op.args[1].tensor(), op.args[2].tensor_or_none(), addend};
}

}  // namespace fulmen::ops

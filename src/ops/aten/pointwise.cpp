#include "ops/aten/pointwise.h"

#include <algorithm>

namespace fulmen::ops {

int category(DType dtype) { return is_floating(dtype) ? 2 : static_cast<int>(dtype != DType::kBool); }

DType result_type(const Builder& b, const std::vector<Arg>& operands) {
  enum Rank { kDimensioned, kZeroDim, kNumber, kRankCount };
  std::vector<std::optional<DType>> ranks(kRankCount);
  auto include = [&](Rank rank, DType dtype) { ranks[rank] = promote(ranks[rank].value_or(dtype), dtype); };
  for (const Arg& operand : operands) {
    if (operand.is_tensor()) {
      include(operand.tensor().rank() > 0 ? kDimensioned : kZeroDim, operand.tensor().dtype());
    } else if (operand.is_float()) {
      include(kNumber, b.default_dtype);
    } else {
      require(operand.is_number());
      include(kNumber, operand.is<bool>() ? DType::kBool : DType::kI64);
    }
  }
  DType result = DType::kBool;
  for (const std::optional<DType>& dtype : ranks) {
    if (dtype && category(*dtype) > category(result)) result = *dtype;
  }
  return result;
}

DType floating_result_type(const Builder& b, const std::vector<Arg>& operands) {
  DType dtype = result_type(b, operands);
  return is_floating(dtype) ? dtype : b.default_dtype;
}

Arg rounded_option(const Term& like, const Arg& number, DType dtype) {
  if (!is_half(dtype)) return number;
  return like.of(full(like.b, {}, number, math_type(dtype), like.value.device())).to(dtype).wide();
}

Pointwise::Pointwise(Builder& b, std::vector<Arg> operands, DType dtype, NumbersAre numbers)
    : b_(b), operands_(std::move(operands)), dtype_(dtype), sizes_(broadcast_shape(operands_)) {
  auto first = std::ranges::find_if(operands_, &Arg::is_tensor);
  require(first != operands_.end());
  device_ = first->tensor().device();
  std::vector<TensorType> iterated;
  for (const Arg& operand : operands_) {
    if (!operand.is_tensor()) {
      require(fits(operand, math_type(dtype)));
      if (numbers == kWrapped) iterated.emplace_back();
      continue;
    }
    TensorType& type = iterated.emplace_back(operand.tensor().type());
    require(type.device == device_);
    // The CPU converts an operand in a copy, and a GPU as it loads it.
    if (type.dtype != dtype && !device_.is_cuda()) type.strides = preserved_strides(type);
  }
  std::vector<const TensorType*> types;
  for (const TensorType& type : iterated) types.push_back(&type);
  strides_ = elementwise_strides(sizes_, types);
}

Term Pointwise::operator[](size_t i) const {
  if (operands_[i].is_tensor()) return Term{b_, operands_[i].tensor()}.to(dtype_);
  require(fits(operands_[i], dtype_));
  return {b_, full(b_, {}, operands_[i], dtype_, device_)};
}

Term Pointwise::wide(size_t i) const {
  if (operands_[i].is_tensor()) return (*this)[i].wide();
  return {b_, full(b_, {}, operands_[i], math_type(dtype_), device_)};
}

Term Pointwise::rounded(size_t i) const { return operands_[i].is_tensor() ? wide(i) : wide(i).to(dtype_).wide(); }

void Pointwise::lay_out_like(size_t i) {
  if (operands_[i].tensor().sizes() == sizes_) strides_ = preserved_strides(operands_[i].tensor().type());
}

Value Pointwise::finish(const Value& result, DType dtype) const {
  return with_strides(b_, broadcast(b_, convert(b_, result, dtype), sizes_), strides_);
}

}  // namespace fulmen::ops

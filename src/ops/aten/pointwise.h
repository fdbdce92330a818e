#pragma once

#include "ops/aten/registry.h"

namespace fulmen::ops {

// Orders bool below the integers, and those below floating point.
int category(DType dtype);

// torch.result_type: tensors with dimensions outrank those without, which outrank numbers, within a category.
DType result_type(const Builder& b, const std::vector<Arg>& operands);

// The same, but the default dtype in place of bool and integers.
DType floating_result_type(const Builder& b, const std::vector<Arg>& operands);

// An option of an elementwise op on `dtype`, in the math type, for the kernels that round it to `dtype` first.
Arg rounded_option(const Term& like, const Arg& number, DType dtype);

// The operands of one elementwise ATen op, converted to a common dtype.
class Pointwise {
 public:
  // Eager wraps most numbers in tensors, which have a say in the result's strides. Others are options of its kernel.
  enum NumbersAre : uint8_t { kWrapped, kOptions };

  Pointwise(Builder& b, std::vector<Arg> operands, DType dtype, NumbersAre numbers = kWrapped);
  Pointwise(Builder& b, const std::vector<Arg>& operands, NumbersAre numbers = kWrapped)
      : Pointwise(b, operands, result_type(b, operands), numbers) {}

  DType dtype() const { return dtype_; }
  Device device() const { return device_; }

  // A number is rounded to the common dtype.
  Term operator[](size_t i) const;

  // In the math type. A number is not rounded first.
  Term wide(size_t i) const;

  // In the math type, by way of the common dtype, where a number may overflow.
  Term rounded(size_t i) const;

  // A number stays a number.
  Arg raw(size_t i) const { return operands_[i].is_tensor() ? Arg((*this)[i]) : operands_[i]; }

  // For the ops that make their result with `empty_like` of one operand.
  void lay_out_like(size_t i);

  // Gives `result` the shape, the strides and the dtype that eager gives it.
  Value finish(const Value& result) const { return finish(result, dtype_); }
  Value finish(const Value& result, DType dtype) const;

 private:
  Builder& b_;
  std::vector<Arg> operands_;
  DType dtype_;
  Device device_;
  Shape sizes_;
  Shape strides_;
};

}  // namespace fulmen::ops

#pragma once

#include "ir/subtrace.h"
#include "ops/tensor.h"

namespace fulmen::ops {

// (tensor, indices): one element of a captured tensor. Only in sub-traces. Each index is a value or a constant.
extern const OpInfo kElement;

// Builds a function of single elements. Its parameters come first, and then whatever it reads of the outer trace.
class SubtraceBuilder {
 public:
  Term parameter(std::string name, DType dtype);

  // A symbolic integer or float.
  Term number(const Arg& number) { return {builder, capture(number)}; }

  // The indices are int64, and in range.
  Term element(const Value& tensor, Arg::List indices);

  Subtrace finish(const Value& output);

 private:
  Value capture(const Arg& outer);

  Trace trace_;
  std::vector<Arg> captures_;

 public:
  Builder builder{trace_};
};

}  // namespace fulmen::ops

#pragma once

#include "ir/op.h"
#include "torch/api.h"

namespace fulmen::torch {

using Tensors = std::vector<nb::object>;

// A call of PyTorch for an op, with everything but its tensors and symbols converted beforehand.
class PreparedCall {
 public:
  explicit PreparedCall(OpRef op);

  // `tensor(i)` gives the i-th of `op->args.tensors()`.
  nb::object operator()(const std::function<nb::handle(size_t)>& tensor, const Numbers& numbers) const;

  const Op& op() const { return *op_; }

 private:
  OpRef op_;
  nb::handle function_;
  Tensors constants_;  // One for each argument, null if it holds tensors or symbols.
  nb::object keyword_names_;
};

}  // namespace fulmen::torch

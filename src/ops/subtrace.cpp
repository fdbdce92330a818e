#include "ops/subtrace.h"

#include <algorithm>

#include "base/error.h"

namespace fulmen::ops {

const OpInfo kElement = {.module = "prims", .name = "element", .shape = [](const Args& args) {
                           return std::vector{args[0].tensor().type()};
                         }};

Term SubtraceBuilder::parameter(std::string name, DType dtype) {
  FULMEN_CHECK(captures_.empty(), "the parameter ", name, " follows a capture");
  return {builder, trace_.inputs.emplace_back(std::move(name), TensorType{.dtype = dtype})};
}

Term SubtraceBuilder::element(const Value& tensor, Arg::List indices) {
  FULMEN_CHECK(std::ssize(indices) == tensor.rank(), "wrong number of indices into ", tensor.name());
  return {builder, builder.emit_one(kElement, {capture(tensor), std::move(indices)})};
}

Value SubtraceBuilder::capture(const Arg& outer) {
  if (auto found = std::ranges::find(captures_, outer); found != captures_.end())
    return *(trace_.inputs.end() - (captures_.end() - found));
  captures_.push_back(outer);
  return trace_.inputs.emplace_back(cat("c", captures_.size() - 1), TensorType{.dtype = captured_dtype(outer)});
}

Subtrace SubtraceBuilder::finish(const Value& output) {
  trace_.outputs = {output};
  return {make_scalar_function(trace_, trace_.inputs.size() - captures_.size()), captures_};
}

}  // namespace fulmen::ops

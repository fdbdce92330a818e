#include "passes/simplify/substitute_sizes.h"

#include <algorithm>

#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

bool has_eliminated_symbols() {
  return Assumptions::current() != nullptr && Assumptions::current()->eliminated_count() > 0;
}

}  // namespace

const Value& SizeSubstitution::apply(const Value& value) {
  if (!value || !has_eliminated_symbols()) return value;
  auto [entry, is_new] = replacements_.try_emplace(value, value);
  if (!is_new) return entry->second;
  TensorType type = value.type();
  for (Shape* exprs : {&type.sizes, &type.strides}) {
    for (Expr& expr : *exprs) expr = simplified(expr);
  }
  Assumptions::Scope by_form_alone(nullptr);
  // Eager's contiguous strides count a size of 0 as 1.
  if (std::ranges::count(type.sizes, 0) > 0 && value.strides() == contiguous_strides(value.sizes()))
    type.strides = contiguous_strides(type.sizes);
  if (type != value.type()) entry->second = Value(value.name(), std::move(type));
  return entry->second;
}

Values SizeSubstitution::apply(const Values& values) {
  Values replaced;
  for (const Value& value : values) replaced.push_back(apply(value));
  return replaced;
}

OpRef SizeSubstitution::apply(const OpRef& op) {
  Op copy = *op;
  copy.args = op->args.with_tensors([&](const Value& value) { return apply(value); }).with_numbers(simplified);
  copy.results = apply(op->results);
  copy.constant_results = apply(op->constant_results);
  for (OpRef& inner : copy.body) inner = apply(inner);
  return std::make_shared<const Op>(std::move(copy));
}

Trace SizeSubstitution::apply(const Trace& trace) {
  if (!has_eliminated_symbols()) return trace;
  Trace result = trace.without_ops();
  result.inputs = apply(trace.inputs);
  for (const OpRef& op : trace.ops) result.ops.push_back(apply(op));
  result.outputs = apply(trace.outputs);
  return result;
}

}  // namespace fulmen

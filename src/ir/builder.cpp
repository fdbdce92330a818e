#include "ir/builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "symbolic/assumptions.h"
#include "symbolic/limits.h"

namespace fulmen {
namespace {

// Repeated slices and joins can double the formula for a size each time, and each sliced dimension that for a stride.
void pin_unwieldy_sizes(TensorType& type) {
  bool are_too_many = have_unwieldy_product(type.sizes);
  if (!are_too_many && std::ranges::none_of(type.sizes, is_unwieldy)) return;
  for (Expr& size : type.sizes) {
    if (are_too_many || is_unwieldy(size)) size = size.value();
  }
  for (Expr& stride : type.strides) stride = simplified(stride);
}

}  // namespace

Op Builder::draft(const OpInfo& info, Args args) const {
  return {.info = &info, .args = std::move(args), .line = line, .no_grad = no_grad, .checkpoint = checkpoint};
}

Values Builder::emit(const OpInfo& info, Args args) {
  Op op = draft(info, std::move(args));
  if (info.decompose) {
    op.body = collect([&] { op.results = info.decompose(*this, op.args); });
    if (op.body.empty()) return op.results;
  } else {
    for (TensorType& type : info.shape(op.args)) op.results.push_back(new_value(std::move(type)));
  }
  Values results = op.results;
  append(std::move(op));
  return results;
}

std::vector<OpRef> Builder::collect(const std::function<void()>& build) {
  std::vector<OpRef> ops;
  std::vector<OpRef>* outer = std::exchange(scope_, &ops);
  try {
    build();
  } catch (...) {
    scope_ = outer;
    throw;
  }
  scope_ = outer;
  return ops;
}

Value Builder::new_value(TensorType type) {
  if (Assumptions::current() != nullptr) pin_unwieldy_sizes(type);
  return {cat("t", (*trace_.next_name)++), std::move(type)};
}

Builder& Builder::at(const Op& op) {
  line = op.line;
  no_grad = op.no_grad;
  checkpoint = op.checkpoint;
  return *this;
}

const Value& Rewriter::lookup(const Value& value) const {
  auto found = replacements_.find(value);
  return found == replacements_.end() ? value : found->second;
}

Args Rewriter::lookup(const Args& args) const {
  return args.with_tensors([&](const Value& value) { return lookup(value); });
}

void Rewriter::replace(const Value& value, const Value& replacement) {
  FULMEN_CHECK(value.sizes() == replacement.sizes() && value.dtype() == replacement.dtype() &&
                   same_layout(value.type(), replacement.type()),
               replacement.name(), " does not have the type or the layout of ", value.name());
  replacements_[value] = replacement;
}

OpRef Rewriter::rebound(const OpRef& op) const {
  auto is_replaced = [&](const Value& value) { return replacements_.contains(value); };
  if (std::ranges::none_of(op->args.tensors(), is_replaced)) return op;
  Op copy = *op;
  copy.args = lookup(op->args);
  for (OpRef& inner : copy.body) inner = rebound(inner);
  return std::make_shared<const Op>(std::move(copy));
}

Trace Rewriter::finish() {
  for (Value& output : trace_.outputs) output = lookup(output);
  return std::move(trace_);
}

}  // namespace fulmen

#include "passes/simplify/instantiate.h"

#include "base/error.h"
#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

class Copier {
 public:
  Copier(Builder& b, const std::unordered_map<int, Expr>& numbers) : b_(b), numbers_(numbers) {}

  void bind(const Value& input, Value operand) {
    TensorType type = type_of(input);
    if (!decide_equal(operand.sizes(), type.sizes)) throw Unsupported("a tensor has changed its shape");
    if (!same_layout(operand.type(), type)) {
      if (is_dense(type)) {
        operand = ops::copy(b_, operand, type.strides);
      } else if (!decide_equal(operand.strides(), type.strides)) {
        throw Unsupported("a tensor has changed its strides");
      }
    }
    copies_[input] = operand;
  }

  const Value& copy(const Value& value) {
    Value& found = copies_[value];
    return found ? found : found = b_.new_value(type_of(value));
  }

  OpRef copy(const Op& op) {
    Op twin = op;
    twin.args = op.args.with_tensors([&](const Value& value) { return copy(value); });
    twin.args = twin.args.with_numbers([&](const Expr& expr) { return replaced(expr); });
    for (OpRef& inner : twin.body) inner = copy(*inner);
    for (Values* values : {&twin.results, &twin.constant_results}) {
      for (Value& value : *values) value = copy(value);
    }
    twin.no_grad |= b_.no_grad;
    return std::make_shared<const Op>(std::move(twin));
  }

 private:
  Expr replaced(const Expr& expr) const {
    return simplified(substitute(expr, [&](const Expr& symbol) { return numbers_.at(symbol_index(symbol)); }));
  }

  TensorType type_of(const Value& value) const {
    TensorType type = value.type();
    for (Shape* exprs : {&type.sizes, &type.strides}) {
      for (Expr& expr : *exprs) expr = replaced(expr);
    }
    return type;
  }

  Builder& b_;
  const std::unordered_map<int, Expr>& numbers_;
  ValueMap<Value> copies_;
};

}  // namespace

Values instantiate(Builder& b, const Trace& trace, const Values& operands,
                   const std::unordered_map<int, Expr>& numbers) {
  Copier copier(b, numbers);
  for (size_t i = 0; i < operands.size(); ++i) copier.bind(trace.inputs[i], operands[i]);
  for (const OpRef& op : trace.ops) b.append(copier.copy(*op));
  Values outputs;
  for (const Value& output : trace.outputs) outputs.push_back(copier.copy(output));
  return outputs;
}

}  // namespace fulmen

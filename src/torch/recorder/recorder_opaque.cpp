// Recording the ops that PyTorch will run, with the result types that their meta kernels give.
#include <algorithm>

#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/numbers/scalars.h"
#include "torch/numbers/symbolic_node.h"
#include "torch/recorder/recorder.h"
#include "torch/runner/real_strides.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

// Meta kernels get the strides of some elementwise ops wrong.
TensorType result_type(const Operator& op, const Args& args, nb::handle fake, const Extrapolation::Leaf* leaf,
                       const Shape& real) {
  TensorType actual = type_of(fake);
  TensorType type = leaf == nullptr ? actual : TensorType{actual.dtype, actual.device, leaf->sizes, leaf->strides};
  Values operands = args.tensors();
  std::vector<const TensorType*> types;
  for (const Value& operand : operands) types.push_back(&operand.type());
  if (op.is_elementwise && !types.empty()) type.strides = elementwise_strides(type.sizes, types);
  // Decoding replaces this kernel, so no run would show that its result has the very strides of dense queries.
  if (op.target == "aten::_scaled_dot_product_cudnn_attention" && type.dtype == types[0]->dtype &&
      type.sizes == types[0]->sizes && is_dense(*types[0])) {
    type.strides = types[0]->strides;
  }
  auto is_now = [](const Expr& stride, const Expr& value) { return current_value(stride) == value; };
  if (real.size() == type.strides.size() && !std::ranges::equal(type.strides, real, is_now)) {
    actual.strides = real;
    type.strides = explain_strides(type.sizes, actual, [&](int dim) { return actual.strides[dim]; });
  }
  return type;
}

}  // namespace

Extrapolation Recorder::infer_results(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs) {
  bool with_grad = tracks_gradients_ && !builder_.no_grad;
  if (!has_symbols()) return {bridge().infer(op.facts, python_args, kwargs, with_grad)};
  // Only a factory's size may follow from a float.
  for (const Arg& arg : args.positional) {
    if (arg.is_float() && args.tensors().empty()) pin(arg);
  }
  if (bridge().was_mispredicted(op.target.c_str())) {
    args.with_numbers(&Expr::value);
    for (const Value& operand : args.tensors()) pin_sizes(operand.type());
  }
  return extrapolate(args, [&](const Numbers& numbers) {
    bool is_valid = true;
    nb::object plain = map_leaves(nb::make_tuple(python_args, kwargs), [&](nb::handle leaf) {
      if (std::optional<Arg> number = symbolic_from(leaf)) return python_number(*number, numbers);
      if (!is_tensor(leaf)) return nb::borrow(leaf);
      TensorType type = value_of(leaf).type();
      for (Shape* exprs : {&type.sizes, &type.strides}) {
        for (Expr& expr : *exprs) {
          int64_t value = try_evaluate(Assumptions::current()->simplified(expr), numbers).value_or(-1);
          is_valid &= value >= 0;
          expr = value;
        }
      }
      return bridge().operand(to_python(type.sizes), to_python(type.strides), to_python(type.dtype),
                              to_python(type.device), requires_grad(leaf));
    });
    return is_valid ? bridge().infer(op.facts, plain[0], plain[1], with_grad) : nb::borrow(Py_NotImplemented);
  });
}

nb::object Recorder::record_opaque(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs) {
  const OpInfo& info = op.opaque(is_true(op.facts.attr("is_random")(python_args)));
  Extrapolation found = infer_results(op, args, python_args, kwargs);
  const nb::object& inferred = found.example;
  saw_unknown_sizes_ |= inferred.is(Py_NotImplemented) && op.has_unknown_sizes;
  require(!inferred.is(Py_NotImplemented));
  auto fitted = [&](size_t position) { return found.is_symbolic ? &found.leaves[position] : nullptr; };

  const Op* reused = reused_ != nullptr && reused_->info == &info ? std::exchange(reused_, nullptr) : nullptr;
  Op recorded = builder_.draft(info, args);
  auto prediction = std::make_shared<Prediction>();
  prediction->is_extrapolated = found.is_symbolic;
  recorded.attachment = prediction;
  // Otherwise no result requires a gradient here, which says nothing about a transform that differentiates the op.
  bool is_tracked = tracks_gradients_ && !builder_.no_grad &&
                    std::ranges::any_of(args.tensors(), [&](const Value& x) { return active_.contains(x); });
  std::vector<nb::object> flat = leaves(inferred);
  std::vector<Shape> real = real_strides(info, args, has_symbols() ? Assumptions::current()->numbers() : Numbers());
  real.resize(flat.size());
  std::unordered_map<PyObject*, Value> values;
  for (size_t position = 0; position < flat.size(); ++position) {
    nb::handle fake = flat[position];
    if (!is_tensor(fake) || values.contains(fake.ptr())) continue;
    Value result = reused != nullptr
                       ? reused->results.at(values.size())
                       : builder_.new_value(result_type(op, args, fake, fitted(position), real[values.size()]));
    values[fake.ptr()] = result;
    recorded.results.push_back(result);
    recorded.result_positions.push_back(static_cast<int>(position));
    if (is_tracked && !requires_grad(fake)) recorded.constant_results.push_back(result);
  }
  if (recorded.results.size() == flat.size()) recorded.result_positions.clear();
  require(!recorded.has(kAliases) || (recorded.results.size() == 1 && args[0].is_tensor()));
  if (reused == nullptr) commit([&] { builder_.append(std::move(recorded)); });

  std::unordered_map<PyObject*, nb::object> proxies;
  size_t position = 0;
  return map_leaves(inferred, [&](nb::handle leaf) {
    const Extrapolation::Leaf* fit = fitted(position++);
    if (fit != nullptr && !fit->integer.is_none()) return to_symbolic(fit->integer);
    if (!is_tensor(leaf)) return nb::borrow(leaf);
    nb::object& proxy = proxies[leaf.ptr()];
    return proxy.is_valid() ? proxy : proxy = make_proxy(values[leaf.ptr()]);
  });
}

}  // namespace fulmen::torch

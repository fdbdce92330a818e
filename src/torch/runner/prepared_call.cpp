#include "torch/runner/prepared_call.h"

#include <algorithm>

#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

const Arg& argument(const Args& args, size_t index) {
  return index < args.positional.size() ? args.positional[index] : args.keywords[index - args.positional.size()].second;
}

// A view's primitive does not say which strides it gives to dimensions of size 1, or to those of an empty tensor.
nb::object with_own_strides(nb::object view, const TensorType& type, const Numbers& numbers) {
  bool is_empty = std::ranges::count(type.sizes, 0) > 0;
  if (!is_empty && std::ranges::count(type.sizes, 1) == 0) return view;
  std::optional<Layout> layout = layout_of(view);
  if (!layout) return view;
  Shape strides(layout->strides.begin(), layout->strides.end());
  bool differs = false;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (!is_empty && type.sizes[dim] != 1) continue;
    strides[dim] = evaluate(type.strides[dim], numbers);
    differs |= strides[dim] != layout->strides[dim];
  }
  if (!differs || !bridge().is_plain_tensor(view)) return view;
  return view.attr("as_strided")(view.attr("shape"), to_python(strides));
}

}  // namespace

PreparedCall::PreparedCall(OpRef op) : op_(std::move(op)), function_(function_of(*op_->info)) {
  const Args& args = op_->args;
  for (size_t i = 0; i < args.positional.size() + args.keywords.size(); ++i) {
    Args single{argument(args, i)};
    bool varies = !single.tensors().empty();
    single.with_numbers([&](const Expr& expr) {
      varies = true;
      return expr;
    });
    constants_.push_back(varies ? nb::object() : to_python(argument(args, i), {}));
  }
  nb::list names;
  for (const auto& [name, arg] : args.keywords) names.append(name.c_str());
  if (!args.keywords.empty()) keyword_names_ = nb::tuple(names);
}

nb::object PreparedCall::operator()(const std::function<nb::handle(size_t)>& tensor, const Numbers& numbers) const {
  static_assert(sizeof(nb::object) == sizeof(PyObject*));
  size_t next = 0;
  TensorSource source = [&](const Value&) { return nb::borrow(tensor(next++)); };
  Tensors arguments = constants_;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].is_valid()) arguments[i] = to_python(argument(op_->args, i), source, &numbers);
  }
  nb::object result = checked(PyObject_Vectorcall(function_.ptr(), reinterpret_cast<PyObject* const*>(arguments.data()),
                                                  op_->args.positional.size(), keyword_names_.ptr()));
  return op_->is(Family::kView) ? with_own_strides(std::move(result), op_->result().type(), numbers) : result;
}

}  // namespace fulmen::torch

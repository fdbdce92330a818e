#include "torch/prepared_call.h"

#include "torch/arguments.h"
#include "torch/operators.h"

namespace fulmen::torch {
namespace {

const Arg& argument(const Args& args, size_t index) {
  return index < args.positional.size() ? args.positional[index] : args.keywords[index - args.positional.size()].second;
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
  return checked(PyObject_Vectorcall(function_.ptr(), reinterpret_cast<PyObject* const*>(arguments.data()),
                                     op_->args.positional.size(), keyword_names_.ptr()));
}

}  // namespace fulmen::torch

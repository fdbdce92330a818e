#include "ir/subtrace.h"

#include "base/error.h"

namespace fulmen {
namespace {

// A lambda is one expression, so a value with several uses gets a name where Python first evaluates it.
class LambdaPrinter {
 public:
  explicit LambdaPrinter(const Trace& trace) : made_by_(producers(trace)) {
    for (const Value& input : trace.inputs) names_[input] = input.name();
    count_use(trace.outputs[0]);
  }

  bool needs(const Value& value) const { return uses_.contains(value); }

  std::string text(const Arg& arg) {
    if (arg.is<Arg::List>()) return cat("[", text(arg.as<Arg::List>()), "]");
    if (!arg.is_tensor()) return print(arg);
    const Value& value = arg.tensor();
    if (auto named = names_.find(value); named != names_.end()) return named->second;
    const Op& op = *made_by_.at(value);
    std::string call = cat(op.info->module, ".", op.info->name, "(", text(op.args.positional), ")");
    if (uses_.at(value) == 1) return call;
    return cat("(", names_[value] = cat("v", shared_++), " := ", call, ")");
  }

 private:
  void count_use(const Value& value) {
    if (uses_[value]++ > 0 || !made_by_.contains(value)) return;
    for (const Value& operand : made_by_.at(value)->args.tensors()) count_use(operand);
  }

  std::string text(const Arg::List& items) {
    return join(items, ", ", [&](const Arg& item) { return text(item); });
  }

  ValueMap<const Op*> made_by_;
  ValueMap<int> uses_;
  ValueMap<std::string> names_;
  int shared_ = 0;
};

}  // namespace

std::shared_ptr<const ScalarFunction> make_scalar_function(Trace trace, size_t parameters) {
  verify(trace);
  FULMEN_CHECK(trace.outputs.size() == 1 && symbols_in(trace).empty(), "a function is not closed:\n", print(trace));
  LambdaPrinter printer(trace);
  std::string source = cat("lambda ", join(trace.inputs, ", ", [](const Value& input) { return input.name(); }), ": ",
                           printer.text(trace.outputs[0]));
  std::erase_if(trace.ops, [&](const OpRef& op) { return !printer.needs(op->result()); });
  return std::make_shared<const ScalarFunction>(ScalarFunction{std::move(trace), parameters, std::move(source)});
}

DType captured_dtype(const Arg& capture) {
  if (capture.is_tensor()) return capture.tensor().dtype();
  return capture.is_float() ? DType::kF64 : DType::kI64;
}

}  // namespace fulmen

#include "torch/runner/fitted_sizes.h"

#include <algorithm>

#include "symbolic/assumptions.h"
#include "symbolic/limits.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

constexpr size_t kMostVerdicts = 1 << 12;

const Operator& operator_of(const Op& op) { return Operator::of(bridge().overload_of(op.info->target.c_str())); }

void add_symbols(const Arg& arg, std::vector<int>& found) {
  if (arg.is<Expr>()) {
    for (const Expr& symbol : symbols_in(arg.as<Expr>())) found.push_back(symbol_index(symbol));
  } else if (arg.is<Arg::List>()) {
    for (const Arg& item : arg.as<Arg::List>()) add_symbols(item, found);
  } else if (arg.is_tensor() && arg.tensor()) {
    add_symbols(arg.tensor().sizes(), found);
  }
}

// For each result. If the meta kernel refuses these sizes, the op itself will raise.
std::vector<bool> mispredicted(const Op& op, const Numbers& numbers) {
  auto operand = [&](const Value& value) {
    TensorType type = evaluate(value.type(), numbers);
    return bridge().operand(to_python(type.sizes), to_python(type.strides), to_python(type.dtype),
                            to_python(type.device), false);
  };
  nb::list args;
  for (const Arg& arg : op.args.positional) args.append(to_python(arg, operand, &numbers));
  nb::dict keywords;
  for (const auto& [name, arg] : op.args.keywords) keywords[name.c_str()] = to_python(arg, operand, &numbers);
  nb::object returned = bridge().infer(operator_of(op).facts, nb::tuple(args), keywords, false);
  std::vector<bool> is_wrong(op.results.size());
  if (returned.is(Py_NotImplemented)) return is_wrong;
  std::vector<nb::object> fakes = results_of(op, returned);
  for (size_t i = 0; i < fakes.size(); ++i)
    is_wrong[i] = is_tensor(fakes[i]) && type_of(fakes[i]).sizes != evaluate(op.results[i].type(), numbers).sizes;
  return is_wrong;
}

}  // namespace

FittedSizes::FittedSizes(const std::vector<OpRef>& ops, Numbers traced) : traced_(std::move(traced)) {
  collect(ops);
  std::ranges::sort(symbols_);
  symbols_.erase(std::unique(symbols_.begin(), symbols_.end()), symbols_.end());
  if (symbols_.empty()) traced_ = Numbers();  // Each of thousands of stages may have thousands.
}

void FittedSizes::collect(const std::vector<OpRef>& ops) {
  for (const OpRef& op : ops) {
    if (!op->is(Family::kFusion)) collect(op->body);
    const auto* prediction = dynamic_cast<const Prediction*>(op->attachment.get());
    if (prediction == nullptr || !prediction->is_extrapolated || op->has(kWrites) || op->info->target.empty()) continue;
    if (operator_of(*op).is_elementwise) continue;
    ops_.push_back(op);
    for (const Arg& arg : op->args.positional) add_symbols(arg, symbols_);
    for (const auto& [name, arg] : op->args.keywords) add_symbols(arg, symbols_);
  }
}

bool FittedSizes::hold(const Numbers& numbers) const {
  auto is_as_traced = [&](int symbol) { return numbers[symbol] == traced_[symbol]; };
  if (std::ranges::all_of(symbols_, is_as_traced)) return true;
  Numbers key;
  for (int symbol : symbols_) key.push_back(numbers[symbol]);
  if (auto found = verdicts_.find(key); found != verdicts_.end()) return found->second;
  // An auxiliary result may have other sizes without gradients, and so differ even in the traced call.
  auto holds = [&](const OpRef& op) {
    std::vector<bool> is_wrong = mispredicted(*op, numbers);
    return std::ranges::count(is_wrong, true) == 0 || is_wrong == mispredicted(*op, traced_);
  };
  bool verdict = false;
  try {
    Assumptions::Scope none(nullptr);
    verdict = std::ranges::all_of(ops_, holds);
  } catch (const Inexpressible&) {
    return false;
  }
  if (verdicts_.size() >= kMostVerdicts) verdicts_.clear();
  return verdicts_[key] = verdict;
}

}  // namespace fulmen::torch

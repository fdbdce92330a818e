#include "driver/tracer/earlier_segments.h"

#include <algorithm>

#include "passes/autodiff/derivatives.h"
#include "passes/autodiff/history.h"
#include "passes/mutation/functionalize.h"

namespace fulmen::driver {
namespace {

bool is_cheap(const Op& op) {
  return !op.is(Family::kLibrary) && std::ranges::all_of(op.body, [](const OpRef& inner) { return is_cheap(*inner); });
}

}  // namespace

void EarlierSegments::add(const Trace& segment) {
  trace_.next_name = segment.next_name;
  for (const OpRef& op : segment.ops) {
    // A function transform repeats its ops after a cut.
    auto is_new = [&](const Value& result) { return defined_.insert(result).second; };
    if (op->is(kGradients) || !std::ranges::all_of(op->results, is_new)) return forget();
    trace_.ops.push_back(op);
  }
}

std::optional<Trace> EarlierSegments::cheap_history(const Values& values) const {
  if (!std::ranges::all_of(values, [&](const Value& value) { return defined_.contains(value); })) return std::nullopt;
  Trace whole = trace_;
  whole.outputs = values;
  whole = open_for_autodiff(functionalize(whole));
  Trace history = whole.without_ops();
  ValueSet needed(whole.outputs.begin(), whole.outputs.end());
  for (auto op = whole.ops.rbegin(); op != whole.ops.rend(); ++op) {
    if (std::ranges::none_of((*op)->results, [&](const Value& result) { return needed.contains(result); })) continue;
    if (!is_cheap(**op)) return std::nullopt;
    for (const Value& operand : (*op)->args.tensors()) needed.insert(operand);
    history.ops.push_back(*op);
  }
  std::ranges::reverse(history.ops);
  history.inputs = free_values(history);
  return history;
}

}  // namespace fulmen::driver

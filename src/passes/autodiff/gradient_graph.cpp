#include "passes/autodiff/gradient_graph.h"

#include <algorithm>

#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/derivatives.h"
#include "passes/autodiff/history.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"

namespace fulmen {
namespace {

struct NotEagers {};

// Has the op that is its body differentiated by PyTorch's formula, even if there is a rule.
const OpInfo kByFormula = {.module = "prims", .name = "by_formula", .derivative = by_pytorch_formula};

bool is_aten(const Op& op) { return op.info->target.starts_with("aten::"); }

// The rules of products are their formulas, and the formulas of the other ops here cannot be traced.
bool has_exact_rule(const Op& op) {
  static const std::unordered_set<std::string_view> kNames = {"linear", "mm",   "bmm", "addmm",          "copy",
                                                              "fill",   "zero", "sgn", "normalize_batch"};
  if (is_aten(op) || op.is(Family::kComposite)) return kNames.contains(op.info->name);
  return op.info->derivative && !op.is(Family::kLibrary);
}

// With one op for each node of eager's graph, apart from views.
Trace open_to_nodes(const Trace& trace) {
  Aliases aliases(trace);
  return flatten(trace, [&](const Op& op) {
    if (op.info->derivative) return true;
    auto is_alias = [&](const Value& result) { return aliases.view_op(result) != nullptr; };
    // PyTorch's batch norm would update the running statistics again.
    return op.info->decompose && is_aten(op) && op.info->name != "batch_norm" &&
           std::ranges::none_of(op.results, is_alias);
  });
}

// The inputs that are written to after an op of the history has read them.
ValueSet stale_inputs(const Trace& opened, const History& history, const Aliases& aliases) {
  std::unordered_set<OpRef> in_history(history.ops.begin(), history.ops.end());
  ValueSet read;
  ValueSet stale;
  for (const OpRef& op : opened.ops) {
    if (in_history.contains(op)) {
      for (const Value& operand : op->args.tensors()) read.insert(aliases.root(operand));
    } else if (op->is(prims::kWrite) && read.contains(aliases.root(op->args[0].tensor()))) {
      stale.insert(aliases.root(op->args[0].tensor()));
    }
  }
  return stale;
}

}  // namespace

std::optional<Trace> gradient_graph(const Trace& trace, const Values& roots, const Values& cotangents,
                                    const Values& targets, const TracedFormula& formula) {
  Trace opened = open_to_nodes(trace);
  Trace forward{.inputs = before_overwrites(opened, targets), .outputs = roots, .next_name = trace.next_name};
  History history(opened, roots, forward.inputs);
  for (const OpRef& op : history.ops) {
    if (has_exact_rule(*op)) {
      forward.ops.push_back(op);
      continue;
    }
    if (!is_aten(*op)) return std::nullopt;
    Op wrapped{.info = &kByFormula, .args = op->args, .results = op->results, .body = {op}, .line = op->line};
    forward.ops.push_back(std::make_shared<const Op>(std::move(wrapped)));
  }
  auto apply = [&](Backward& d) {
    Backward beneath{d.builder, d.op.is(kByFormula) ? *d.op.body[0] : d.op, d.cotangents, d.wants, d.accumulate};
    if (!formula(beneath)) throw NotEagers();
  };
  try {
    Trace backward = eliminate_dead_code(differentiate(forward, history.active, cotangents, apply));
    Aliases aliases(opened);
    ValueSet stale = stale_inputs(opened, history, aliases);
    auto is_stale = [&](const Value& value) { return stale.contains(aliases.root(value)); };
    return std::ranges::any_of(free_values(backward), is_stale) ? std::nullopt : std::optional(std::move(backward));
  } catch (const NotEagers&) {
    return std::nullopt;
  }
}

}  // namespace fulmen

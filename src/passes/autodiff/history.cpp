#include "passes/autodiff/history.h"

#include <algorithm>

#include "base/error.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/autodiff/autodiff.h"
#include "passes/simplify/flatten.h"

namespace fulmen {

bool saves_nothing(const Op& op) {
  constexpr std::string_view kNames =
      " add sub rsub subtract neg sum mean cumsum diff trace deg2rad rad2deg sign floor ceil round trunc frac to clone"
      " copy fill zero cat concat stack hstack vstack dstack column_stack block_diag flip fliplr flipud rot90 roll"
      " repeat tile constant_pad_nd tril triu diag diag_embed select_scatter slice_scatter diagonal_scatter"
      " pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im ";
  std::string_view name = op.line.operation;
  if (name.ends_with('_')) name.remove_suffix(1);
  if (name == "remainder" || name == "fmod") return op.args.tensors().size() == 1 && op.args[0].is_tensor();
  return is_view(op) || op.is(prims::kCopy) || op.is(prims::kOverwrite) || op.is(prims::kConvert) ||
         op.is(prims::kUpdateSlice) || op.is(prims::kCat) || name.starts_with("upsample_") ||
         kNames.find(cat(" ", name, " ")) != std::string_view::npos;
}

const OpInfo kGradients = {.module = "prims", .name = "gradients"};

const OpInfo kLeaf = {.module = "prims",
                      .name = "leaf",
                      .effects = kAliases,
                      .shape = [](const Args& args) { return std::vector{args[0].tensor().type()}; },
                      .derivative = [](Backward& /*d*/) {}};

Trace open_for_autodiff(const Trace& trace) {
  return flatten(trace, [](const Op& op) { return static_cast<bool>(op.info->derivative); });
}

History::History(const Trace& opened, const Values& roots, const Values& sources)
    : active(sources.begin(), sources.end()) {
  ValueSet is_source = active;
  for (const OpRef& op : opened.ops) propagate_requires_grad(*op, active);
  ValueSet needed;
  auto need = [&](const Value& value) {
    if (!active.contains(value)) return false;
    needed.insert(value);
    if (is_source.contains(value)) reached.push_back(value);
    return true;
  };
  std::ranges::for_each(roots, need);
  for (auto op = opened.ops.rbegin(); op != opened.ops.rend(); ++op) {
    if ((*op)->no_grad || (*op)->is(prims::kDetach)) continue;
    if (std::ranges::none_of((*op)->results, [&](const Value& result) { return needed.contains(result); })) continue;
    if (std::ranges::count_if((*op)->args.tensors(), need) > 0) ops.push_back(*op);
  }
  std::ranges::reverse(ops);
  // A gradient is complete at the source's first use.
  std::ranges::reverse(reached);
  std::erase_if(reached, [&](const Value& source) { return is_source.erase(source) == 0; });
  std::ranges::reverse(reached);
}

Values before_overwrites(const Trace& opened, Values values) {
  ValueMap<Value> overwritten;
  ValueMap<Value> originals;
  auto original = [&](const Value& value) { return originals.contains(value) ? originals[value] : value; };
  for (const OpRef& op : opened.ops) {
    if (op->is(prims::kOverwrite)) overwritten[op->result()] = original(op->args[0].tensor());
    auto found = op->is(prims::kCopy) ? overwritten.find(op->args[0].tensor()) : overwritten.end();
    if (found != overwritten.end()) originals[op->result()] = found->second;
  }
  std::ranges::transform(values, values.begin(), original);
  return values;
}

ValueSet spent_values(const Trace& opened) {
  ValueSet spent;
  for (const OpRef& call : opened.ops) {
    if (!call->is(kGradients) || call->args[4] == Arg(true)) continue;
    History history(opened, call->args[0].tensors(), before_overwrites(opened, call->args[2].tensors()));
    for (const OpRef& op : history.ops) {
      if (!saves_nothing(*op)) spent.insert(op->results.begin(), op->results.end());
    }
  }
  return spent;
}

}  // namespace fulmen

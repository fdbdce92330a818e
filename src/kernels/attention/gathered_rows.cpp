#include "kernels/attention/gathered_rows.h"

#include <algorithm>

#include "kernels/choose.h"
#include "ops/attention.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

bool is_decoding(const Op& op) {
  const auto* settled = dynamic_cast<const Settled*>(op.attachment.get());
  return op.is(ops::kAttention) && settled != nullptr && settled->templates.front() == kDecodeAttention;
}

bool gathers_rows(const Op& op) {
  if (!op.is(prims::kGather) || op.args[1] != Arg(0) || op.result().rank() != 4) return false;
  const Value& index = op.args[2].tensor();
  auto is_constant_along = [&](int dim) { return index.size(dim) == 1 || index.strides()[dim] == 0; };
  const Value& source = op.args[0].tensor();
  return is_constant_along(kHeads) && is_constant_along(kFeatures) && source.strides()[kFeatures] == 1 &&
         source.sizes() == index.sizes();
}

}  // namespace

Trace read_gathered_rows_in_place(const Trace& trace, const Options& /*options*/) {
  if (std::ranges::none_of(trace.ops, [](const OpRef& op) { return is_decoding(*op); })) return trace;
  Aliases aliases(trace);
  ValueMap<const Op*> gathers;  // Those whose source is still as it was.
  auto gather_behind = [&](const Value& x) -> const Op* {
    auto found = gathers.find(aliases.root(x));
    bool is_whole =
        found != gathers.end() && x.sizes() == found->first.sizes() && same_layout(x.type(), found->first.type());
    return is_whole ? found->second : nullptr;
  };

  Trace result = trace.without_ops();
  Builder b(result);
  bool has_changed = false;
  for (const OpRef& op : trace.ops) {
    if (op->has(kWrites)) gathers.clear();
    if (gathers_rows(*op)) gathers.emplace(op->result(), op.get());
    std::optional<Attention> a = is_decoding(*op) ? std::optional(Attention::of(*op)) : std::nullopt;
    const Op* of_keys = a ? gather_behind(a->keys) : nullptr;
    const Op* of_values = a ? gather_behind(a->values) : nullptr;
    if (!a || of_keys == nullptr || of_values == nullptr || of_keys->args[2] != of_values->args[2]) {
      b.append(op);
      continue;
    }
    Value rows = ops::slice(b.at(*op), ops::slice(b, of_keys->args[2].tensor(), kHeads, 0, 1), kFeatures, 0, 1);
    a->rows = ops::squeeze(b, rows, {kHeads, kFeatures});
    a->keys = of_keys->args[0].tensor();
    a->values = of_values->args[0].tensor();
    Op direct = *op;
    direct.args = a->args();
    b.append(std::move(direct));
    has_changed = true;
  }
  return has_changed ? eliminate_dead_code(result) : trace;
}

}  // namespace fulmen::kernels

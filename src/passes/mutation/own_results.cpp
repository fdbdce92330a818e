#include "passes/mutation/own_results.h"

#include <algorithm>

#include "ops/tensor.h"
#include "passes/aliases.h"

namespace fulmen {
namespace {

constexpr int64_t kMostPackedElements = 1 << 14;
constexpr size_t kMostPackedValues = 16;  // As many as one kernel joins.
constexpr int64_t kAlignment = 16;

bool is_worth_packing(const Value& value) {
  Expr count = value.numel();
  return count.is_constant() && count.value() > 0 && count.value() <= kMostPackedElements &&
         count.value() * item_size(value.dtype()) % kAlignment == 0 && is_contiguous(value.type());
}

// Nobody could write to it.
bool repeats_elements(const Value& value) {
  for (int dim = 0; dim < value.rank(); ++dim) {
    if (value.strides()[dim] == 0 && value.size(dim) != 1) return true;
  }
  return false;
}

// Small values, such as the weights of a model's norms, are copied into one tensor and not by a kernel each.
ValueMap<Value> copy_together(Builder& b, const Values& values) {
  std::vector<Values> packs;
  for (const Value& value : values) {
    auto pack = std::ranges::find_if(packs, [&](const Values& others) {
      return others.size() < kMostPackedValues && others[0].dtype() == value.dtype() &&
             others[0].device() == value.device();
    });
    (pack == packs.end() ? packs.emplace_back() : *pack).push_back(value);
  }
  ValueMap<Value> copies;
  for (const Values& pack : packs) {
    if (pack.size() == 1) continue;
    Values parts;
    for (const Value& value : pack) parts.push_back(ops::reshape(b, value, {value.numel()}));
    Value joined = b.emit_one(prims::kCat, {parts, 0});
    Expr start = 0;
    for (const Value& value : pack) {
      copies[value] = ops::reshape(b, ops::slice(b, joined, 0, start, value.numel()), value.sizes());
      start = start + value.numel();
    }
  }
  return copies;
}

}  // namespace

Trace own_results(const Trace& trace, size_t owned, const ValueSet& copied, bool views_allowed) {
  Aliases aliases(trace);
  ValueMap<SourceLine> lines;  // Where each value is made, or an input first read.
  Trace result = trace.without_ops();
  Builder b(result);
  std::vector<Op> writes;
  ValueSet written;
  for (const OpRef& op : trace.ops) {
    for (const Values& values : {op->args.tensors(), op->results}) {
      for (const Value& value : values) lines.emplace(value, op->line);
    }
    if (op->is(prims::kWrite)) {
      writes.push_back(*op);
      written.insert(op->args[0].tensor());
    } else {
      b.append(op);
    }
  }
  auto copy_if = [&](bool is_shared, const Value& value) {
    b.line = lines[value];
    return is_shared ? ops::copy(b, value, preserved_strides(value.type())) : value;
  };

  ValueSet taken(trace.inputs.begin(), trace.inputs.end());
  Values small;
  std::copy_if(trace.outputs.begin() + static_cast<ptrdiff_t>(owned), trace.outputs.end(), std::back_inserter(small),
               [&](const Value& x) {
                 return taken.contains(x) && copied.contains(x) && !written.contains(x) && is_worth_packing(x);
               });
  ValueMap<Value> packed = copy_together(b, small);
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    if (i >= owned && packed.contains(trace.outputs[i])) {
      result.outputs[i] = packed[trace.outputs[i]];
      continue;
    }
    Value root = aliases.root(trace.outputs[i]);
    bool is_unwanted_view = root != trace.outputs[i] && (!views_allowed || repeats_elements(trace.outputs[i]));
    bool is_shared = i < owned ? is_unwanted_view || !taken.insert(root).second : copied.contains(root);
    result.outputs[i] = copy_if(is_shared, trace.outputs[i]);
  }
  for (Op& write : writes) {
    Value source = write.args[1].tensor();
    write.args.positional[1] = copy_if(written.contains(aliases.root(source)), source);
  }
  for (Op& write : writes) b.append(std::move(write));
  return result;
}

}  // namespace fulmen

#include "transforms/own_results.h"

#include "ops/tensor.h"
#include "transforms/aliases.h"

namespace fulmen {

Trace own_results(const Trace& trace, size_t owned, const ValueSet& copied, bool views_allowed) {
  Aliases aliases(trace);
  ValueMap<const Op*> made_by = producers(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  std::vector<Op> writes;
  ValueSet written;
  for (const OpRef& op : trace.ops) {
    if (op->is(prims::kWrite)) {
      writes.push_back(*op);
      written.insert(op->args[0].tensor());
    } else {
      b.append(op);
    }
  }
  auto copy_if = [&](bool is_shared, const Value& value) {
    b.line = made_by.contains(value) ? made_by[value]->line : SourceLine();
    return is_shared ? ops::copy(b, value, preserved_strides(value.type())) : value;
  };

  ValueSet taken(trace.inputs.begin(), trace.inputs.end());
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    Value root = aliases.root(trace.outputs[i]);
    bool is_unwanted_view = !views_allowed && root != trace.outputs[i];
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

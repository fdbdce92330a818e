#include "driver/tracer/grad_fn_name.h"

#include <algorithm>

#include "ops/prims.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"

namespace fulmen::driver {
namespace {

// The calls that autograd would see: what a composite turns into may depend on the device.
void list_calls(const std::vector<OpRef>& ops, std::vector<const Op*>& calls) {
  for (const OpRef& op : ops) {
    bool writes = std::ranges::any_of(op->body, [](const OpRef& inner) { return inner->is(prims::kWrite); });
    op->is(Family::kComposite) && !op->info->decompose && !writes ? list_calls(op->body, calls)
                                                                  : calls.push_back(op.get());
  }
}

bool has_no_grad(const Op& op) { return op.body.empty() ? op.no_grad : has_no_grad(*op.body.back()); }

}  // namespace

// Repeats on meta tensors the calls that made the tensor's memory, viewed it or wrote to it.
nb::object grad_fn_name(Segmenter& segmenter, nb::handle proxy) {
  const Value& shown = segmenter.value_of(proxy);
  std::vector<const Op*> calls;
  list_calls(segmenter.past_ops(), calls);
  list_calls(segmenter.trace().ops, calls);
  Aliases aliases;
  for (const OpRef& op : segmenter.past_ops()) aliases.add(op);
  for (const OpRef& op : segmenter.trace().ops) aliases.add(op);
  auto is_related = [&](const Value& value) { return aliases.root(value) == aliases.root(shown); };
  auto writes_there = [&](const OpRef& op) { return op->is(prims::kWrite) && is_related(op->args[0].tensor()); };
  std::erase_if(calls, [&](const Op* op) {
    return std::ranges::none_of(op->results, is_related) && std::ranges::none_of(op->body, writes_there);
  });

  if (calls.empty()) {
    nb::handle real = segmenter.real_tensor(proxy);
    return real.is_valid() ? torch::bridge().printing.attr("grad_fn_name")(real) : nb::none();
  }
  ValueMap<nb::object> tensors;
  const Numbers& numbers = segmenter.scalars().assumptions.numbers();
  auto tensor = [&](const Value& value) {
    nb::object& found = tensors[value];
    if (found.is_valid()) return found;
    TensorType type = torch::evaluate(value.type(), numbers);
    return found = torch::bridge().printing.attr("make_operand")(
               torch::to_python(type.sizes), torch::to_python(type.strides), torch::to_python(type.dtype),
               segmenter.requires_grad(value));
  };
  for (const Op* op : calls) {
    nb::dict keywords;
    for (const auto& [name, arg] : op->args.keywords) keywords[name.c_str()] = torch::to_python(arg, tensor, &numbers);
    nb::object returned = torch::bridge().printing.attr("replay")(
        torch::function_of(*op->info), torch::to_python(op->args.positional, tensor, &numbers), keywords,
        !has_no_grad(*op));
    if (returned.is(Py_NotImplemented)) return nb::none();
    Tensors results = torch::results_of(*op, returned);
    for (size_t i = 0; i < results.size(); ++i) tensors[op->results[i]] = results[i];
  }
  return torch::bridge().printing.attr("grad_fn_name")(tensor(shown));
}

}  // namespace fulmen::driver

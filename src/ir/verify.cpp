#include "ir/verify.h"

#include <algorithm>

#include "base/error.h"
#include "ir/subtrace.h"

namespace fulmen {
namespace {

// A slice of a dimension of size 1 has 0 or 1 elements along it, even if its length is symbolic.
bool has_view_layout(const Op& view, const TensorType& found, TensorType expected) {
  const Value& source = view.args[0].tensor();
  for (int dim = 0; view.info->name == "slice" && dim < source.rank(); ++dim) {
    if (source.size(dim) == 1) expected.strides[dim] = found.strides[dim];
  }
  return same_layout(found, expected);
}

void check_types(const Op& op) {
  if (!op.info->shape) return;
  std::vector<TensorType> types;
  try {
    types = op.info->shape(op.args);
  } catch (const Declined&) {
    FULMEN_FAIL("invalid arguments in ", print(op));
  }
  FULMEN_CHECK(types.size() == op.results.size(), "wrong number of results in ", print(op));
  for (size_t i = 0; i < types.size(); ++i) {
    const TensorType& found = op.results[i].type();
    FULMEN_CHECK(found.dtype == types[i].dtype && found.sizes == types[i].sizes, "wrong type in ", print(op));
    // A computed result may be laid out in any way; a view has no choice.
    FULMEN_CHECK(!op.is(Family::kView) || has_view_layout(op, found, types[i]), "wrong strides in ", print(op));
  }
}

// The function itself was verified when it was made.
void check_captures(const Op& op, const Arg& arg) {
  if (!arg.is<Subtrace>()) return;
  const auto& [function, captures] = arg.as<Subtrace>();
  auto fits = [](const Value& input, const Arg& capture) { return input.dtype() == captured_dtype(capture); };
  FULMEN_CHECK(std::ranges::equal(function->captured(), captures, fits), "wrong captures in ", print(op));
}

void check_scope(const Values& inputs, const std::vector<OpRef>& ops, const Values& outputs,
                 const std::unordered_set<const Op*>& trusted) {
  ValueSet defined(inputs.begin(), inputs.end());
  for (const OpRef& op : ops) {
    Values operands = op->args.tensors();
    for (const Value& operand : operands) {
      FULMEN_CHECK(defined.contains(operand), operand.name(), " is used before it is defined in ", print(*op));
    }
    for (const Arg& arg : op->args.positional) check_captures(*op, arg);
    if (!trusted.contains(op.get())) {
      check_types(*op);
      if (!op->body.empty()) check_scope(operands, op->body, op->results, trusted);
    }
    for (const Value& result : op->results) {
      FULMEN_CHECK(defined.insert(result).second, result.name(), " is defined again in ", print(*op));
    }
  }
  for (const Value& output : outputs) FULMEN_CHECK(defined.contains(output), output.name(), " is never defined");
}

}  // namespace

ValueMap<const Op*> producers(const Trace& trace) {
  ValueMap<const Op*> found;
  for (const OpRef& op : trace.ops) {
    for (const Value& result : op->results) found[result] = op.get();
  }
  return found;
}

void verify(const Trace& trace) { check_scope(trace.inputs, trace.ops, trace.outputs, {}); }

void verify_changes(const Trace& trace, const Trace& verified) {
  if (trace.ops == verified.ops && trace.inputs == verified.inputs && trace.outputs == verified.outputs) return;
  std::unordered_set<const Op*> trusted;
  for (const OpRef& op : verified.ops) trusted.insert(op.get());
  check_scope(trace.inputs, trace.ops, trace.outputs, trusted);
}

}  // namespace fulmen

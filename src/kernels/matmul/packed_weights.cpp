#include "kernels/matmul/packed_weights.h"

#include <algorithm>

#include "kernels/choose.h"
#include "ops/matmul.h"
#include "ops/precision/unpack.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

using namespace ops;

// The kUnpack that a weight comes from, if its rows are then the columns of the matmul.
const Op* unpacking_of(Value weight, bool is_transposed, const ValueMap<const Op*>& made_by) {
  for (auto maker = made_by.find(weight); maker != made_by.end(); maker = made_by.find(weight)) {
    const Op& op = *maker->second;
    if (op.is(kUnpack)) return is_transposed ? nullptr : &op;
    if (op.is(prims::kPermute)) {
      is_transposed ^= op.args[1].dims()[0] == 1;
    } else if (!op.is(prims::kCopy) && !(op.is(prims::kConvert) && op.args[0].tensor().dtype() == DType::kF32 &&
                                         is_half(op.result().dtype()))) {
      break;
    }
    weight = op.args[0].tensor();
  }
  return nullptr;
}

// The CPU's kernel knows only float32. What is around it fuses with its neighbours.
void append_packed_linear(Builder& b, const Op& matmul, Args args, const Value& x, const Value& bias) {
  bool is_cuda = x.device().is_cuda();
  Value input = with_strides(b, is_cuda ? x : convert(b, x, DType::kF32), contiguous_strides(x.sizes()));
  bool takes_bias = bias && input.dtype() == x.dtype();
  args.positional.resize(PackedMatrix::kArguments);
  args.positional.insert(args.positional.end(), {input, takes_bias ? bias : Value()});
  Op last = b.draft(kPackedLinear, args);
  if (input.dtype() != x.dtype()) {
    Term wide{b, b.emit_one(kPackedLinear, args)};
    last = b.draft(prims::kConvert, {bias ? wide + wide.of(bias).wide() : wide, x.dtype()});
  }
  last.results = matmul.results;
  b.append(std::move(last));
}

bool try_packed_linear(Builder& b, const Op& op, const ValueMap<const Op*>& made_by, const Options& options) {
  std::optional<Matmul> matmul = as_plain_matmul(op);
  const Op* unpacking = matmul ? unpacking_of(matmul->b, !matmul->is_transposed, made_by) : nullptr;
  if (unpacking == nullptr || !is_contiguous(op.result().type())) return false;
  std::vector<OpRef> ops =
      b.at(op).collect([&] { append_packed_linear(b, op, unpacking->args, matmul->a, matmul->bias); });
  auto is_taken = [&](const OpRef& each) {
    return each->is(kPackedLinear) && !choose_alone(each, options).verdicts[0].name.starts_with("pytorch");
  };
  if (std::ranges::none_of(ops, is_taken)) return false;
  for (const OpRef& each : ops) b.append(each);
  return true;
}

}  // namespace

Trace multiply_packed_weights(const Trace& trace, const Options& options) {
  if (!options.is_inference || std::ranges::none_of(trace.ops, [](const OpRef& op) { return op->is(kUnpack); }))
    return trace;
  ValueMap<const Op*> made_by = producers(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (op->results.empty() || !options.enabled(op->result().device()) || !try_packed_linear(b, *op, made_by, options))
      b.append(op);
  }
  return eliminate_dead_code(result);
}

}  // namespace fulmen::kernels

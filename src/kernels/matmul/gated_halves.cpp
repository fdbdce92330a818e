#include "kernels/matmul/gated_halves.h"

#include <algorithm>

#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

// A smaller result stays in the L2 cache, and its matmul would lose more by being cut than it gains.
constexpr int64_t kLeastElements = 1 << 23;

using Users = ValueMap<std::vector<const Op*>>;

bool has_kernel_with_epilogue(const ops::Matmul& matmul, const Options& options) {
  if (matmul.m().is_constant() && matmul.m().value() <= kMmaRows) return options.is_inference;
  return options.target.gpu.has_wgmma && guess(matmul.m() * matmul.n()) >= kLeastElements;
}

bool is_half_for_elementwise_ops(const Op* slice, const Users& users) {
  if (slice == nullptr || !slice->is(prims::kSlice) || !users.contains(slice->result())) return false;
  const Value& whole = slice->args[0].tensor();
  const Expr& half = slice->result().size(-1);
  auto is_elementwise = [](const Op* user) { return user != nullptr && user->is(Family::kElementwise); };
  return half * 2 == whole.size(-1) && floor_mod(half, ops::kHalfAlignment) == 0 && slice->args[4] == Arg(1) &&
         std::ranges::all_of(users.at(slice->result()), is_elementwise);
}

bool is_gated(const Op& op, const Users& users, const Options& options) {
  std::optional<ops::Matmul> matmul = ops::as_plain_matmul(op);
  if (!matmul || !ops::is_half_on_gpu(op.result()) || !options.enabled(op.result().device())) return false;
  if (!has_kernel_with_epilogue(*matmul, options) || (matmul->bias && matmul->bias.sizes() != Shape{matmul->n()}))
    return false;
  auto slices = users.find(op.result());
  return slices != users.end() && slices->second.size() == 2 &&
         std::ranges::all_of(slices->second, [&](const Op* x) { return is_half_for_elementwise_ops(x, users); });
}

}  // namespace

Trace split_gated_matmuls(const Trace& trace, const Options& options) {
  Users users;  // The caller is a null one.
  for (const OpRef& op : trace.ops) {
    for (const Value& operand : op->args.tensors()) users[operand].push_back(op.get());
  }
  for (const Value& output : trace.outputs) users[output].push_back(nullptr);
  Trace result = trace.without_ops();
  Builder b(result);
  ValueMap<Value> halves;
  for (const OpRef& op : trace.ops) {
    Op again = *op;
    again.args = op->args.with_tensors([&](const Value& x) { return halves.contains(x) ? halves.at(x) : x; });
    bool is_changed = op->is(Family::kElementwise) && again.args.tensors() != op->args.tensors();
    is_changed ? b.append(std::move(again)) : b.append(op);
    if (!is_gated(*op, users, options)) continue;
    ops::Matmul matmul = ops::as_matmul(*op).value();
    for (const Op* slice : users.at(op->result())) {
      auto part = [&](const Value& x, int dim) {
        return x ? ops::slice(b, x, dim, slice->args[2].as<Expr>(), slice->result().size(-1)) : x;
      };
      b.at(*op);
      Value weight = part(matmul.b, matmul.is_transposed ? 0 : 1);
      halves[slice->result()] = ops::matmul(b, matmul.a, weight, part(matmul.bias, 0), matmul.is_transposed);
    }
  }
  return halves.empty() ? trace : eliminate_dead_code(result);
}

}  // namespace fulmen::kernels

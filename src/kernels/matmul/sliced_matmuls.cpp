#include "kernels/matmul/sliced_matmuls.h"

#include <algorithm>

#include "kernels/flash_attention/stages.h"
#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

// A smaller result stays in the L2 cache, where its next kernel takes little time.
constexpr int64_t kLeastElements = 1 << 22;

using Ops = std::vector<const Op*>;

class Splitter {
 public:
  Splitter(const Trace& trace, const Options& options)
      : trace_(trace), options_(options), result_(trace.without_ops()), b_(result_) {
    for (const OpRef& op : trace.ops) {
      for (const Value& operand : op->args.tensors()) users_[operand].push_back(op.get());
    }
    for (const Value& output : trace.outputs) users_[output].push_back(nullptr);
  }

  Trace run() {
    for (const OpRef& op : trace_.ops) {
      carry_over(op);
      std::optional<ops::Matmul> matmul = ops::as_plain_matmul(*op);
      for (const Op* slice : matmul ? slices_to_split(*op, *matmul) : Ops()) multiply(*op, *matmul, *slice);
    }
    return parts_.empty() ? trace_ : eliminate_dead_code(result_);
  }

 private:
  static int dim_of(const Op& slice) { return static_cast<int>(slice.args[1].integer()); }

  static Expr elements_after(const Op& slice) {
    const Shape& sizes = slice.result().sizes();
    return product({sizes.begin() + dim_of(slice) + 1, sizes.end()});
  }

  static Expr width_of(const Op& slice) { return slice.result().size(dim_of(slice)) * elements_after(slice); }

  static bool takes_columns(const Op* slice, const Expr& n) {
    return slice != nullptr && slice->is(prims::kSlice) && slice->args[4] == Arg(1) &&
           slice->args[0].tensor().size(dim_of(*slice)) * elements_after(*slice) == n &&
           floor_mod(width_of(*slice), ops::kHalfAlignment) == 0 &&
           floor_mod(slice->args[2].as<Expr>() * elements_after(*slice), ops::kHalfAlignment) == 0;
  }

  // Whether every op that reads it, directly or through views, takes any strides.
  bool may_move(const Value& value) {
    return std::ranges::all_of(users_[value], [&](const Op* user) {
      if (user == nullptr) return false;
      if (user->is(Family::kView)) return may_move(user->result());
      return loops::is_fusible(*user) || flash::is_stage(*user) || user->info->target.starts_with("aten::_scaled_dot");
    });
  }

  bool is_rotated(const Value& value) {
    return std::ranges::any_of(users_[value], [&](const Op* user) {
      if (user->is(prims::kSlice) && dim_of(*user) == value.rank() - 1)
        return user->result().size(-1) * 2 == value.size(-1);
      return (user->is(Family::kView) || (user->is(prims::kConvert) && may_move(user->result()))) &&
             is_rotated(user->result());
    });
  }

  Ops slices_to_split(const Op& op, const ops::Matmul& matmul) {
    if (!ops::is_half_on_gpu(op.result()) || !options_.enabled(op.result().device())) return {};
    if (matmul.bias && matmul.bias.sizes() != Shape{matmul.n()}) return {};
    Ops slices = users_[op.result()];
    if (slices.size() == 1 && slices[0] != nullptr && slices[0]->is(prims::kReshape))
      slices = users_[slices[0]->result()];
    Expr columns = 0;
    for (const Op* slice : slices) {
      if (!takes_columns(slice, matmul.n()) || !may_move(slice->result())) return {};
      columns = columns + width_of(*slice);
    }
    if (columns != matmul.n()) return {};
    auto is_half_of_gate = [&](const Op* slice) {
      return width_of(*slice) * 2 == columns && std::ranges::all_of(users_[slice->result()], [](const Op* user) {
               return user->is(Family::kElementwise);
             });
    };
    bool gains = matmul.m().is_constant() && matmul.m().value() <= kMmaRows
                     ? options_.is_inference && std::ranges::all_of(slices, is_half_of_gate)
                     : options_.target.gpu.has_wgmma && guess(op.result().numel()) >= kLeastElements &&
                           std::ranges::any_of(slices, [&](const Op* slice) { return is_rotated(slice->result()); });
    return gains ? slices : Ops();
  }

  void multiply(const Op& op, const ops::Matmul& matmul, const Op& slice) {
    auto part = [&](const Value& x, int dim) {
      return x ? ops::slice(b_, x, dim, slice.args[2].as<Expr>() * elements_after(slice), width_of(slice)) : x;
    };
    b_.at(op);
    Value weight = part(matmul.b, matmul.is_transposed ? 0 : 1);
    Value product = ops::matmul(b_, matmul.a, weight, part(matmul.bias, 0), matmul.is_transposed);
    parts_[slice.result()] = ops::reshape(b_, product, slice.result().sizes());
  }

  void carry_over(const OpRef& op) {
    Args args = op->args.with_tensors([&](const Value& x) { return parts_.contains(x) ? parts_.at(x) : x; });
    if (args.tensors() == op->args.tensors()) return b_.append(op);
    b_.at(*op);
    if (op->is(Family::kView)) {
      parts_[op->result()] = op->is(prims::kReshape) ? ops::reshape(b_, args[0].tensor(), op->result().sizes())
                                                     : b_.emit_one(*op->info, std::move(args));
      return;
    }
    Op again = *op;
    again.args = std::move(args);
    b_.append(std::move(again));
  }

  const Trace& trace_;
  const Options& options_;
  ValueMap<Ops> users_;  // The caller is a null one.
  Trace result_;
  Builder b_;
  ValueMap<Value> parts_;  // What stands for a slice, or for a view of one.
};

}  // namespace

Trace split_sliced_matmuls(const Trace& trace, const Options& options) {
  auto is_on_gpu = [](const OpRef& op) { return op->is(ops::kMatmul) && op->result().device().is_cuda(); };
  return std::ranges::any_of(trace.ops, is_on_gpu) ? Splitter(trace, options).run() : trace;
}

}  // namespace fulmen::kernels

#include "kernels/hopper_matmul/widened_matmuls.h"

#include <algorithm>

#include "kernels/hopper_matmul/product.h"
#include "kernels/hopper_matmul/rewriting.h"
#include "kernels/hopper_matmul/tiling.h"
#include "kernels/matmul/library.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

using ops::Term;

constexpr int64_t kMostThin = 256;
constexpr int64_t kLeastWideElements = 1 << 19;

// Tensor cores round their sums towards zero. Over a part of this depth, that stays within float32's usual error.
constexpr int64_t kDeepestPart = 1024;
constexpr int64_t kMostParts = 256;

// A float32 tensor as a bfloat16 one times some numbers.
struct Narrowed {
  Value value;
  std::vector<Arg> factors;
};

class Narrower {
 public:
  Narrower(const Trace& trace, const Gpu& gpu)
      : gpu_(gpu), made_by_(producers(trace)), result_(trace.without_ops()), b_(result_) {
    for (const OpRef& op : trace.ops) {
      if (!rewrite(*op)) b_.append(op);
    }
  }

  bool has_changed = false;
  const Trace& result() const { return result_; }

 private:
  const Op* maker_of(const Value& value) const { return made_by_.contains(value) ? made_by_.at(value) : nullptr; }

  // The bool tensor that it was converted from, if there is one.
  Value mask_behind(const Arg& operand) const {
    const Op* maker = operand.is_tensor() ? maker_of(operand.tensor()) : nullptr;
    bool is_mask = maker != nullptr && maker->is(prims::kConvert) && maker->args[0].tensor().dtype() == DType::kBool;
    return is_mask ? maker->args[0].tensor() : Value();
  }

  // Several matmuls may read it.
  Value masked(const Value& wide, const Value& value, const Value& mask) {
    auto [found, is_new] = masked_.try_emplace(wide);
    if (is_new) found->second = Term{b_, value} * ops::convert(b_, mask, DType::kBF16);
    return found->second;
  }

  // Empty if it has more than bfloat16's digits.
  Narrowed narrow(const Value& value) {
    const Op* maker = maker_of(value);
    if (maker == nullptr || !maker->args[0].is_tensor()) return {};
    const Value& operand = maker->args[0].tensor();
    if (maker->is(prims::kConvert)) return {operand.dtype() == DType::kBF16 ? operand : Value()};
    bool is_scaled = maker->is(prims::kMul) && maker->args[1].is_number();
    Value mask = maker->is(prims::kMul) ? mask_behind(maker->args[1]) : Value();
    if (!is_scaled && !mask && !maker->is(prims::kCopy) && !maker->is(prims::kReshape) && !maker->is(prims::kPermute))
      return {};
    Narrowed found = narrow(operand);
    if (!found.value) return {};
    if (is_scaled) found.factors.push_back(maker->args[1]);
    if (mask) found.value = masked(value, found.value, mask);
    if (maker->is(prims::kReshape)) found.value = ops::reshape(b_, found.value, value.sizes());
    if (maker->is(prims::kPermute)) found.value = ops::permute(b_, found.value, maker->args[1].dims());
    return found;
  }

  int64_t count_parts(int64_t m, int64_t n, int64_t k) const {
    int64_t least = std::min(divide_up(k, kDeepestPart), kMostParts);
    auto time = [&](int64_t parts) {
      return hopper_time(m, n, k, parts, gpu_) + static_cast<double>(parts * m * n * 4) / gpu_.bandwidth;
    };
    int64_t best = least;
    for (int64_t parts = 2 * least; parts <= std::min(k / kPanelSide, kMostParts); parts *= 2) {
      if (time(parts) < time(best)) best = parts;
    }
    return best;
  }

  // `wide` is [M, K] and `thin` [K, N].
  Value multiply(const Narrowed& wide, const Value& thin, const Narrowed& narrow_thin) {
    const Expr& m = wide.value.size(0);
    const Expr& k = thin.size(0);
    int64_t n = thin.size(1).value();
    int64_t width = divide_up(n, ops::kHalfAlignment) * ops::kHalfAlignment;
    bool is_k_major = ops::is_by_columns(thin) && k.is_constant() && k.value() % ops::kHalfAlignment == 0;
    std::vector<int> pieces = narrow_thin.value ? std::vector{0} : std::vector{0, 1, 2};
    Value joined = bfloat16_pieces(b_, narrow_thin.value ? Term{b_, narrow_thin.value}.wide().value : thin, pieces, 1,
                                   is_k_major ? 0 : 1);
    int64_t parts = count_parts(guess(m), joined.size(1).value(), guess(k));
    Value all = b_.emit_one(ops::kMatmulInParts, {wide.value, joined, parts});
    Value by_piece = ops::reshape(b_, all, {parts, m, std::ssize(pieces), width});
    Value total =
        ops::reduce(b_, prims::kSum, with_finite_corrections(b_, ops::slice(b_, by_piece, 3, 0, n), 2), {0, 2}, false);
    for (const Narrowed* side : {&wide, &narrow_thin}) {
      for (const Arg& factor : side->factors) total = Term{b_, total} * factor;
    }
    return total;
  }

  static bool is_thin(const Expr& side) { return is_fixed_side(side) && side.value() <= kMostThin; }

  bool rewrite(const Op& op) {
    std::optional<ops::Matmul> matmul = as_float_matmul(op);
    if (!matmul) return false;
    bool is_left_wide = guess(matmul->m()) >= guess(matmul->n());
    Expr wide_side = is_left_wide ? matmul->m() : matmul->n();
    if (!is_thin(is_left_wide ? matmul->n() : matmul->m()) || guess(matmul->k()) < kLeastLargeM ||
        guess(wide_side * matmul->k()) < kLeastWideElements || matmul->k().range().low < 1) {
      return false;
    }
    b_.at(op);
    // With the wide operand on the left.
    auto oriented = [&](const Value& x, bool is_left) {
      Value matrix = is_left ? ops::reshape(b_, x, {matmul->m(), matmul->k()}) : x;
      return is_left_wide == (!is_left && matmul->is_transposed) ? ops::transpose(b_, matrix, 0, 1) : matrix;
    };
    auto narrowed = [&](bool is_left) {
      Narrowed found = narrow(is_left ? matmul->a : matmul->b);
      if (found.value) found.value = oriented(found.value, is_left);
      return found;
    };
    Narrowed wide = narrowed(is_left_wide);
    if (!wide.value || !suits_tma(wide.value.sizes(), wide.value.strides())) return false;
    Value product =
        multiply(wide, oriented(is_left_wide ? matmul->b : matmul->a, !is_left_wide), narrowed(!is_left_wide));
    Term shaped{b_, ops::reshape(b_, is_left_wide ? product : ops::transpose(b_, product, 0, 1), op.result().sizes())};
    give_result(b_, op.result(), matmul->bias ? shaped + matmul->bias : shaped);
    return has_changed = true;
  }

  const Gpu& gpu_;
  ValueMap<const Op*> made_by_;
  ValueMap<Value> masked_;
  Trace result_;
  Builder b_;
};

}  // namespace

Trace narrow_widened_matmuls(const Trace& trace, const Options& options) {
  // What it reads instead of an operand could be overwritten before the matmul.
  auto writes = [](const OpRef& op) { return op->has(kWrites) && !op->results.empty(); };
  if (!has_hopper_matmul(trace, options) || std::ranges::any_of(trace.ops, writes)) return trace;
  Narrower narrower(trace, options.target.gpu);
  return narrower.has_changed ? eliminate_dead_code(narrower.result()) : trace;
}

}  // namespace fulmen::kernels

#include "passes/simplify/invert_permutations.h"

#include <algorithm>
#include <utility>

#include "ops/accumulation.h"
#include "ops/aten/indexing.h"
#include "ops/tensor.h"
#include "symbolic/bounds.h"

namespace fulmen {
namespace {

using namespace prims;

// Beyond this, a row's loop is long, and few rows share out the work.
constexpr int64_t kMostSlicesOfRow = 64;

// Each element of an integer or bool tensor, as a formula in that of a permutation. A constant has no permutation.
struct Known {
  Value permutation;
  Expr formula;
};

Expr element_of(const Value& permutation) {
  return Expr::variable("p", {0, std::max<int64_t>(permutation.numel().range().high - 1, 0)});
}

std::optional<Expr> compare(const Op& op, const Expr& difference) {
  auto [low, high] = difference.range();
  if (op.is(kLt) && (high < 0 || low >= 0)) return high < 0 ? 1 : 0;
  if (op.is(kNe) && difference.is_constant()) return low != 0 ? 1 : 0;
  return std::nullopt;
}

std::optional<Expr> formula_of(const Op& op, const std::vector<std::optional<Expr>>& x) {
  if (op.is(kBitwiseAnd) && (x[0] == Expr(0) || x[1] == Expr(0))) return 0;
  if (op.is(kWhere) && x[0] && x[0]->is_constant()) return x[*x[0] != 0 ? 1 : 2];
  // An index that is out of range fails the call, which its own kernel still sees to.
  if (op.is(kCheckIndex) || (op.is(kConvert) && op.result().dtype() == DType::kI64)) return x[0];
  if (x.size() != 2 || !x[0] || !x[1]) return std::nullopt;
  if (op.is(kSub) && *x[1] == 0) return x[0];
  bool divides = x[1]->is_constant() && x[1]->value() > 0 && x[0]->range().low >= 0;
  if (op.is(kDiv) && divides) return floor_div(*x[0], *x[1]);
  if (op.is(kFmod) && divides) return floor_mod(*x[0], *x[1]);
  return x[1]->is_constant() && std::abs(x[1]->value()) < kUnbounded ? compare(op, *x[0] - *x[1]) : std::nullopt;
}

class Inverter {
 public:
  explicit Inverter(const Trace& trace) : made_by_(producers(trace)), result_(trace.without_ops()), b_(result_) {}

  void visit(const OpRef& op, bool may_change) {
    if (op->has(kWrites)) known_.clear();
    learn(*op);
    if (!may_change || !op->is(kScatterReduce) || !gather_instead(*op)) b_.append(op);
  }

  Trace finish() { return std::move(result_); }

 private:
  const Known* find(const Value& value) const { return known_.contains(value) ? &known_.at(value) : nullptr; }

  bool is_made_by(const Value& value, const OpInfo& info) const {
    return made_by_.contains(value) && made_by_.at(value)->is(info);
  }

  void learn_permutation(const Op& op) {
    std::string_view target = op.info->in_place != nullptr ? op.info->in_place->target : op.info->target;
    if ((target == "aten::sort" || target == "aten::sort.stable") && op.results.size() == 2 &&
        op.result().rank() == 1) {
      known_[op.results[1]] = {op.results[1], element_of(op.results[1])};
    } else if (target == "aten::index_put_" && !op.has(kWrites) && op.args[3] != Arg(true) &&
               op.args[1].tensors().size() == 1) {
      Value index = op.args[1].tensors()[0];
      const Value& inverse = op.result();
      const Known* order = index ? find(index) : nullptr;
      if (order == nullptr || order->permutation != index || inverse.type() != index.type()) return;
      if (!is_made_by(op.args[2].tensor(), kIota) || op.args[2].tensor().sizes() != index.sizes()) return;
      known_[inverse] = {inverse, element_of(inverse)};
      inverses_[inverse] = index;
      inverses_.emplace(index, inverse);
    }
  }

  void learn(const Op& op) {
    if (op.is(Family::kLibrary)) return learn_permutation(op);
    if (op.results.size() != 1 || (op.result().dtype() != DType::kI64 && op.result().dtype() != DType::kBool)) return;
    if (op.is(kFull) && op.args[1].is<Expr>() && op.result().dtype() == DType::kI64 && !op.args[1].is_symbolic())
      known_[op.result()] = {{}, op.args[1].as<Expr>()};
    const Known* first = op.args[0].is_tensor() ? find(op.args[0].tensor()) : nullptr;
    if (first != nullptr && (op.is(kReshape) || (op.is(kExpand) && !first->permutation)))
      known_[op.result()] = Known(*first);
    if (!op.is(Family::kElementwise)) return;
    Value permutation;
    std::vector<std::optional<Expr>> operands;
    for (const Arg& arg : op.args.positional) {
      const Known* operand = arg.is_tensor() ? find(arg.tensor()) : nullptr;
      if (operand != nullptr && operand->permutation) {
        if (permutation && permutation != operand->permutation) return;
        permutation = operand->permutation;
      }
      operands.push_back(operand != nullptr ? operand->formula
                         : arg.is<Expr>()   ? std::optional(arg.as<Expr>())
                                            : std::nullopt);
    }
    if (std::optional<Expr> formula = formula_of(op, operands))
      known_[op.result()] = {formula->is_constant() ? Value() : permutation, *formula};
  }

  Value inverse_of(const Value& permutation) {
    auto [inverse, is_new] = inverses_.try_emplace(permutation);
    if (is_new) {
      Value zeros = ops::full_like(b_, permutation, 0);
      Value places = b_.emit_one(kIota, {permutation.numel(), permutation.device()});
      inverse->second = b_.emit_one(kScatterReduce, {zeros, 0, permutation, places, kSum.name});
    }
    return inverse->second;
  }

  bool gather_instead(const Op& scatter) {
    const Value& base = scatter.args[0].tensor();
    auto dim = static_cast<int>(scatter.args[1].integer());
    Value index = scatter.args[2].tensor();
    const Value& source = scatter.args[3].tensor();
    if (is_made_by(index, kExpand)) index = made_by_.at(index)->args[0].tensor();
    const Known* known = find(index);
    Shape sizes = base.sizes();
    Expr rows = std::exchange(sizes[dim], index.numel());
    if (known == nullptr || !known->permutation || sizes != source.sizes() || index.size(dim) != index.numel())
      return false;
    int64_t slices = 1;
    while (slices <= kMostSlicesOfRow && rows * slices != index.numel()) ++slices;
    if (slices > kMostSlicesOfRow || known->formula != floor_div(element_of(known->permutation), slices)) return false;

    Value places = inverse_of(known->permutation);
    Value gathered = b_.at(scatter).emit_one(kGather, {source, dim, ops::index_along(b_, places, dim, sizes)});
    sizes[dim] = slices;
    sizes.insert(sizes.begin() + dim, rows);
    const OpInfo& reduction = reduction_named(scatter.args[4]);
    ops::Term combined{
        b_, slices == 1 ? gathered : ops::reduce(b_, reduction, ops::reshape(b_, gathered, sizes), {dim + 1}, false)};
    const OpInfo& combine = &reduction == &kSum ? kAdd : &reduction == &kAmax ? kMaximum : kMinimum;
    Value total = combined(combine, ops::convert(b_, base, combined.value.dtype())).to(base.dtype());
    Op copy = b_.draft(kCopy, {total, scatter.result().strides()});
    copy.results = scatter.results;
    b_.append(std::move(copy));
    return true;
  }

  ValueMap<const Op*> made_by_;
  ValueMap<Known> known_;
  ValueMap<Value> inverses_;
  Trace result_;
  Builder b_;
};

}  // namespace

Trace invert_permutations(const Trace& flat, size_t first) {
  if (std::ranges::none_of(flat.ops, [](const OpRef& op) { return op->is(kScatterReduce); })) return flat;
  Inverter inverter(flat);
  for (size_t position = 0; position < flat.ops.size(); ++position)
    inverter.visit(flat.ops[position], position >= first);
  return inverter.finish();
}

}  // namespace fulmen

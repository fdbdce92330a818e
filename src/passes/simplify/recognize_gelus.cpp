#include "passes/simplify/recognize_gelus.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>

#include "ops/prims.h"

namespace fulmen {
namespace {

// Models write the constants with as few as seven digits.
constexpr double kRelativeTolerance = 1e-6;

// Beyond these a formula is either no GELU, or one whose own rounding matters.
constexpr int kHighestPower = 3;
constexpr double kLargestCoefficient = 4;

// The coefficient of each product of a power of x and a power of the gate.
using Polynomial = std::map<std::pair<int, int>, double>;

// The gate is the tanh that a GELU has in it.
struct Formula {
  Value x;  // Empty for a constant.
  Polynomial terms;
};

bool is_close(const Polynomial& found, const Polynomial& wanted) {
  return std::ranges::equal(found, wanted, [](const auto& a, const auto& b) {
    return a.first == b.first && std::abs(a.second - b.second) <= kRelativeTolerance * b.second;
  });
}

Polynomial gate_argument() {
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {{{1, 0}, kSlope}, {{3, 0}, kSlope * 0.044715}};
}

std::optional<Formula> combine(const Formula& left, const Formula& right, bool multiplies) {
  if (left.x && right.x && left.x != right.x) return std::nullopt;
  Formula result{left.x ? left.x : right.x};
  if (!multiplies) result.terms = left.terms;
  for (const auto& [powers, coefficient] : right.terms) {
    if (!multiplies) {
      result.terms[powers] += coefficient;
      continue;
    }
    for (const auto& [other, factor] : left.terms)
      result.terms[{powers.first + other.first, powers.second + other.second}] += coefficient * factor;
  }
  bool is_tame = std::ranges::all_of(result.terms, [](const auto& term) {
    return term.first.first <= kHighestPower && term.first.second <= 1 && std::abs(term.second) <= kLargestCoefficient;
  });
  return is_tame ? std::optional(result) : std::nullopt;
}

Formula constant(double number) { return {.terms = {{{0, 0}, number}}}; }

class Expander {
 public:
  explicit Expander(const ValueSet& inputs) {
    for (const Value& input : inputs) formulas_[input] = {.x = input, .terms = {{{1, 0}, 1}}};
  }

  // Null if its result is not a polynomial in one input and a gate.
  const Formula* visit(const Op& op) {
    std::optional<Formula> formula = op.is(Family::kLibrary) ? std::nullopt : expand(op);
    return formula && formula->x ? &(formulas_[op.result()] = *std::move(formula)) : nullptr;
  }

 private:
  std::optional<Formula> operand(const Arg& arg) const {
    if (arg.is_number() && !arg.is_symbolic()) return constant(arg.number());
    auto found = arg.is_tensor() ? formulas_.find(arg.tensor()) : formulas_.end();
    return found == formulas_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<Formula> expand(const Op& op) const {
    std::optional<Formula> first = operand(op.args[0]);
    if (!first || op.is(prims::kReshape) || op.is(prims::kCopy)) return first;
    if (op.is(prims::kConvert)) {
      DType dtype = op.result().dtype();
      return dtype == DType::kF32 || dtype == first->x.dtype() ? first : std::nullopt;
    }
    if (op.is(prims::kTanh)) {
      if (!is_close(first->terms, gate_argument())) return std::nullopt;
      return Formula{first->x, {{{0, 1}, 1}}};
    }
    std::optional<Formula> second = op.is(Family::kElementwise) ? operand(op.args[1]) : std::nullopt;
    if (!second) return std::nullopt;
    if (op.is(prims::kDiv) && !second->x) return combine(*first, constant(1 / op.args[1].number()), true);
    if (!op.is(prims::kAdd) && !op.is(prims::kMul)) return std::nullopt;
    return combine(*first, *second, op.is(prims::kMul));
  }

  ValueMap<Formula> formulas_;
};

}  // namespace

ValueMap<Value> recognize_gelus(const Trace& flat, const ValueSet& inputs) {
  const Polynomial gelu = {{{1, 0}, 0.5}, {{1, 1}, 0.5}};
  Expander expander(inputs);
  ValueMap<Value> found;
  for (const OpRef& op : flat.ops) {
    const Formula* formula = expander.visit(*op);
    if (formula != nullptr && is_close(formula->terms, gelu) && op->result().dtype() == formula->x.dtype())
      found[op->result()] = formula->x;
  }
  return found;
}

}  // namespace fulmen

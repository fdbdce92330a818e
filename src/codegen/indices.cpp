#include "codegen/indices.h"

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "symbolic/atom.h"

namespace fulmen::codegen {
namespace {

__extension__ using Wide = unsigned __int128;

constexpr int kNumbersOfDivisor = 3;

}  // namespace

std::string Indices::name_of(const Input& input) {
  auto position = static_cast<size_t>(std::ranges::find(inputs_, input) - inputs_.begin());
  if (position == inputs_.size()) inputs_.push_back(input);
  return cat("n", position);
}

std::string Indices::atom_text(const Atom& atom) {
  if (atom.kind == Atom::kVariable) return atom.name;
  std::string left = text(atom.left);
  if (atom.kind == Atom::kProduct) return cat(left, " * ", text(atom.right));
  std::string divisor = atom.right.is_constant() ? cat(atom.right) : name_of({Input::kDivisor, atom.right});
  return cat(atom.left.range().low < 0 ? "fm_floor_" : "fm_", atom.kind == Atom::kQuotient ? "quot(" : "rem(", left,
             ", ", divisor, ")");
}

std::string Indices::text(const Expr& index) {
  std::vector<Multiple> multiples(index.multiples().begin(), index.multiples().end());
  std::ranges::stable_sort(multiples, std::greater<>(), &Multiple::factor);
  std::string text;
  auto add_sign = [&](int64_t factor) {
    text += text.empty() ? (factor < 0 ? "-" : "") : (factor < 0 ? " - " : " + ");
  };
  for (const auto& [factor, atom] : multiples) {
    add_sign(factor);
    text += atom->is_fixed ? name_of({Input::kIndex, to_expr(atom)}) : atom_text(*atom);
    if (std::abs(factor) != 1) text += cat(" * ", std::abs(factor));
  }
  if (int64_t constant = index.constant_part(); constant != 0 || text.empty()) {
    add_sign(constant);
    text += cat(std::abs(constant));
  }
  return text;
}

std::string Indices::scalar_text(const Expr& value) { return name_of({Input::kScalar, value}); }

std::string Indices::passed_text(const Expr& value) {
  pass(value);
  return cat("n", inputs_.size() - 1);
}

std::string Indices::definitions(const std::function<std::string(int)>& passed) const {
  std::string lines;
  int next = 0;
  for (size_t position = 0; position < inputs_.size(); ++position) {
    const Input& input = inputs_[position];
    if (input.kind != Input::kDivisor) {
      lines +=
          cat("  const ", input.kind == Input::kIndex ? type() : "i64", " n", position, " = ", passed(next++), ";\n");
      continue;
    }
    lines += cat("  const auto n", position, " = fm_divisor_", type(), "(", passed(next), ", ", passed(next + 1), ", ",
                 passed(next + 2), ");\n");
    next += kNumbersOfDivisor;
  }
  return lines;
}

int Indices::count_passed() const {
  int count = 0;
  for (const Input& input : inputs_) count += input.kind == Input::kDivisor ? kNumbersOfDivisor : 1;
  return count;
}

void Indices::append_passed(std::span<const int64_t> parameters, Numbers& passed) const {
  for (const Input& input : inputs_) {
    int64_t value = evaluate(input.value, parameters);
    if (input.kind != Input::kDivisor) {
      passed.push_back(value);
      continue;
    }
    // The size of an empty tensor may be a divisor, but only where a mask discards the result.
    auto divisor = static_cast<uint64_t>(std::max<int64_t>(value, 1));
    // Rounded up, the reciprocal is too large by so little that no numerator of 31 or 63 bits shows it.
    auto shift = static_cast<int>(std::bit_width(divisor - 1));
    Wide multiplier = ((Wide{1} << ((are_wide_ ? 63 : 31) + shift)) + divisor - 1) / divisor;
    passed.insert(passed.end(), {static_cast<int64_t>(divisor), static_cast<int64_t>(multiplier), shift});
  }
}

}  // namespace fulmen::codegen

#include "loops/parameters.h"

#include <algorithm>

#include "symbolic/bounds.h"
#include "symbolic/polynomial.h"

namespace fulmen::loops {
namespace {

// The form of an expression with its symbols left out, by which terms are ordered whatever the symbols are called.
std::string outline(const Expr& expr) {
  std::vector<std::string> terms;
  for (const auto& [factor, atom] : expr.multiples()) {
    std::string left = outline(atom->left);
    std::string right = outline(atom->right);
    if (atom->kind == Atom::kProduct && right < left) std::swap(left, right);
    terms.push_back(atom->symbol >= 0 ? cat(factor) : cat(atom->name, int{atom->kind}, left, right, factor));
  }
  std::ranges::sort(terms);
  return cat("(", join(terms), " ", expr.constant_part(), ")");
}

class Extractor {
 public:
  std::vector<Expr> parameters;

  // Constant factors stay in the program, since they show what vectors divide.
  Expr size(const Expr& expr) {
    if (expr.is_constant()) return expr;
    bool is_negated = std::ranges::all_of(expr.multiples(), [](const Multiple& part) { return part.factor < 0; });
    int64_t factor = is_negated ? -content(expr) : content(expr);
    return whole(floor_div(expr, factor)) * factor;
  }

  Expr whole(const Expr& expr) {
    auto position = static_cast<size_t>(std::ranges::find(parameters, expr) - parameters.begin());
    if (position == parameters.size()) parameters.push_back(expr);
    return Expr::symbol(static_cast<int>(position), {is_never_negative(expr) ? 0 : -kUnbounded, kUnbounded}, 0);
  }

  Expr index(const Expr& expr) {
    if (!has_symbols(expr)) return expr;
    Expr result = expr.constant_part();
    std::vector<Summand> terms = collect_indices(expr - result);
    std::ranges::sort(terms, {}, [](const Summand& term) { return outline(term.atoms); });
    for (const auto& [coefficient, atoms] : terms) {
      Expr factor = size(coefficient);
      result = result + factor * (atoms.is_constant() ? atoms : varying(*as_atom(atoms)));
    }
    return result;
  }

 private:
  Expr varying(const Atom& atom) {
    if (atom.kind == Atom::kVariable) {
      return atom.limit.is_constant() ? Expr::variable(atom.name, atom.range) : axis(atom.name, size(atom.limit));
    }
    Expr left = index(atom.left);
    if (atom.kind == Atom::kProduct) return left * index(atom.right);
    return atom.kind == Atom::kQuotient ? floor_div(left, size(atom.right)) : floor_mod(left, size(atom.right));
  }
};

void extract(Extractor& extractor, Program& program) {
  for (Expr* extent : {&program.kept, &program.reduced, &program.run}) *extent = extractor.size(*extent);
  for (Instruction& instruction : program.instructions) {
    bool is_scalar = instruction.kind == Instruction::kScalar;
    instruction.index = is_scalar ? extractor.whole(instruction.index) : extractor.index(instruction.index);
  }
  for (Fault& fault : program.faults) fault.size = extractor.size(fault.size);
  for (Buffer& buffer : program.buffers) {
    if (!buffer.span.is_constant()) buffer.span = 0;
  }
}

}  // namespace

std::vector<Expr> extract_parameters(Program& program, const std::vector<Expr*>& sizes,
                                     const std::vector<Program*>& inner) {
  Extractor extractor;
  extract(extractor, program);
  for (Expr* size : sizes) *size = extractor.size(*size);
  for (Program* each : inner) extract(extractor, *each);
  for (const Expr& value : extractor.parameters) program.parameters.push_back(extractor.whole(value));
  for (Program* each : inner) each->parameters = program.parameters;
  return std::move(extractor.parameters);
}

Program with_multiples(Program program, const std::vector<int64_t>& units) {
  auto show = [&](Expr& expr) {
    if (!has_symbols(expr)) return;
    expr = substitute(expr, [&](const Expr& variable) {
      int position = symbol_index(variable);
      return position < 0 ? variable : floor_div(variable, units[position]) * units[position];
    });
  };
  show(program.kept);
  show(program.reduced);
  for (Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::kScalar) show(instruction.index);
  }
  return program;
}

}  // namespace fulmen::loops

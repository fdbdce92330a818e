#pragma once

#include "symbolic/expr.h"

namespace fulmen {

// A part of an expression that is not a sum.
struct Atom {
  enum Kind : uint8_t { kVariable, kQuotient, kRemainder, kProduct };

  Kind kind;
  std::string name;  // Of a variable.
  Expr left, right;  // Of the others. A product is one atom times the atom made of its remaining factors.
  Range range;
  size_t hash;
  int symbol = -1;           // Its index, for a symbol.
  int64_t example = 0;       // Of a symbol.
  Expr limit;                // What an index variable stays below, if that is not a constant.
  bool is_fixed = false;     // Made of symbols alone.
  bool has_symbols = false;  // In itself or in a limit.
  size_t length = 1;         // Of itself and the atoms inside it.
};

using AtomRef = std::shared_ptr<const Atom>;

// Makes an atom as it stands, without simplifying.
Expr make_atom(Atom::Kind kind, const Expr& left, const Expr& right, Range range);
Expr make_remainder(const Expr& expr, const Expr& divisor);

Expr to_expr(const AtomRef& atom);

// The atom that `expr` consists of, or null if it is anything else.
const Atom* as_atom(const Expr& expr);

bool same_atom(const Atom& a, const Atom& b);

// The flags of an atom, for a whole expression.
bool is_fixed(const Expr& expr);
bool has_symbols(const Expr& expr);

// The atoms whose product this is.
std::vector<AtomRef> factors(const AtomRef& atom);

// Rewrites `x // d * d + x % d` as `x`, and neighbouring digits of `x` as one.
Expr join_digits(const Expr& expr);

}  // namespace fulmen

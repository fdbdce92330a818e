#pragma once

#include "symbolic/expr.h"

namespace fulmen::codegen {

// Prints index arithmetic. What is the same for a whole launch is left to the host, which passes it as a list of
// 64-bit numbers. A divisor comes with a multiplier and a shift that take the place of the division.
class Indices {
 public:
  Indices() = default;
  explicit Indices(bool are_wide) : are_wide_(are_wide) {}

  std::string_view type() const { return are_wide_ ? "i64" : "i32"; }
  std::string text(const Expr& index);
  std::string scalar_text(const Expr& value);  // All 64 bits of it.

  // The same with a name of its own, so that the text does not depend on which values are equal.
  std::string passed_text(const Expr& value);

  // Passes a number that has no name, after all those so far.
  void pass(const Expr& value) { inputs_.push_back({Input::kScalar, value}); }

  // The statements that define the names in those texts, from the passed number at each position.
  // They are indented for the top of a function.
  std::string definitions(const std::function<std::string(int)>& passed) const;
  int count_passed() const;

  void append_passed(std::span<const int64_t> parameters, Numbers& passed) const;

 private:
  struct Input {
    enum Kind : uint8_t { kIndex, kDivisor, kScalar };
    Kind kind;
    Expr value;
    bool operator==(const Input&) const = default;
  };

  std::string name_of(const Input& input);
  std::string atom_text(const Atom& atom);

  bool are_wide_ = false;
  std::vector<Input> inputs_;
};

}  // namespace fulmen::codegen

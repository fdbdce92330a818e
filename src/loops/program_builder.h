#pragma once

#include "loops/program.h"

namespace fulmen::loops {

// A mask that never holds. The one that always does is kNone.
inline constexpr int kNever = -2;

// Appends instructions to a program, each distinct one once.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(Program& program) : program_(program) {}

  int add(Instruction instruction);

  // `number` converted to `dtype`, which is not a half type.
  int constant(const Arg& number, DType dtype);

  int compute(const OpInfo& op, DType dtype, std::vector<int> operands);
  int convert(int value, DType dtype);

  // The mask for `index >= 0`.
  int test(const Expr& index);
  int both(int first_mask, int second_mask);

  // An int64 value as an index into a dimension of this size.
  Expr bind(int value, const Expr& size, int mask);

  int check(int value, const Fault& fault, int mask);

 private:
  Program& program_;
  std::vector<size_t> hashes_;
  std::vector<int> binds_;
};

// What a program comes to in a call where its rows have no elements.
Program with_empty_rows(Program program);

// A kConstant instruction for `number` converted to `dtype`.
Instruction make_constant(const Arg& number, DType dtype);

}  // namespace fulmen::loops

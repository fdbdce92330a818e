#include "loops/regions.h"

#include <algorithm>
#include <set>
#include <utility>

#include "loops/program_builder.h"
#include "loops/runs.h"
#include "loops/schedule.h"
#include "ops/prims.h"
#include "symbolic/atom.h"
#include "symbolic/bounds.h"

namespace fulmen::loops {
namespace {

constexpr int64_t kMostPhases = 4;

// A value of the form `(i / step + shift) % (period / step)`. With a period of 0 it never wraps.
struct Digit {
  int64_t step = 1, shift = 0, period = 0;
};

std::optional<Digit> as_digit(const Atom& atom) {
  if (atom.kind == Atom::kVariable) return atom.name == kKeptAxis ? std::optional(Digit{}) : std::nullopt;
  if (atom.kind == Atom::kProduct || !atom.right.is_constant()) return std::nullopt;
  int64_t shift = atom.left.constant_part();
  Expr unshifted = atom.left - shift;
  std::optional<Digit> digit = as_atom(unshifted) != nullptr ? as_digit(*as_atom(unshifted)) : std::nullopt;
  if (!digit || digit->shift != 0) return std::nullopt;
  int64_t span = digit->step * atom.right.value();
  if (atom.kind == Atom::kRemainder) return Digit{digit->step, shift, span};
  return shift == 0 ? std::optional(Digit{span, 0, digit->period}) : std::nullopt;
}

// Replaces the tests that have one answer, and what follows from those, without moving any instruction.
void fold_tests(Program& program) {
  std::vector<Instruction>& instructions = program.instructions;
  auto is_known = [&](int id) { return instructions[id].kind == Instruction::kConstant; };
  auto holds = [&](int id) { return instructions[id].number != 0; };
  std::vector<int> equals;
  for (Instruction& instruction : instructions) {
    int equal = static_cast<int>(equals.size());
    std::vector<int>& operands = instruction.operands;
    for (int& operand : operands) operand = equals[operand];
    if (int& mask = instruction.mask; mask != kNone)
      mask = is_known(equals[mask]) && holds(equals[mask]) ? kNone : equals[mask];
    if (instruction.kind == Instruction::kTest) {
      bool is_true = is_never_negative(instruction.index);
      if (is_true || is_never_negative(-1 - instruction.index)) instruction = {.number = is_true ? 1 : 0};
    } else if (instruction.op == &prims::kWhere && is_known(operands[0])) {
      equal = operands[holds(operands[0]) ? 1 : 2];
    } else if (instruction.op == &prims::kBitwiseAnd && instruction.dtype == DType::kBool) {
      if (is_known(operands[0])) equal = operands[holds(operands[0]) ? 1 : 0];
      if (is_known(operands[1])) equal = operands[holds(operands[1]) ? 0 : 1];
    }
    equals.push_back(equal);
  }
  std::vector<bool> is_live = live_instructions(program);
  for (size_t id = 0; id < instructions.size(); ++id) {
    if (!is_live[id]) instructions[id] = {};
  }
}

// The elements whose place in each period is in [start, end).
Program region_of(Program program, int64_t period, int64_t start, int64_t end) {
  Expr whole = axis(kKeptAxis, program.kept);
  program.kept = floor_div(program.kept, period) * (end - start);
  Expr own = axis(kKeptAxis, program.kept);
  Expr position = floor_div(own, end - start) * period + start + floor_mod(own, end - start);
  for (Instruction& instruction : program.instructions)
    instruction.index = substitute(instruction.index, whole, position);
  fold_tests(program);
  return program;
}

std::vector<Program> divide_at(const Program& program, int64_t period, std::set<int64_t> ends) {
  std::erase_if(ends, [&](int64_t end) { return end <= 0 || end >= period; });
  if (ends.empty() || floor_mod(program.kept, period) != 0) return {};
  ends.insert(period);
  std::vector<Program> regions;
  int64_t start = 0;
  for (int64_t end : ends) regions.push_back(region_of(program, period, std::exchange(start, end), end));
  return regions;
}

std::vector<Program> divide_at(const Program& program, const Expr& test) {
  if (test.multiples().size() != 1) return {};
  const auto& [factor, atom] = test.multiples()[0];
  std::optional<Digit> digit = as_digit(*atom);
  if (!digit || (digit->period == 0 && !program.kept.is_constant())) return {};
  // The least value of the digit that is beyond the boundary.
  Expr beyond = factor > 0 ? 0 - floor_div(test.constant_part(), factor) : floor_div(test.constant_part(), -factor) + 1;
  int64_t period = digit->period != 0 ? digit->period : program.kept.value();
  auto place_of = [&](const Expr& value) { return floor_mod((value - digit->shift) * digit->step, period).value(); };
  return divide_at(program, period, {place_of(0), place_of(beyond)});
}

}  // namespace

std::vector<Program> divide_at_test(const Program& program) {
  for (const Instruction& test : program.instructions) {
    if (test.kind != Instruction::kTest) continue;
    if (std::vector<Program> regions = divide_at(program, test.index); !regions.empty()) return regions;
  }
  return {};
}

Program fold_halves(const Program& program, int64_t period) {
  Program folded = program;
  folded.instructions.clear();
  ProgramBuilder builder(folded);
  for (int64_t start : {int64_t{0}, period / 2}) {
    Program half = region_of(program, period, start, start + period / 2);
    folded.kept = half.kept;
    std::vector<int> places;
    for (Instruction& instruction : half.instructions) {
      for (int& operand : instruction.operands) operand = places[operand];
      if (instruction.mask != kNone) instruction.mask = places[instruction.mask];
      places.push_back(builder.add(std::move(instruction)));
    }
  }
  return folded;
}

std::vector<Program> divide_by_phase(const Program& program) {
  std::set<int64_t> phases;
  for (const Expr& period : periods_of(program, kKeptAxis)) {
    if (period.is_constant() && period.value() <= kMostPhases) phases.insert(period.value());
  }
  if (phases.empty()) return {};
  std::set<int64_t> ends;
  for (int64_t end = 1; end < *phases.rbegin(); ++end) ends.insert(end);
  return divide_at(program, *phases.rbegin(), ends);
}

}  // namespace fulmen::loops

#include "loops/program_builder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ops/prims.h"
#include "symbolic/bounds.h"

namespace fulmen::loops {
namespace {

size_t hash_of(const Instruction& instruction) {
  size_t hash = instruction.index.hash() + static_cast<size_t>(instruction.number) + instruction.kind;
  for (int operand : instruction.operands) hash = hash * 8191 + static_cast<size_t>(operand);
  return hash * 31 + static_cast<size_t>(instruction.buffer);
}

int64_t truncated(double number) {
  return std::abs(number) < 0x1p63 ? static_cast<int64_t>(number) : std::numeric_limits<int64_t>::min();
}

int64_t wrapped(int64_t number, DType dtype) {
  int unused_bits = 64 - 8 * item_size(dtype);
  return dtype == DType::kU8 ? number & 0xFF : (number << unused_bits) >> unused_bits;
}

}  // namespace

Instruction make_constant(const Arg& number, DType dtype) {
  Instruction constant{.kind = Instruction::kConstant, .dtype = dtype};
  if (dtype == DType::kBool) {
    constant.number = number.number() != 0 ? 1 : 0;
  } else if (dtype == DType::kF64) {
    constant.number = std::bit_cast<int64_t>(number.number());
  } else if (is_floating(dtype)) {
    float narrow = number.is<double>() ? static_cast<float>(number.number()) : static_cast<float>(number.integer());
    constant.number = std::bit_cast<int64_t>(static_cast<double>(narrow));
  } else {
    constant.number = wrapped(number.is<double>() ? truncated(number.number()) : number.integer(), dtype);
  }
  return constant;
}

Program with_empty_rows(Program program) {
  std::vector<bool> in_loop = runs_in_loop(program);
  std::vector<bool> is_needed(in_loop.size());
  for (size_t id = in_loop.size(); id-- > 0;) {
    Instruction& instruction = program.instructions[id];
    if (instruction.kind == Instruction::kReduce) {
      instruction = {.kind = Instruction::kConstant, .dtype = instruction.dtype, .number = instruction.number};
    } else if (!is_needed[id] && (instruction.kind != Instruction::kStore || in_loop[id])) {
      instruction = {};
    }
    for (int input : instruction.inputs()) is_needed[input] = true;
  }
  if (program.rows_are_contiguous) program.run = 0;
  program.reduced = 1;
  program.rows_are_contiguous = program.scans_backward = false;
  return program;
}

int ProgramBuilder::add(Instruction instruction) {
  for (int bind : binds_) {
    if (uses(instruction.index, value_name(bind))) instruction.variables.push_back(bind);
  }
  size_t hash = hash_of(instruction);
  for (size_t position = 0; position < hashes_.size(); ++position) {
    if (hashes_[position] == hash && program_.instructions[position] == instruction) return static_cast<int>(position);
  }
  int position = static_cast<int>(hashes_.size());
  if (instruction.kind == Instruction::kBind) binds_.push_back(position);
  hashes_.push_back(hash);
  program_.instructions.push_back(std::move(instruction));
  return position;
}

int ProgramBuilder::constant(const Arg& number, DType dtype) {
  if (!number.is_symbolic()) return add(make_constant(number, dtype));
  bool is_float = number.is<SymbolicFloat>();
  int scalar = add({.kind = Instruction::kScalar,
                    .dtype = is_float ? DType::kF64 : DType::kI64,
                    .index = is_float ? number.as<SymbolicFloat>().bits : number.as<Expr>()});
  return convert(scalar, dtype);
}

int ProgramBuilder::compute(const OpInfo& op, DType dtype, std::vector<int> operands) {
  return add({.kind = Instruction::kCompute, .dtype = dtype, .op = &op, .operands = std::move(operands)});
}

int ProgramBuilder::convert(int value, DType dtype) {
  return program_.instructions[value].dtype == dtype ? value : compute(prims::kConvert, dtype, {value});
}

int ProgramBuilder::test(const Expr& index) {
  if (is_never_negative(index)) return kNone;
  return is_never_negative(-1 - index) ? kNever : add({.kind = Instruction::kTest, .index = index});
}

int ProgramBuilder::both(int first_mask, int second_mask) {
  if (first_mask == kNever || second_mask == kNever) return kNever;
  if (first_mask == kNone || first_mask == second_mask) return second_mask;
  return second_mask == kNone ? first_mask : compute(prims::kBitwiseAnd, DType::kBool, {first_mask, second_mask});
}

Expr ProgramBuilder::bind(int value, const Expr& size, int mask) {
  if (size.range().high <= 1) return 0;
  int bound = add({.kind = Instruction::kBind, .dtype = DType::kI64, .operands = {value}, .index = size, .mask = mask});
  return axis(value_name(bound), size);
}

int ProgramBuilder::check(int value, const Fault& fault, int mask) {
  std::vector<Fault>& faults = program_.faults;
  auto position = static_cast<size_t>(std::ranges::find(faults, fault) - faults.begin());
  if (position == faults.size()) faults.push_back(fault);
  return add({.kind = Instruction::kCheck,
              .dtype = DType::kI64,
              .operands = {value},
              .index = fault.size,
              .mask = mask,
              .buffer = static_cast<int>(position)});
}

}  // namespace fulmen::loops

#include "codegen/cuda/exp_sum.h"

#include "ops/prims.h"

namespace fulmen::codegen {

using loops::Instruction;

const OpInfo kExpSum = {.module = "codegen", .name = "exp_sum", .family = Family::kReduction, .is_costly = true};

void use_exp_sums(loops::Program& program) {
  auto is = [](const Instruction& instruction, Instruction::Kind kind, const OpInfo& op) {
    return instruction.kind == kind && instruction.op == &op && instruction.dtype == DType::kF32;
  };
  for (Instruction& sum : program.instructions) {
    if (!is(sum, Instruction::kReduce, prims::kSum)) continue;
    const Instruction& exponential = program.instructions[sum.operands[0]];
    if (!is(exponential, Instruction::kCompute, prims::kExp)) continue;
    const Instruction& difference = program.instructions[exponential.operands[0]];
    if (!is(difference, Instruction::kCompute, prims::kSub)) continue;
    const Instruction& largest = program.instructions[difference.operands[1]];
    if (!is(largest, Instruction::kReduce, prims::kAmax) || largest.operands[0] != difference.operands[0]) continue;
    sum.op = &kExpSum;
    sum.operands = largest.operands;
  }
}

}  // namespace fulmen::codegen

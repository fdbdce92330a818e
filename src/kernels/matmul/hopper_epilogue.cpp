#include "kernels/matmul/hopper_epilogue.h"

#include <algorithm>

#include "loops/program_builder.h"
#include "loops/schedule.h"
#include "ops/prims.h"

namespace fulmen::kernels {
namespace {

using namespace loops;

const OpInfo kOnePlusErf = {.module = "fusion",
                            .name = "one_plus_erf",
                            .family = Family::kElementwise,
                            .scalar = "fm_one_plus_erf({0})",
                            .is_costly = true};
const OpInfo kCheapDiv = {
    .module = "fusion", .name = "cheap_div", .family = Family::kElementwise, .scalar = "fm_cheap_div({0}, {1})"};

// One warp of each scheduler runs an epilogue, so it is fast only if its elements overlap. A branch prevents that.
constexpr double kWorkWithBranches = 100;
constexpr double kWorkOfCheapDiv = 6;
constexpr double kWorkOfErf = 24;

bool is_any(const Instruction& instruction, std::initializer_list<const OpInfo*> ops) {
  return instruction.kind == Instruction::kCompute && std::ranges::count(ops, instruction.op) != 0;
}

// Whether each value is rounded to a half type, with nothing but arithmetic on the way.
std::vector<bool> find_rounded(const Program& program) {
  using namespace prims;
  std::vector<bool> is_rounded(program.instructions.size(), true);
  for (size_t id = is_rounded.size(); id-- > 0;) {
    const Instruction& user = program.instructions[id];
    is_rounded[id] = is_half(user.dtype) || (is_rounded[id] && user.dtype == DType::kF32);
    if (is_rounded[id] && is_any(user, {&kAdd, &kSub, &kMul, &kDiv, &kNeg, &kWhere, &kConvert})) continue;
    for (int operand : user.operands) is_rounded[operand] = false;
  }
  return is_rounded;
}

double instructions_of(const Instruction& instruction) {
  using namespace prims;
  if (is_any(instruction, {&kCheapDiv})) return kWorkOfCheapDiv;
  if (is_any(instruction, {&kErf, &kTanh})) return kWorkOfErf;
  if (is_any(instruction, {&kOnePlusErf, &kExp, &kExp2})) return work_of(instruction);
  bool has_branches = instruction.op != nullptr && (instruction.op->is_costly || instruction.op == &kDiv);
  return has_branches || instruction.dtype == DType::kF64 ? kWorkWithBranches : 1;
}

}  // namespace

Program with_cheaper_math(Program program) {
  std::vector<bool> is_rounded = find_rounded(program);
  const Instruction one = make_constant(1.0, DType::kF32);
  for (size_t id = 0; id < is_rounded.size(); ++id) {
    Instruction& instruction = program.instructions[id];
    if (!is_rounded[id]) continue;
    if (is_any(instruction, {&prims::kDiv})) instruction.op = &kCheapDiv;
    for (int side = 0; side < 2 && is_any(instruction, {&prims::kAdd}); ++side) {
      const Instruction& term = program.instructions[instruction.operands[side]];
      if (!is_any(term, {&prims::kErf}) || program.instructions[instruction.operands[1 - side]] != one) continue;
      instruction.op = &kOnePlusErf;
      instruction.operands = term.operands;
    }
  }
  return program;
}

std::optional<EpilogueCost> epilogue_cost(const Program& program) {
  if (!program.faults.empty()) return std::nullopt;
  Schedule schedule = vectorize(program, {.lanes = kEpilogueLanes});
  std::vector<bool> is_live = live_instructions(program);
  EpilogueCost cost;
  for (size_t id = 0; id < is_live.size(); ++id) {
    const Instruction& instruction = program.instructions[id];
    const Placement& placement = schedule.placements[id];
    if (!is_live[id] || !placement.by_lane) continue;
    if (instruction.is_access() && placement.access != Access::kContiguous) return std::nullopt;
    if (instruction.is_access() && !program.buffers[instruction.buffer].is_small)
      cost.bytes += item_size(instruction.dtype);
    cost.instructions += instructions_of(instruction);
  }
  return cost;
}

}  // namespace fulmen::kernels

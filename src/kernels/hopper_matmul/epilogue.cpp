#include "kernels/hopper_matmul/epilogue.h"

#include <algorithm>

#include "loops/schedule.h"
#include "ops/prims.h"

namespace fulmen::kernels {
namespace {

using namespace loops;

// One warp of each scheduler runs an epilogue, so it is fast only if its elements overlap. A branch prevents that.
constexpr double kWorkWithBranches = 100;
constexpr double kWorkOfRoughSigmoid = 6;
constexpr double kWorkOfErf = 24;
constexpr double kShareOfColumnWork = 0.25;

double instructions_of(const Instruction& instruction) {
  using namespace prims;
  if (instruction.computes({&kRoughSigmoid, &kRsqrt})) return kWorkOfRoughSigmoid;
  if (instruction.computes({&kErf, &kTanh})) return kWorkOfErf;
  if (instruction.computes({&kRoughErfPlusOne, &kExp, &kExp2})) return work_of(instruction);
  bool has_branches = instruction.op != nullptr && (instruction.op->is_costly || instruction.op == &kDiv);
  return has_branches || instruction.dtype == DType::kF64 ? kWorkWithBranches : 1;
}

}  // namespace

EpilogueIndices::EpilogueIndices(const Program& program, const Expr& n)
    : element(axis(kKeptAxis, program.kept)), column(floor_mod(element, n)) {
  if (program.reduced != 1)
    element = (floor_div(element, n) * program.reduced + axis(kReducedAxis, program.reduced)) * n + column;
}

bool can_be_epilogue(const Launch& launch, const Value& result, const Expr& n) {
  const Program& program = launch.program;
  bool has_shape = program.reduced == 1 ||
                   (program.reduced == kSummedRows && !program.rows_are_contiguous && floor_mod(program.kept, n) == 0);
  return has_shape && program.kept * program.reduced == result.numel() && !launch.is_final &&
         launch.destinations.empty() && launch.reads_only_at(result, EpilogueIndices(program, n).element) &&
         epilogue_cost(program);
}

std::optional<EpilogueCost> epilogue_cost(const Program& program) {
  if (!program.faults.empty()) return std::nullopt;
  Schedule schedule = vectorize(program, {.lanes = kEpilogueLanes});
  std::vector<bool> is_live = live_instructions(program);
  std::vector<bool> is_shared(is_live.size());  // By a thread's rows.
  EpilogueCost cost;
  for (size_t id = 0; id < is_live.size(); ++id) {
    const Instruction& instruction = program.instructions[id];
    const Placement& placement = schedule.placements[id];
    is_shared[id] = !placement.by_lane;
    if (!is_live[id] || !placement.by_lane) continue;
    if (instruction.is_access() && placement.access != Access::kContiguous) return std::nullopt;
    double share = placement.in_loop || program.reduced == 1 ? 1 : 1.0 / kSummedRows;
    bool is_small = instruction.is_access() && program.buffers[instruction.buffer].is_small;
    if (instruction.is_access() && !is_small) cost.bytes += share * item_size(instruction.dtype);
    is_shared[id] = is_small || (!instruction.operands.empty() && instruction.kind == Instruction::kCompute &&
                                 std::ranges::all_of(instruction.operands, [&](int x) { return is_shared[x]; }));
    cost.instructions += instructions_of(instruction) * (is_shared[id] ? kShareOfColumnWork : 1);
  }
  return cost;
}

}  // namespace fulmen::kernels

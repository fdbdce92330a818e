#include "kernels/hopper_matmul/epilogue.h"

#include <algorithm>

#include "loops/regions.h"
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

std::optional<EpilogueCost> cost_of(const Program& program) {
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

// Whether a mask is known not to hold where the program's axis has this value.
bool is_ruled_out(const Program& program, int mask, const Expr& position) {
  if (mask == kNone) return false;
  const Instruction& test = program.instructions[mask];
  if (test.op == &prims::kBitwiseAnd)
    return std::ranges::any_of(test.operands, [&](int part) { return is_ruled_out(program, part, position); });
  return test.kind == Instruction::kTest &&
         substitute(test.index, axis(kKeptAxis, program.kept), position).range().high < 0;
}

bool reads_mirrored(const Program& program, const Instruction& load, int64_t mirror) {
  Expr start = axis("group", floor_div(program.kept, 2 * mirror)) * (2 * mirror);
  for (int64_t column = 0; column < 2 * mirror; ++column) {
    if (is_ruled_out(program, load.mask, start + column)) continue;
    if (substitute(load.index, axis(kKeptAxis, program.kept), start + column) != start + (column ^ mirror))
      return false;
  }
  return true;
}

// Gives the loads of the partner a buffer of their own. False if the result is read in any third way.
bool separate_partner(Epilogue& epilogue, const Expr& own, const std::function<bool(const Instruction&)>& is_partner) {
  Program& program = epilogue.program;
  for (Instruction& load : program.instructions) {
    if (load.kind != Instruction::kLoad || load.buffer != epilogue.own_buffer || load.index == own) continue;
    if (!is_partner(load)) return false;
    if (epilogue.partner_buffer == kNone) {
      epilogue.partner_buffer = static_cast<int>(program.buffers.size());
      program.buffers.push_back(program.buffers[epilogue.own_buffer]);
    }
    load.buffer = epilogue.partner_buffer;
  }
  return true;
}

bool fit_halves(Epilogue& epilogue, int64_t n) {
  Expr element = axis(kKeptAxis, epilogue.program.kept);
  Expr first = floor_div(element, n / 2) * n + floor_mod(element, n / 2);
  epilogue.partner = Epilogue::kOtherHalf;
  return n % (2 * kEpilogueLanes) == 0 &&
         separate_partner(epilogue, first, [&](const Instruction& load) { return load.index == first + n / 2; });
}

bool fit_elements(Epilogue& epilogue, int64_t n) {
  const Program& program = epilogue.program;
  return separate_partner(epilogue, EpilogueIndices(program, n).element, [&](const Instruction& load) {
    for (int64_t mirror = kEpilogueLanes; mirror <= kPanelSide && n % (2 * mirror) == 0; mirror *= 2) {
      if (epilogue.sums_rows() || (epilogue.mirror != 0 && epilogue.mirror != mirror)) continue;
      if (!reads_mirrored(program, load, mirror)) continue;
      epilogue.partner = Epilogue::kMirrored;
      epilogue.mirror = mirror;
      // Its elements come from the cache, if the program runs by itself.
      epilogue.cost.bytes -= item_size(load.dtype);
      return true;
    }
    return false;
  });
}

}  // namespace

EpilogueIndices::EpilogueIndices(const Program& program, const Expr& n)
    : element(axis(kKeptAxis, program.kept)), column(floor_mod(element, n)) {
  if (program.reduced != 1)
    element = (floor_div(element, n) * program.reduced + axis(kReducedAxis, program.reduced)) * n + column;
}

std::optional<Epilogue> fit_epilogue(const Launch& launch, const Value& result, int64_t n, const Value& sibling) {
  const Program& given = launch.program;
  bool sums_rows = given.reduced == kSummedRows && !given.rows_are_contiguous && floor_mod(given.kept, n) == 0;
  if ((given.reduced != 1 && !sums_rows) || !launch.can_be_hook() || launch.is_final || !launch.destinations.empty() ||
      !given.faults.empty()) {
    return std::nullopt;
  }
  Epilogue epilogue{given, launch.buffer_of(result)};
  Expr elements = given.kept * given.reduced;
  bool fits = false;
  if (sibling) {
    epilogue.partner = Epilogue::kOtherResult;
    epilogue.partner_buffer = launch.buffer_of(sibling);
    fits = launch.follows(result) && launch.follows(sibling);
  } else if (elements == result.numel()) {
    fits = fit_elements(epilogue, n);
  } else if (!sums_rows && elements * 2 == result.numel()) {
    fits = fit_halves(epilogue, n);
  } else if (!sums_rows && elements == result.numel() * 2 && !given.has(Instruction::kBind)) {
    epilogue.program = fold_halves(given, 2 * n);
    fits = fit_elements(epilogue, n);
  }
  std::optional<EpilogueCost> cost = fits ? cost_of(epilogue.program) : std::nullopt;
  if (!cost) return std::nullopt;
  epilogue.cost = {cost->instructions, cost->bytes + epilogue.cost.bytes};
  return epilogue;
}

}  // namespace fulmen::kernels

#include "codegen/cpu/lanes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "loops/guess.h"
#include "loops/runs.h"
#include "symbolic/polynomial.h"

namespace fulmen::codegen {
namespace {

using loops::Access;
using loops::Instruction;
using loops::Program;
using loops::Schedule;

// These keep a vector's arrays in the first-level cache, and a row's arrays on the stack.
constexpr int64_t kMaxColumnLanes = 256;
constexpr int64_t kMaxSavedBytes = 128 << 10;

// Cheaper values are computed again from inputs that are still in the cache.
constexpr int kMinSavedWork = 10;

constexpr int64_t kMachineLanes = 8;
constexpr int kMostHiddenWork = 8;

// Vectors of scattered loads gain little over single ones, and a loop with hundreds of them compiles for many
// seconds.
constexpr int64_t kMostScatteredLoads = 96;

// The cache lines that a strip of this width reads from stay in the cache until they are used up.
constexpr int64_t kStripLanes = 32;

// Whether some load takes neighbouring elements for neighbouring runs, and distant ones within a run.
bool reads_across_runs(const Program& program) {
  return std::ranges::any_of(program.instructions, [](const Instruction& load) {
    return load.kind == Instruction::kLoad && loops::guess_step(load.index, loops::kKeptAxis) == 1 &&
           loops::guess_step(load.index, loops::kKeptRun) > 1;
  });
}

int64_t largest_divisor(int64_t number, int64_t limit) {
  for (int64_t unit : {2 * kMachineLanes, int64_t{1}}) {
    for (int64_t divisor = std::min(limit, number) / unit * unit; divisor > 0; divisor -= unit) {
      if (number % divisor == 0 && (unit == 1 || number > limit || divisor == number)) return divisor;
    }
  }
  return 1;
}

// The distance along the axis at which a test changes its answer, or a constant that divides it.
int64_t boundary_of(const Expr& test) {
  Expr offset = 0;
  for (const auto& [coefficient, atoms] : collect_indices(test)) offset = atoms == 1 ? coefficient : offset;
  bool is_lower_bound = offset.is_constant() ? offset.value() < 0 : content(offset) > content(offset + 1);
  return content(is_lower_bound ? offset : offset + 1);
}

// A scan or a scatter takes a row's elements one after another, and a little other work is done while it waits.
bool is_light_and_serial(const Program& program) {
  int work = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::kConstant) work += loops::work_of(instruction);
  }
  return (program.has(Instruction::kScan) || program.scatters()) && work <= kMostHiddenWork;
}

std::set<int64_t> candidate_lanes(const Program& program, const char* axis, const Expr& length, int64_t limit) {
  int64_t extent = content(length);
  std::set<int64_t> periods = {extent};
  for (const Expr& period : loops::periods_of(program, axis)) periods.insert(content(period));
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::kTest) periods.insert(boundary_of(instruction.index));
  }
  std::set<int64_t> candidates = {length.is_constant() ? std::min(extent, limit) : limit};
  int64_t common = extent;
  for (int64_t period : periods) {
    common = std::gcd(common, period);
    candidates.insert(largest_divisor(std::gcd(period, extent), limit));
  }
  candidates.insert(largest_divisor(common, limit));
  if (program.has(Instruction::kRange)) candidates.insert(1);
  return candidates;
}

// Cycles for each element, roughly.
double cost_of(const Program& program, const Schedule& schedule, const Expr& extent) {
  double per_element = 0;
  double per_vector = 8;
  double per_lane = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    const loops::Placement& placement = schedule.placements[id];
    const Instruction& instruction = program.instructions[id];
    if (instruction.kind == Instruction::kConstant || instruction.kind == Instruction::kScalar) continue;
    (placement.by_lane ? per_lane : per_vector) += loops::work_of(instruction);
    if (placement.access == Access::kStrided) per_element += 1;
    if (placement.access == Access::kScattered) per_element += 3;
  }
  if (content(extent) % schedule.lanes != 0) per_element += 0.05;
  int64_t turns = schedule.lanes / kMachineLanes + schedule.lanes % kMachineLanes;
  return per_element + (per_vector + per_lane * static_cast<double>(turns)) / static_cast<double>(schedule.lanes);
}

int64_t saved_bytes_per_vector(const Program& program, const Schedule& schedule) {
  int64_t bytes = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (!schedule.placements[id].is_saved || !schedule.placements[id].in_loop) continue;
    bytes += schedule.lanes * item_size(math_type(program.instructions[id].dtype));
  }
  return bytes;
}

}  // namespace

CpuLayout lay_out_for_cpu(const Program& program, SizeClass& sizes) {
  bool along_rows = loops::has_cpu_vectors_along_rows(program);
  bool has_runs = program.run != 0;
  const Expr& extent = has_runs ? program.run : along_rows ? program.reduced : program.kept;
  const char* axis = along_rows ? (has_runs ? loops::kReducedRun : loops::kReducedAxis)
                                : (has_runs ? loops::kKeptRun : loops::kKeptAxis);
  int64_t limit = along_rows || program.reduced == 1 ? kMaxCpuLanes : kMaxColumnLanes;
  bool is_transposing = has_runs && program.reduced == 1 && reads_across_runs(program);
  if (is_transposing) limit = kStripLanes;
  if (along_rows && is_light_and_serial(program)) limit = 1;
  bool cuts_vectors = !(along_rows && program.scans_backward);  // The parts of a vector are taken in ascending order.
  Schedule best;
  double least = 0;
  for (int64_t lanes : candidate_lanes(program, axis, extent, limit)) {
    Schedule schedule = loops::vectorize(program, {along_rows, lanes, cuts_vectors, is_transposing});
    if (!loops::keeps_lanes_together(program, schedule)) continue;
    double cost = cost_of(program, schedule, extent);
    if (!best.placements.empty() && cost >= least) continue;
    best = std::move(schedule);
    least = cost;
  }
  if (program.reduced == 1 &&
      std::ranges::count(best.placements, Access::kScattered, &loops::Placement::access) > kMostScatteredLoads) {
    best = loops::vectorize(program, {along_rows, 1, cuts_vectors, is_transposing});
    least = cost_of(program, best, extent);
  }
  Schedule saving = best;
  loops::plan_stages(program, saving, kMinSavedWork);
  int64_t bytes = saved_bytes_per_vector(program, saving);
  if (bytes == 0) return {saving, 0, least};
  if (int64_t room = kMaxSavedBytes / bytes; sizes.at_most(saving.reduced, room)) {
    return {saving, saving.reduced.is_constant() ? saving.reduced.value() : std::max<int64_t>(room, 1), least};
  }
  loops::plan_stages(program, best, loops::kSaveNothing);
  return {best, 0, least};
}

}  // namespace fulmen::codegen

#include "codegen/cpu/lanes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "symbolic/atom.h"

namespace fulmen::codegen {
namespace {

using fusion::Access;
using fusion::Instruction;
using fusion::Program;
using fusion::Schedule;

// These keep a vector's arrays in the first-level cache, and a row's arrays on the stack.
constexpr int64_t kMaxLanes = 1024;
constexpr int64_t kMaxColumnLanes = 256;
constexpr int64_t kMaxSavedBytes = 128 << 10;

// Cheaper values are computed again from inputs that are still in the cache.
constexpr int kMinSavedWork = 10;

constexpr int64_t kShortRow = 8;
constexpr int64_t kMachineLanes = 8;

// Adds the distances along the axis at which `index` jumps.
void collect_periods(const Expr& index, const char* axis, std::set<int64_t>& periods) {
  for (const Multiple& multiple : index.multiples()) {
    const Atom& atom = *multiple.atom;
    if (atom.kind == Atom::kVariable || !uses(atom.left, axis)) continue;
    periods.insert(atom.right.value());
    collect_periods(atom.left, axis, periods);
  }
}

int64_t largest_divisor(int64_t number, int64_t limit) {
  for (int64_t unit : {2 * kMachineLanes, int64_t{1}}) {
    for (int64_t divisor = std::min(limit, number) / unit * unit; divisor > 0; divisor -= unit) {
      if (number % divisor == 0 && (unit == 1 || number > limit || divisor == number)) return divisor;
    }
  }
  return 1;
}

std::set<int64_t> candidate_lanes(const Program& program, const char* axis, int64_t extent, int64_t limit) {
  std::set<int64_t> periods = {extent};
  for (const Instruction& instruction : program.instructions) {
    collect_periods(instruction.index, axis, periods);
    int64_t constant = instruction.index.constant_part();
    if (instruction.kind == Instruction::kTest) periods.insert(constant < 0 ? -constant : constant + 1);
  }
  std::set<int64_t> candidates = {std::min(extent, limit)};
  int64_t common = extent;
  for (int64_t period : periods) {
    common = std::gcd(common, period);
    candidates.insert(largest_divisor(std::gcd(period, extent), limit));
  }
  candidates.insert(largest_divisor(common, limit));
  return candidates;
}

// Cycles for each element, roughly.
double cost_of(const Program& program, const Schedule& schedule, int64_t extent) {
  double per_element = 0;
  double per_vector = 8;
  double per_leftover = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    const fusion::Placement& placement = schedule.placements[id];
    (placement.by_lane ? per_leftover : per_vector) += 1;
    if (placement.access == Access::kStrided) per_element += 1;
    if (placement.access == Access::kScattered) per_element += 3;
  }
  if (extent % schedule.lanes != 0) per_element += 0.05;
  auto leftovers = static_cast<double>(schedule.lanes % kMachineLanes);
  return per_element + (per_vector + per_leftover * leftovers) / static_cast<double>(schedule.lanes);
}

int64_t saved_bytes(const Program& program, const Schedule& schedule) {
  int64_t bytes = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (!schedule.placements[id].is_saved || !schedule.placements[id].in_loop) continue;
    bytes += schedule.reduced * schedule.lanes * item_size(math_type(program.instructions[id].dtype));
  }
  return bytes;
}

}  // namespace

Schedule schedule_for_cpu(const Program& program) {
  bool is_short = program.reduced < kShortRow && program.kept > program.reduced && program.folded_rows == 1;
  bool along_rows = program.rows_are_contiguous && !is_short;
  int64_t extent = along_rows ? program.reduced : program.kept;
  int64_t limit = along_rows || program.reduced == 1 ? kMaxLanes : kMaxColumnLanes;
  Schedule best;
  double least = 0;
  for (int64_t lanes : candidate_lanes(program, along_rows ? fusion::kReducedAxis : fusion::kKeptAxis, extent, limit)) {
    Schedule schedule = fusion::vectorize(program, {along_rows, lanes});
    double cost = cost_of(program, schedule, extent);
    if (!best.placements.empty() && cost >= least) continue;
    best = std::move(schedule);
    least = cost;
  }
  Schedule saving = best;
  fusion::plan_stages(program, saving, kMinSavedWork);
  if (saved_bytes(program, saving) <= kMaxSavedBytes) return saving;
  fusion::plan_stages(program, best, fusion::kSaveNothing);
  return best;
}

}  // namespace fulmen::codegen

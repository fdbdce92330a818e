#include "codegen/cuda/lanes.h"

#include <algorithm>
#include <numeric>

#include "loops/parameters.h"
#include "ops/prims.h"
#include "symbolic/polynomial.h"

namespace fulmen::codegen {
namespace {

using loops::Access;
using loops::Program;
using loops::Schedule;

constexpr int64_t kMaxLanes = 8;

// Each thread scans its columns by itself, so vectors must leave this many threads.
constexpr int64_t kLeastScanningThreads = 1 << 16;

int64_t widest_lanes(const Program& program) {
  // Separate atomics are cheapest where neighbouring threads have neighbouring elements.
  auto is_separate = [&](const loops::Instruction& store) {
    return store.is_scatter() &&
           !(program.has_vector_atomics && store.op == &prims::kSum && store.dtype == DType::kF32);
  };
  if (std::ranges::any_of(program.instructions, is_separate)) return 1;
  int64_t lanes = std::min(kMaxLanes, kVectorBytes / narrowest_item(program));
  if (program.rows_are_contiguous || !program.has(loops::Instruction::kScan)) return lanes;
  while (lanes > 1 && program.kept.range().high < lanes * kLeastScanningThreads) lanes /= 2;
  return lanes;
}

std::optional<Schedule> with_lanes(const Program& program, int64_t lanes) {
  bool along_rows = program.rows_are_contiguous;
  if (content(along_rows ? program.reduced : program.kept) % lanes != 0) return std::nullopt;
  Schedule schedule = loops::vectorize(program, {along_rows, lanes});
  if (!loops::keeps_lanes_together(program, schedule)) return std::nullopt;
  return schedule;
}

struct Traffic {
  int64_t accesses = 0;    // For each `kMaxLanes` elements. Neighbouring threads cannot share one that is scattered.
  int64_t misaligned = 0;  // How many more it takes because vectors start at odd places.
  bool is_scattered = false;

  int64_t total() const { return accesses + misaligned; }
};

Traffic traffic_of(const Program& program, const Schedule& schedule) {
  Traffic traffic;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (!program.instructions[id].is_access()) continue;
    const loops::Placement& placement = schedule.placements[id];
    bool is_whole = placement.access <= Access::kContiguous;
    traffic.accesses += is_whole ? kMaxLanes / schedule.lanes : kMaxLanes + schedule.lanes;
    traffic.is_scattered |= !is_whole;
    if (placement.access != Access::kContiguous) continue;
    traffic.misaligned += kMaxLanes / std::gcd(content(placement.base), schedule.lanes) - kMaxLanes / schedule.lanes;
  }
  return traffic;
}

Schedule choose_lanes(const Program& program) {
  Schedule best;
  int64_t least = 0;
  for (int64_t lanes = widest_lanes(program); lanes >= 1; lanes /= 2) {
    std::optional<Schedule> schedule = with_lanes(program, lanes);
    if (!schedule) continue;
    Traffic traffic = traffic_of(program, *schedule);
    if (best.placements.empty() || traffic.accesses < least) {
      best = std::move(*schedule);
      least = traffic.accesses;
    }
    if (!traffic.is_scattered) break;
  }
  return best;
}

}  // namespace

int narrowest_item(const Program& program) {
  int size = 8;
  for (const loops::Buffer& buffer : program.buffers) {
    if (!buffer.is_small) size = std::min(size, item_size(buffer.dtype));
  }
  return size;
}

Schedule vectorize_for_cuda(const Program& program, SizeClass& sizes) {
  Schedule plain = choose_lanes(program);
  if (program.parameters.empty()) return plain;
  std::vector<int64_t> units(program.parameters.size(), widest_lanes(program));
  Schedule best = choose_lanes(loops::with_multiples(program, units));
  int64_t least = traffic_of(program, best).total();
  if (least >= traffic_of(program, plain).total()) return plain;
  // Each parameter is asked for no more than the best vectors need of it.
  Expr excess = 0;
  for (size_t position = 0; position < units.size(); ++position) {
    int64_t& unit = units[position];
    int64_t enough = unit;
    for (unit = 1; unit < enough; unit *= 2) {
      std::optional<Schedule> schedule = with_lanes(loops::with_multiples(program, units), best.lanes);
      if (!schedule || traffic_of(program, *schedule).total() > least) continue;
      best = std::move(*schedule);
      break;
    }
    excess = excess + floor_mod(program.parameters[position], unit);
  }
  return sizes.at_most(excess, 0) ? best : plain;
}

}  // namespace fulmen::codegen

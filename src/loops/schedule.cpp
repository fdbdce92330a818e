#include "loops/schedule.h"

#include <algorithm>
#include <set>

#include "loops/graph.h"
#include "symbolic/atom.h"

namespace fulmen::loops {
namespace {

void classify(Placement& placement, const Expr& lane, bool has_varying_input) {
  for (const auto& [factor, atom] : placement.index.multiples()) {
    if (atom->name == kLane) placement.stride = factor;
  }
  placement.base = placement.index - lane * placement.stride;
  if (has_varying_input || uses(placement.base, kLane)) {
    placement.access = Access::kScattered;
  } else if (placement.stride != 0) {
    placement.access = placement.stride == 1 ? Access::kContiguous : Access::kStrided;
  }
}

// Makes a test uniform, if it has a symbolic boundary that the lanes cross one by one.
void cut_at_test(Expr& test, const Expr& lane, Schedule& schedule) {
  for (int64_t stride : {1, -1}) {
    Expr base = test - lane * stride;
    if (!has_symbols(base) || uses(base, kLane)) continue;
    Expr cut = stride == 1 ? 0 - base : base + 1;
    if (std::ranges::count(schedule.cuts, cut) == 0) schedule.cuts.push_back(cut);
    test = base + axis(kFirstLane, schedule.lanes) * stride;
    return;
  }
}

bool has_effect(const Instruction& instruction) {
  return instruction.kind == Instruction::kStore || instruction.kind == Instruction::kFold ||
         instruction.kind == Instruction::kCheck;
}

class StagePlanner {
 public:
  StagePlanner(const Program& program, Schedule& schedule, int min_saved_work)
      : program_(program),
        placements_(schedule.placements),
        min_saved_work_(min_saved_work),
        live_(live_instructions(program)),
        was_computed_(live_.size()) {
    for (const Instruction& instruction : program.instructions) {
      int64_t work = work_of(instruction);
      for (int input : instruction.inputs()) work += placements_[input].in_loop ? work_[input] : 0;
      work_.push_back(static_cast<int>(std::min<int64_t>(work, kSaveNothing - 1)));
    }
  }

  Stage plan(int stage) {
    std::set<int> once;
    std::set<int> loop;
    for (int id = 0; id < static_cast<int>(live_.size()); ++id) {
      const Instruction& instruction = program_.instructions[id];
      const Placement& placement = placements_[id];
      bool is_reduction = instruction.kind == Instruction::kReduce;
      if (!live_[id] || placement.stage != stage + (is_reduction ? 1 : 0)) continue;
      if (is_reduction || (placement.in_loop && has_effect(instruction))) {
        compute_in_loop(id, loop);
      } else if (!placement.in_loop) {
        once.insert(id);
      }
    }
    for (int id : loop) was_computed_[id] = true;
    return {section(once), section(loop)};
  }

 private:
  void compute_in_loop(int id, std::set<int>& loop) const {
    if (!loop.insert(id).second) return;
    for (int input : program_.instructions[id].inputs()) {
      bool is_restored = was_computed_[input] && placements_[input].by_lane && work_[input] >= min_saved_work_;
      if (placements_[input].in_loop && !is_restored) compute_in_loop(input, loop);
    }
  }

  Section section(const std::set<int>& instructions) {
    std::set<int> restored;
    for (int id : instructions) {
      for (int input : program_.instructions[id].inputs()) {
        if (!placements_[input].by_lane || instructions.contains(input)) continue;
        placements_[input].is_saved = true;
        restored.insert(input);
      }
    }
    return {{instructions.begin(), instructions.end()}, {restored.begin(), restored.end()}};
  }

  const Program& program_;
  std::vector<Placement>& placements_;
  int min_saved_work_;
  std::vector<bool> live_, was_computed_;
  std::vector<int> work_;
};

}  // namespace

int work_of(const Instruction& instruction) { return instruction.op != nullptr ? work_of(*instruction.op) : 1; }

std::vector<bool> live_instructions(const Program& program) {
  std::vector<bool> live(program.instructions.size());
  for (size_t id = live.size(); id-- > 0;) {
    if (!live[id] && !has_effect(program.instructions[id])) continue;
    live[id] = true;
    for (int input : program.instructions[id].inputs()) live[input] = true;
  }
  return live;
}

Schedule vectorize(const Program& program, Vectorization vectorization) {
  Schedule schedule{vectorization, program.kept, program.reduced};
  const char* name = schedule.along_rows ? kReducedAxis : kKeptAxis;
  const char* run_name = schedule.along_rows ? kReducedRun : kKeptRun;
  Expr& extent = schedule.along_rows ? schedule.reduced : schedule.kept;
  bool has_runs = program.run != 0;
  Expr run = has_runs ? program.run : extent;
  Expr run_vectors = divide_up(run, schedule.lanes);
  Expr runs = has_runs ? floor_div(extent, run) : 1;
  extent = runs * run_vectors;
  Expr vector = axis(name, extent);
  Expr lane = axis(kLane, schedule.lanes);
  Expr run_number = 0;
  if (has_runs) {
    run_number = schedule.goes_in_strips ? floor_mod(vector, runs) : floor_div(vector, run_vectors);
    vector = schedule.goes_in_strips ? floor_div(vector, runs) : floor_mod(vector, run_vectors);
  }
  schedule.remaining = run - vector * schedule.lanes;
  Expr in_vectors = vector * schedule.lanes + lane;
  auto replace = [&](const Expr& variable) {
    const std::string& found = as_atom(variable)->name;
    return found == (has_runs ? run_name : name) ? in_vectors : found == name ? run_number : variable;
  };

  std::vector<bool> in_loop = runs_in_loop(program);
  int ranges = 0;
  for (const Instruction& instruction : program.instructions) {
    Placement placement{.index = substitute(instruction.index, replace),
                        .in_loop = in_loop[schedule.placements.size()]};
    if (instruction.kind == Instruction::kTest && uses(placement.index, kLane)) {
      // Division keeps the sign, and drops the lane if the boundary falls between vectors.
      if (Expr coarse = floor_div(placement.index, schedule.lanes); !uses(coarse, kLane)) {
        placement.index = coarse;
      } else if (schedule.cuts_vectors && instruction.variables.empty() && placement.in_loop == schedule.along_rows) {
        cut_at_test(placement.index, lane, schedule);
      }
    }
    auto varies = [&](int input) { return input != kNone && schedule.placements[input].by_lane; };
    classify(placement, lane, varies(instruction.mask) || std::ranges::any_of(instruction.variables, varies));
    placement.by_lane = placement.access != Access::kUniform || std::ranges::any_of(instruction.operands, varies);
    for (int input : instruction.inputs())
      placement.stage = std::max(placement.stage, schedule.placements[input].stage);
    if (instruction.kind == Instruction::kReduce) {
      ++placement.stage;
      placement.by_lane = !schedule.along_rows;
    }
    placement.by_lane |= instruction.kind == Instruction::kScan || instruction.is_scatter();
    // Each range gets a loop of its own. Nothing in one waits for a reduction.
    if (instruction.kind == Instruction::kRange) placement.stage = ranges++;
    schedule.placements.push_back(std::move(placement));
  }
  return schedule;
}

bool keeps_lanes_together(const Program& program, const Schedule& schedule) {
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (program.instructions[id].kind == Instruction::kRange && schedule.placements[id].by_lane) return false;
  }
  return true;
}

void plan_stages(const Program& program, Schedule& schedule, int min_saved_work) {
  StagePlanner planner(program, schedule, min_saved_work);
  int last = 0;
  for (const Placement& placement : schedule.placements) last = std::max(last, placement.stage);
  for (int stage = 0; stage <= last; ++stage) schedule.stages.push_back(planner.plan(stage));
}

}  // namespace fulmen::loops

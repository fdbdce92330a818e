#include "codegen/cuda/layout.h"

#include <algorithm>
#include <bit>

#include "fusion/graph.h"

namespace fulmen::codegen {
namespace {

using fusion::Access;
using fusion::divide_up;
using fusion::Instruction;
using fusion::Program;
using fusion::Schedule;

constexpr int64_t kWarp = 32;
constexpr int64_t kBlock = 256;
constexpr int64_t kMaxBlock = 1024;
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kMaxLanes = 8;

// About half of the threads that a large GPU holds.
constexpr int64_t kBusyThreads = 1 << 17;

// Elements of a row that one thread handles: by preference, and at most if they are to stay in registers.
constexpr int64_t kPreferredElements = 16;
constexpr int64_t kMaxHeldElements = 32;

constexpr int64_t kMaxRepeats = 4;
constexpr int64_t kHeavyWorkPerByte = 4;
constexpr int64_t kMaxRepeatedWork = 64;  // Beyond this, repeating only lengthens the compilation.

int64_t next_power_of_two(int64_t number) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(number))); }

bool is_access(const Instruction& instruction) {
  return instruction.kind == Instruction::kLoad || instruction.kind == Instruction::kStore;
}

int narrowest_item(const Program& program) {
  int size = 8;
  for (const fusion::Buffer& buffer : program.buffers) {
    if (buffer.span * 8 >= program.kept * program.reduced) size = std::min(size, item_size(buffer.dtype));
  }
  return size;
}

// The widest vectors that do not turn contiguous accesses into scattered ones.
Schedule choose_lanes(const Program& program) {
  bool along_rows = program.rows_are_contiguous;
  int64_t extent = along_rows ? program.reduced : program.kept;
  Schedule best;
  int64_t least = 0;
  for (int64_t lanes = std::min(kMaxLanes, kVectorBytes / narrowest_item(program)); lanes >= 1; lanes /= 2) {
    if (extent % lanes != 0) continue;
    Schedule schedule = fusion::vectorize(program, {along_rows, lanes});
    // In accesses for each `kMaxLanes` elements. Neighbouring threads cannot share one that is scattered.
    int64_t cost = 0;
    bool is_perfect = true;
    for (size_t id = 0; id < program.instructions.size(); ++id) {
      if (!is_access(program.instructions[id])) continue;
      bool is_whole = schedule.placements[id].access <= Access::kContiguous;
      cost += is_whole ? kMaxLanes / lanes : kMaxLanes + lanes;
      is_perfect &= is_whole;
    }
    if (best.placements.empty() || cost < least) {
      best = std::move(schedule);
      least = cost;
    }
    if (is_perfect) break;
  }
  return best;
}

void lay_out_rows(const Program& program, CudaLayout& layout) {
  const Schedule& schedule = layout.schedule;
  int64_t tasks = program.kept / program.folded_rows;
  int64_t steps =
      std::clamp<int64_t>(tasks * schedule.reduced / (2 * kBusyThreads), 1, kPreferredElements / schedule.lanes);
  int64_t threads = divide_up(schedule.reduced, steps);
  // A row that one warp can hold needs no barriers.
  if (steps > 1 && program.reduced <= kWarp * kMaxHeldElements) threads = std::min(threads, kWarp);
  // With many rows, smaller blocks overlap one row's barriers with another's loads.
  bool needs_full_block =
      program.reduced > kMaxBlock / 2 * kMaxHeldElements && program.reduced <= kMaxBlock * kMaxHeldElements;
  if (tasks * kMaxBlock > 4 * kBusyThreads && !needs_full_block) threads = std::min(threads, kMaxBlock / 2);
  layout.row_threads =
      threads <= kWarp ? next_power_of_two(threads) : std::min(kMaxBlock, divide_up(threads, kWarp) * kWarp);
  if (layout.row_threads <= kWarp) {
    layout.block_rows =
        std::clamp(next_power_of_two(tasks), kWarp / layout.row_threads, kBlock / 2 / layout.row_threads);
  }
  layout.blocks = divide_up(tasks, layout.block_rows);
}

// A thread takes several vectors to keep the memory busy, if they are narrow or it computes for long on each.
int64_t count_repeats(const Program& program, const Schedule& schedule) {
  int64_t work = 0;
  int64_t bytes = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    const Instruction& instruction = program.instructions[id];
    if (schedule.lanes > 1 && !schedule.placements[id].by_lane) continue;
    if (instruction.op != nullptr) work += fusion::work_of(*instruction.op);
    if (is_access(instruction)) bytes += item_size(instruction.dtype);
  }
  if (work >= kHeavyWorkPerByte * bytes && work <= kMaxRepeatedWork) return kMaxRepeats;
  return std::clamp<int64_t>(kVectorBytes / (schedule.lanes * narrowest_item(program)), 1, kMaxRepeats);
}

void lay_out_columns(const Program& program, CudaLayout& layout) {
  const Schedule& schedule = layout.schedule;
  // Eight vectors side by side fill a cache line.
  int64_t min_rows = std::min<int64_t>(8, next_power_of_two(schedule.kept));
  while (schedule.kept * layout.row_threads < kBusyThreads && layout.row_threads * 4 <= schedule.reduced &&
         layout.row_threads * min_rows < 2 * kBlock) {
    layout.row_threads *= 2;
  }
  layout.block_rows = std::max(min_rows, std::min(next_power_of_two(schedule.kept), kBlock / layout.row_threads));
  if (program.reduced == 1 && schedule.kept >= 4 * kBusyThreads) layout.repeats = count_repeats(program, schedule);
  layout.blocks = divide_up(schedule.kept, layout.block_rows * layout.repeats);
}

}  // namespace

CudaLayout lay_out(const Program& program) {
  CudaLayout layout{.schedule = choose_lanes(program), .threads_along_rows = program.rows_are_contiguous};
  layout.threads_along_rows ? lay_out_rows(program, layout) : lay_out_columns(program, layout);
  layout.steps = divide_up(layout.schedule.reduced, layout.row_threads);
  layout.is_unrolled = layout.steps * layout.schedule.lanes <= kMaxHeldElements;
  fusion::plan_stages(program, layout.schedule, layout.is_unrolled ? 0 : fusion::kSaveNothing);
  return layout;
}

}  // namespace fulmen::codegen

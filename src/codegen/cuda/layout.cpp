#include "codegen/cuda/layout.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "codegen/cuda/lanes.h"
#include "loops/graph.h"

namespace fulmen::codegen {
namespace {

using loops::divide_up;
using loops::Instruction;
using loops::Program;
using loops::Schedule;

constexpr int64_t kWarp = 32;
constexpr int64_t kBlock = 256;
constexpr int64_t kMaxBlock = 1024;

// So many vectors side by side fill a cache line.
constexpr int64_t kVectorsOfLine = 8;

// About half of the threads that a large GPU holds.
constexpr int64_t kBusyThreads = 1 << 17;

// Elements of a row that one thread handles: by preference, and at most if they are to stay in registers.
constexpr int64_t kPreferredElements = 16;
constexpr int64_t kMaxHeldElements = 32;

constexpr int64_t kMostRowsAtOnce = 4;
constexpr int64_t kMostSharedTotals = 5 << 10;  // Shared memory holds this many, even as doubles.

constexpr int64_t kMaxRepeats = 4;
constexpr int64_t kHeavyWorkPerByte = 4;
constexpr int64_t kMaxRepeatedWork = 64;  // Beyond this, repeating only lengthens the compilation.

// Rows of a symbolic length are laid out for the first of these that they do not exceed, or else for a power of two.
constexpr int64_t kShortRow = 128;
constexpr int64_t kMediumRow = 512;

// With fewer columns, or longer ones, a thread for each would leave the memory waiting.
constexpr int64_t kFewScannedColumns = 8191;
constexpr int64_t kShortScannedColumn = 31;

// Small blocks spread few threads over more multiprocessors, and wait less for the longest of their segments.
constexpr int64_t kSerialBlock = 128;

// Aiming for more, ptxas saves registers by making the loads of successive steps wait for each other.
constexpr int64_t kResidentSerialBlocks = 4;

// Stands for a symbolic extent in the class that has no upper bound.
constexpr int64_t kVeryMany = int64_t{1} << 24;

int64_t next_power_of_two(int64_t number) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(number))); }

// The lengths of the rows in its class.
Range classify_row(const Expr& length, SizeClass& sizes) {
  if (length.is_constant()) return length.range();
  Range lengths{1, kShortRow};
  while (!sizes.at_most(length, lengths.high)) {
    if (lengths.high >= kMaxBlock * kMaxHeldElements) return {lengths.high + 1, kVeryMany};
    lengths = {lengths.high + 1, std::max(2 * lengths.high, kMediumRow)};
  }
  return lengths;
}

// A number of rows that stands for its class: enough to give each thread several vectors, or too few.
int64_t classify_tasks(const Expr& tasks, int64_t vectors, SizeClass& sizes) {
  if (tasks.is_constant()) return tasks.value();
  int64_t few = std::max(4 * kBusyThreads / vectors - 1, 4 * kBusyThreads / kMaxBlock);
  return sizes.at_most(tasks, few) ? std::max<int64_t>(2 * kBusyThreads / vectors, 1) : kVeryMany;
}

// A row is worth holding in registers only if something is stored for each of its elements.
bool stores_rows(const Program& program) {
  std::vector<bool> is_in_loop = loops::runs_in_loop(program);
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    Instruction::Kind kind = program.instructions[id].kind;
    if (is_in_loop[id] && (kind == Instruction::kStore || kind == Instruction::kFold)) return true;
  }
  return false;
}

// A fold's rows would otherwise run one after another, and few folds would leave the memory waiting.
void share_folds(const Program& program, int64_t length, int64_t folds, CudaLayout& layout) {
  if (floor_mod(program.kept, program.folded_rows) != 0) return;
  auto can_take = [&](int64_t rows) {
    return program.folded_rows % rows == 0 && rows * layout.row_threads <= kMaxBlock / 2 &&
           rows * length <= kMostSharedTotals;
  };
  int64_t rows = 1;
  for (int64_t more = 2; folds * rows * layout.row_threads < kBusyThreads && more <= kMostRowsAtOnce; ++more) {
    if (can_take(more)) rows = more;
  }
  if (rows == 1) return;
  layout.block_rows = rows;
  layout.shares_folds = true;
  layout.blocks = floor_div(program.kept, program.folded_rows);
}

void lay_out_rows(const Program& program, SizeClass& sizes, CudaLayout& layout) {
  const Schedule& schedule = layout.schedule;
  auto [shortest, length] = classify_row(program.reduced, sizes);
  int64_t vectors = length / schedule.lanes;
  Expr all_tasks = divide_up(program.kept, program.folded_rows);
  // Short rows of varying length have classes enough without another for their number.
  bool is_short = !program.reduced.is_constant() && !all_tasks.is_constant() && length <= kMediumRow;
  int64_t tasks = is_short ? kVeryMany : classify_tasks(all_tasks, vectors, sizes);
  int64_t steps = std::clamp<int64_t>(tasks * vectors / (2 * kBusyThreads), 1, kPreferredElements / schedule.lanes);
  int64_t threads = divide_up(vectors, steps);
  // A row that one warp can hold needs no barriers.
  if (steps > 1 && length <= kWarp * kMaxHeldElements) threads = std::min(threads, kWarp);
  // With many rows, smaller blocks overlap one row's barriers with another's loads.
  bool needs_full_block =
      length > kMaxBlock / 2 * kMaxHeldElements && length <= kMaxBlock * kMaxHeldElements && stores_rows(program);
  if (tasks * kMaxBlock > 4 * kBusyThreads && !needs_full_block) threads = std::min(threads, kMaxBlock / 2);
  // The threads of a warp must take the same number of turns, and the last fold may be short.
  if (floor_mod(program.kept, program.folded_rows) != 0) threads = std::max(threads, kWarp);
  layout.row_threads =
      threads <= kWarp ? next_power_of_two(threads) : std::min(kMaxBlock, divide_up(threads, kWarp) * kWarp);
  if (layout.row_threads <= kWarp) {
    layout.block_rows =
        std::clamp(next_power_of_two(tasks), kWarp / layout.row_threads, kBlock / 2 / layout.row_threads);
  }
  layout.blocks = divide_up(all_tasks, layout.block_rows);
  if (layout.row_threads >= kWarp && program.folded_rows > 1) share_folds(program, length, tasks, layout);
  layout.steps = divide_up(vectors, layout.row_threads);
  if (!program.reduced.is_constant()) layout.whole_steps = shortest / schedule.lanes / layout.row_threads;
}

// A thread takes several vectors to keep the memory busy, if they are narrow or it computes for long on each.
int64_t count_repeats(const Program& program, const Schedule& schedule) {
  int64_t work = 0;
  int64_t bytes = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    const Instruction& instruction = program.instructions[id];
    if (schedule.lanes > 1 && !schedule.placements[id].by_lane) continue;
    if (instruction.op != nullptr) work += loops::work_of(*instruction.op);
    if (instruction.is_access()) bytes += item_size(instruction.dtype);
  }
  if (work >= kHeavyWorkPerByte * bytes && work <= kMaxRepeatedWork) return kMaxRepeats;
  return std::clamp<int64_t>(kVectorBytes / (schedule.lanes * narrowest_item(program)), 1, kMaxRepeats);
}

// A number of vectors that stands for its class, in which the others are within a factor of four.
int64_t classify_columns(const Expr& vectors, SizeClass& sizes) {
  if (vectors.is_constant()) return vectors.value();
  int64_t typical = kBusyThreads;
  while (typical > kBusyThreads / 64 && sizes.at_most(vectors, typical / 2)) typical /= 4;
  return typical;
}

void lay_out_columns(const Program& program, SizeClass& sizes, CudaLayout& layout) {
  const Schedule& schedule = layout.schedule;
  bool is_pointwise = program.reduced == 1;
  int64_t kept = is_pointwise && !schedule.kept.is_constant() ? kVeryMany : classify_columns(schedule.kept, sizes);
  int64_t length = schedule.reduced.is_constant() ? schedule.reduced.value() : kVeryMany;
  int64_t min_rows = std::min(kVectorsOfLine, next_power_of_two(kept));
  while (kept * layout.row_threads < kBusyThreads && layout.row_threads * 4 <= length &&
         layout.row_threads * min_rows < 2 * kBlock) {
    layout.row_threads *= 2;
  }
  layout.block_rows = std::max(min_rows, std::min(next_power_of_two(kept), kBlock / layout.row_threads));
  int64_t repeats = is_pointwise ? count_repeats(program, schedule) : 1;
  if (repeats > 1 && !sizes.at_most(schedule.kept, 4 * kBusyThreads - 1)) layout.repeats = repeats;
  layout.blocks = divide_up(schedule.kept, layout.block_rows * layout.repeats);
  layout.steps = divide_up(length, layout.row_threads);
}

// Each thread goes through its columns by itself.
void lay_out_serial_columns(const Program& program, CudaLayout& layout) {
  const Schedule& schedule = layout.schedule;
  layout.block_rows = kSerialBlock;
  layout.resident_blocks = kResidentSerialBlocks;
  layout.blocks = divide_up(schedule.kept, layout.block_rows);
  layout.steps =
      schedule.reduced.is_constant() && !program.has(Instruction::kRange) ? schedule.reduced.value() : kVeryMany;
}

}  // namespace

void spread_scan(Program& program, SizeClass& sizes) {
  if (program.rows_are_contiguous || !program.has(Instruction::kScan)) return;
  program.rows_are_contiguous =
      sizes.at_most(program.kept, kFewScannedColumns) && !sizes.at_most(program.reduced, kShortScannedColumn);
}

CudaLayout lay_out(const Program& program, SizeClass& sizes) {
  CudaLayout layout{.schedule = vectorize_for_cuda(program, sizes), .threads_along_rows = program.rows_are_contiguous};
  if (layout.threads_along_rows) {
    lay_out_rows(program, sizes, layout);
  } else if (program.has(Instruction::kScan) || program.has(Instruction::kRange)) {
    lay_out_serial_columns(program, layout);
  } else {
    lay_out_columns(program, sizes, layout);
  }
  layout.is_unrolled = layout.steps * layout.schedule.lanes <= kMaxHeldElements;
  loops::plan_stages(program, layout.schedule, layout.is_unrolled ? 0 : loops::kSaveNothing);
  return layout;
}

CudaLayout lay_out_embedded(const Program& program, loops::Schedule schedule, int64_t threads) {
  CudaLayout layout{.schedule = std::move(schedule), .threads_along_rows = program.rows_are_contiguous};
  int64_t vectors = layout.schedule.reduced.value();
  if (layout.threads_along_rows) {
    layout.row_threads = vectors <= kWarp ? next_power_of_two(vectors) : threads;
  } else {
    while (layout.row_threads * 4 <= vectors && layout.row_threads * kVectorsOfLine < threads) layout.row_threads *= 2;
  }
  layout.block_rows = threads / layout.row_threads;
  layout.blocks = divide_up(layout.schedule.kept, layout.block_rows);
  layout.steps = divide_up(vectors, layout.row_threads);
  layout.is_unrolled = layout.steps * layout.schedule.lanes <= kMaxHeldElements;
  loops::plan_stages(program, layout.schedule, layout.is_unrolled ? 0 : loops::kSaveNothing);
  return layout;
}

}  // namespace fulmen::codegen

#include "codegen/cuda/emit.h"

#include <algorithm>
#include <utility>

#include "codegen/cuda/embedded_loops.h"
#include "codegen/cuda/exp_sum.h"
#include "codegen/cuda/layout.h"
#include "codegen/formats.h"
#include "codegen/kernel_name.h"
#include "codegen/scalar.h"
#include "codegen/writer.h"
#include "loops/program_builder.h"
#include "ops/prims.h"

namespace fulmen::codegen {
namespace {

using loops::Instruction;
using loops::kNone;
using loops::value_name;

constexpr int64_t kMaxAlignment = 16;

// The elements of a segment whose loads are in flight together.
constexpr int64_t kSegmentBatch = 4;

// `x` is a thread's place among those that share a row, and `y` says which of the block's rows that is.
// Threads beyond the last row repeat it: they store the same values again, and reach every barrier.
//
// Some loops have *spare turns*, which repeat the last element and have no effect. In a scan they let every thread of a
// row take part in each step, and in a segment they fill a batch of loads.
class CudaWriter final : public Writer {
 public:
  CudaWriter(const loops::Program& program, const CudaLayout& layout, bool has_aligned_arguments)
      : Writer(program, layout.schedule),
        layout_(layout),
        has_aligned_arguments_(has_aligned_arguments),
        alignments_(program.buffers.size(), 1) {}

  void write(CudaSource& source) {
    declare_thread();
    program_.folded_rows == 1 ? write_rows() : write_folded_rows();
    finish(head(), passed);
    source.prelude = cat(prelude("cuda"), prelude("common"), formats_prelude(program_),
                         program_.has(Instruction::kScan) ? prelude("cuda_scan") : "",
                         program_.scatters() ? prelude("cuda_atomics") : "");
    source.kernel = text_;
    source.indices = indices_;
    source.tasks = layout_.blocks;
    source.name = kernel_name(program_);
    source.threads = layout_.threads();
    source.alignments = alignments_;
  }

  EmbeddedText write_embedded(const Surroundings& surroundings, Indices& indices) {
    surroundings_ = surroundings;
    indices_ = indices;
    if (surroundings.block.empty()) {
      write_row();
    } else {
      declare_thread();
      write_rows();
    }
    indices = indices_;
    return {text_, alignments_};
  }

 private:
  static std::string passed(int position) { return cat("number", position); }

  std::string head() const {
    std::vector<std::string> parameters;
    for (const loops::Buffer& buffer : program_.buffers) {
      parameters.push_back(
          cat(buffer.is_result ? "" : "const ", memory_type(buffer.dtype), "* __restrict__ b", parameters.size()));
    }
    for (int position = 0; position < indices_.count_passed(); ++position)
      parameters.push_back("i64 " + passed(position));
    std::string resident = layout_.resident_blocks > 0 ? cat(", ", layout_.resident_blocks) : "";
    return cat("extern \"C\" __global__ void __launch_bounds__(", layout_.threads(), resident, ")\n",
               kernel_name(program_), "(", join(parameters), ")");
  }

  void declare_thread() {
    int64_t inner = layout_.threads_along_rows ? layout_.row_threads : layout_.block_rows;
    int64_t outer = layout_.threads() / inner;
    line("const i32 ", layout_.threads_along_rows ? "x" : "y", " = threadIdx.x % ", inner, ";");
    line("const i32 ", layout_.threads_along_rows ? "y" : "x", " = ", outer == 1 ? "0" : cat("threadIdx.x / ", inner),
         ";");
    if (layout_.row_threads == 1 || surroundings_.has_scratch) return;
    line("__shared__ u64 scratch[", layout_.threads_along_rows ? 32 : layout_.threads() * schedule_.lanes, "];");
  }

  void declare_task(const char* name, const std::string& turn, const Expr& tasks) {
    std::string task = cat(turn, " * ", layout_.block_rows, " + y");
    bool has_spare_threads = layout_.blocks * layout_.repeats * layout_.block_rows != tasks;
    if (has_spare_threads && updates_in_place()) {
      line("if (", task, " >= (", index_type(), ")(", index_text(tasks), ")) return;");
    } else if (has_spare_threads) {
      task = cat("min(", task, ", (", index_type(), ")(", index_text(tasks - 1), "))");
    }
    line("const ", index_type(), " ", name, " = ", task, ";");
  }

  // Such a kernel is pointwise, and would be wrong if spare threads repeated the last task.
  bool updates_in_place() const {
    return program_.scatters() || std::ranges::any_of(program_.instructions, [&](const Instruction& load) {
             return load.kind == Instruction::kLoad && program_.buffers[load.buffer].is_result;
           });
  }

  void write_rows() {
    std::string block = cat("(", index_type(), ")", surroundings_.block);
    if (layout_.repeats == 1) {
      declare_task("i", block, schedule_.kept);
      return write_row();
    }
    open_unrolled("repeat", layout_.repeats);
    declare_task("i", cat("(", block, " * ", layout_.repeats, " + repeat)"), schedule_.kept);
    write_row();
    close();
  }

  void write_folded_rows() {
    int64_t rows = program_.folded_rows;
    if (layout_.shares_folds) {
      line("const ", index_type(), " task = blockIdx.x;");
    } else {
      declare_task("task", cat("(", index_type(), ")blockIdx.x"), loops::divide_up(program_.kept, rows));
    }
    for (int id : folds()) declare_totals(id, layout_.steps * schedule_.lanes);
    line("#pragma unroll 1");
    layout_.shares_folds ? open_folded_rows("y", layout_.block_rows) : open_folded_rows();
    write_row();
    close();
    if (layout_.shares_folds) combine_folds();
    line("const ", index_type(), " i = task * ", rows, ";");
    open_steps();
    for (int id : folds()) {
      before_lanes_of_access(id);
      open_lanes();
      write_store(id, row_slot(id));
      close();
      finish_store(id);
    }
    close();
  }

  // Only the first row of threads goes on.
  void combine_folds() {
    int widest = 0;
    for (int id : folds()) widest = std::max(widest, item_size(math_type(instruction(id).dtype)));
    int64_t bytes = (layout_.threads() - layout_.row_threads) * layout_.steps * schedule_.lanes * widest;
    line("__shared__ u64 totals[", loops::divide_up(bytes, int64_t{8}), "];");
    for (int id : folds()) {
      line("fm_into_first_row<", layout_.row_threads, ", ", layout_.block_rows, ">(a", id, ", totals, ",
           combiner_text(instruction(id)), ");");
    }
    line("if (y > 0) return;");
  }

  void write_row() {
    declare_scans();
    for (const loops::Stage& stage : schedule_.stages) {
      declare_saved(stage.once, 1);
      write_section(stage.once);
      if (!stage.loop.instructions.empty()) write_loop(stage.loop);
    }
  }

  void write_loop(const loops::Section& loop) {
    std::vector<int> reductions = of_kind(loop, Instruction::kReduce);
    declare_saved(loop, layout_.steps);
    for (int id : reductions) declare_totals(id, schedule_.along_rows ? 1 : schedule_.lanes);
    start_scans(loop);
    if (std::vector<int> ranges = of_kind(loop, Instruction::kRange); !ranges.empty()) {
      write_segment(loop, instruction(ranges[0]));
    } else {
      bool is_shared_scan = layout_.row_threads > 1 && !of_kind(loop, Instruction::kScan).empty();
      is_shared_scan ? open_steps_of_scan() : open_steps();
      write_section(loop);
      close();
    }
    has_spare_turns_ = false;
    for (int id : reductions) write_total(id);
  }

  // A bad index is reported after the loop, since a call within it would make each load wait for the one before.
  void write_segment(const loops::Section& loop, const Instruction& range) {
    int64_t batch = range.number == 1 ? 1 : kSegmentBatch;
    bool has_checks = !of_kind(loop, Instruction::kCheck).empty();
    if (has_checks) line("bool ", fault_flag_ = cat("has_failed", passes_++), " = false;");
    line("#pragma unroll 1");
    open("for (", index_type(), " start = ", value_name(range.operands[0]), ", end = ", value_name(range.operands[1]),
         "; start < end; start += ", batch, ")");
    open_unrolled("k", batch);
    line("const bool is_spare = k > 0 && start + k >= end;");
    line("const ", index_type(), " j = is_spare ? end - 1 : start + k;");
    has_spare_turns_ = true;
    write_section(loop);
    close();
    close();
    if (has_checks) line("if (", std::exchange(fault_flag_, ""), ") fm_fail_index();");
  }

  void write_total(int id) {
    const Instruction& reduction = instruction(id);
    if (reduction.op == &kExpSum) {
      line("const float ", value_name(id), " = a", id, ".total<", layout_.row_threads, ">(scratch);");
    } else if (schedule_.along_rows) {
      std::string total = layout_.row_threads == 1 ? cat("a", id, "[0]")
                                                   : cat("fm_across_row<", layout_.row_threads, ">(a", id,
                                                         "[0], scratch, ", combiner_text(reduction), ")");
      line("const ", value_type(reduction.dtype), " ", value_name(id), " = ", total, ";");
    } else if (layout_.row_threads > 1) {
      line("fm_across_column<", layout_.row_threads, ", ", layout_.block_rows, ">(a", id, ", scratch, ",
           combiner_text(reduction), ");");
    }
  }

  void declare_totals(int id, int64_t count) {
    if (instruction(id).op == &kExpSum) return line("fm_exp_sum<", schedule_.lanes, "> a", id, ";");
    line(value_type(instruction(id).dtype), " a", id, "[", count, "];");
    line("#pragma unroll");
    line("for (i32 l = 0; l < ", count, "; ++l) a", id, "[l] = ", identity_text(instruction(id)), ";");
  }

  void open_unrolled(const char* counter, int64_t count) {
    line("#pragma unroll");
    open("for (", index_type(), " ", counter, " = 0; ", counter, " < ", count, "; ++", counter, ")");
  }

  void open_steps() {
    if (layout_.is_unrolled || program_.folded_rows > 1) {
      open_unrolled("k", layout_.steps);
      declare_position(cat("k * ", layout_.row_threads, " + x"), program_.scans_backward);
      if (schedule_.reduced != layout_.steps * layout_.row_threads) {
        line("if (", layout_.whole_steps > 0 ? cat("k >= ", layout_.whole_steps, " && ") : "",
             program_.scans_backward ? "j < 0" : "j >= " + index_text(schedule_.reduced), ") break;");
      }
      return;
    }
    bool scans = program_.has(Instruction::kScan);
    line("#pragma unroll ", schedule_.lanes >= 4 && !scans ? 4 : 8);
    open("for (", index_type(), " k = x; k < ", index_text(schedule_.reduced), "; k += ", layout_.row_threads, ")");
    // Each pass starts where the last one ended, since that part of the row is still in the cache.
    declare_position("k", scans ? program_.scans_backward : passes_++ % 2 != 0);
  }

  // All the threads of a row take the same number of turns.
  void open_steps_of_scan() {
    std::string end = index_text(schedule_.reduced);
    std::string first = layout_.is_unrolled ? cat("k * ", layout_.row_threads) : "k";
    if (layout_.is_unrolled) {
      open_unrolled("k", layout_.steps);
      if (!schedule_.reduced.is_constant()) line("if (", first, " >= ", end, ") break;");
    } else {
      line("#pragma unroll 2");
      open("for (", index_type(), " k = 0; k < ", end, "; k += ", layout_.row_threads, ")");
    }
    has_spare_turns_ = floor_mod(schedule_.reduced, layout_.row_threads) != 0;
    std::string turn = first + " + x";
    if (has_spare_turns_) {
      line("const bool is_spare = ", turn, " >= ", end, ";");
      turn = cat("is_spare ? ", index_text(schedule_.reduced - 1), " : ", turn);
    }
    declare_position(turn, program_.scans_backward);
  }

  void declare_position(const std::string& turn, bool is_from_end) {
    line("const ", index_type(),
         " j = ", is_from_end ? cat(index_text(schedule_.reduced - 1), " - (", turn, ")") : turn, ";");
  }

  bool is_vector(int id) const {
    return instruction(id).buffer != kNone && instruction(id).kind != Instruction::kCheck &&
           !surroundings_.held.contains(instruction(id).buffer) && placement(id).access == loops::Access::kContiguous;
  }

  // Also notes what that type assumes of the buffer.
  std::string vector_type(int id) {
    int position = instruction(id).buffer;
    const loops::Buffer& buffer = program_.buffers[position];
    int64_t item = item_size(buffer.dtype);
    bool is_aligned = has_aligned_arguments_ || (buffer.is_result && !buffer.is_in_place);
    int64_t lanes = is_aligned ? std::min(schedule_.lanes, kMaxAlignment / item) : 1;
    while (floor_mod(placement(id).base, lanes) != 0) lanes /= 2;
    alignments_[position] = std::max(alignments_[position], static_cast<int>(lanes * item));
    return cat("fm_vector<", memory_type(buffer.dtype), ", ", schedule_.lanes, ", ", lanes * item, ">");
  }

  std::string address(int id) const {
    return cat("(b", instruction(id).buffer, " + (", index_text(placement(id).base), "))");
  }

  // The threads of a row agree on a value that is outside the loop, so one of them stores it.
  std::string store_guard(int id) const {
    std::string guard = placement(id).in_loop || layout_.row_threads == 1 ? "" : "if (x == 0) ";
    if (has_spare_turns_) guard += "if (!is_spare) ";
    if (surroundings_.stored_once.contains(instruction(id).buffer)) guard += "if (blockIdx.x == 0) ";
    return instruction(id).mask == kNone ? guard : cat(guard, "if (", value_name(instruction(id).mask), ") ");
  }

  void before_lanes_of_access(int id) {
    if (!is_vector(id)) return;
    std::string type = vector_type(id);
    if (instruction(id).kind != Instruction::kLoad) return line(type, " m", id, ";");
    std::string vector = cat("*(const ", type, "*)", address(id));
    if (instruction(id).mask == kNone) return line("const auto m", id, " = ", vector, ";");
    line(type, " m", id, " = {};");
    line("if (", value_name(instruction(id).mask), ") m", id, " = ", vector, ";");
  }

  void finish_store(int id) {
    if (!is_vector(id)) return;
    if (instruction(id).is_scatter()) return line("fm_atomic_add(", address(id), ", m", id, ");");
    line(store_guard(id), "*(decltype(m", id, ")*)", address(id), " = m", id, ";");
  }

  void open_lanes() override { open_unrolled("l", schedule_.lanes); }

  void before_lanes(int id) override {
    if (instruction(id).kind != Instruction::kFold) before_lanes_of_access(id);
  }

  void after_lanes(int id) override {
    if (instruction(id).kind == Instruction::kStore) finish_store(id);
  }

  void scan_lanes(int id) override {
    line("fm_scan_row<", layout_.row_threads, ", ", program_.scans_backward ? "true" : "false", ">(w", id, ", r", id,
         ", ", layout_.row_threads > 1 ? "scratch" : "nullptr", ", ", combiner_text(instruction(id)), ");");
  }

  void write_atomic(int id, const std::string& value) {
    const Instruction& store = instruction(id);
    std::string_view type = memory_type(store.dtype);
    if (store.op == &prims::kSum && (item_size(store.dtype) >= 4 || is_half(store.dtype))) {
      return line("fm_atomic_add", is_half(store.dtype) ? cat("_", short_name(store.dtype)) : "", "(&", element(id),
                  ", ", value, ");");
    }
    line("fm_atomic_update(&", element(id), ", [&](", type, " old) -> ", type, " { return ",
         scattered_text(store, "old", value), "; });");
  }

  std::string compute(int id) const override {
    const Instruction& current = instruction(id);
    bool is_signed_word = current.dtype == DType::kI8 || current.dtype == DType::kI16 || current.dtype == DType::kI32;
    bool is_blend = current.op == &prims::kWhere && is_signed_word;
    return is_blend ? cat("fm_blend(", join(current.operands, ", ", value_name), ")") : Writer::compute(id);
  }

  std::string load(int id) const override {
    if (is_vector(id)) return cat("m", id, ".get(l)");
    bool is_held_vector = schedule_.lanes > 1 && placement(id).by_lane;
    if (surroundings_.held.contains(instruction(id).buffer))
      return cat("b", instruction(id).buffer, placement(id).in_loop ? "[k]" : "", is_held_vector ? ".get(l)" : "");
    int mask = instruction(id).mask;
    return mask == kNone ? element(id) : cat("(", value_name(mask), " ? ", element(id), " : 0)");
  }

  void write_store(int id, const std::string& value) override {
    if (!is_vector(id) && instruction(id).is_scatter()) return write_atomic(id, value);
    if (!is_vector(id)) return line(store_guard(id), element(id), " = ", value, ";");
    if (instruction(id).dtype != DType::kBF16) return line("m", id, ".set(l, ", value, ");");
    // Packing rounds anyway, so the value is taken from before its own rounding where that is at hand.
    int source = instruction(id).operands[0];
    bool is_at_hand = instruction(source).kind == Instruction::kCompute && is_computed_here(source);
    line("m", id, ".set_bf16(l, ", is_at_hand ? unrounded_text(instruction(source)) : value_name(source), ");");
  }

  void write_accumulation(int id, const std::string& value) override {
    if (instruction(id).op == &kExpSum)
      return line(has_spare_turns_ ? "if (!is_spare) " : "", "a", id, ".add(l, ", value, ");");
    bool is_fold = instruction(id).kind == Instruction::kFold;
    std::string slot = is_fold ? row_slot(id) : cat("a", id, schedule_.along_rows ? "[0]" : "[l]");
    line(slot, " = ", has_spare_turns_ ? cat("is_spare ? ", slot, " : ") : "",
         combine_text(instruction(id), slot, value), ";");
  }

  void write_fault(int /*id*/, const std::string& condition) override {
    if (!fault_flag_.empty()) return line(fault_flag_, " |= ", condition, ";");
    line("if (", has_spare_turns_ ? cat("!is_spare && (", condition, ")") : condition, ") fm_fail_index();");
  }

  const CudaLayout& layout_;
  bool has_aligned_arguments_;
  std::vector<int> alignments_;
  Surroundings surroundings_;
  int passes_ = 0;
  bool has_spare_turns_ = false;  // Of the loop being written.
  std::string fault_flag_;        // The variable that collects its faults, if one does.
};

}  // namespace

EmbeddedText write_embedded(const loops::Program& program, const CudaLayout& layout, const Surroundings& surroundings,
                            bool has_aligned_arguments, Indices& indices) {
  return CudaWriter(program, layout, has_aligned_arguments).write_embedded(surroundings, indices);
}

CudaSource emit_cuda(const loops::Program& general, std::span<const int64_t> parameters, bool has_aligned_arguments) {
  CudaSource source{{.sizes = SizeClass(parameters)}};
  loops::Program program = source.sizes.at_most(general.reduced, 0) ? loops::with_empty_rows(general) : general;
  spread_scan(program, source.sizes);
  CudaLayout layout = lay_out(program, source.sizes);
  if (!layout.is_unrolled && program.rows_are_contiguous) {
    use_exp_sums(program);
    layout = lay_out(program, source.sizes);
  }
  layout.schedule.needs_wide_indices = source.sizes.needs_wide_indices(indices_of(program, layout.schedule));
  CudaWriter(program, layout, has_aligned_arguments).write(source);
  return source;
}

}  // namespace fulmen::codegen

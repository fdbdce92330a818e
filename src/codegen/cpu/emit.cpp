#include "codegen/cpu/emit.h"

#include <algorithm>

#include "codegen/cpu/regions.h"
#include "codegen/formats.h"
#include "codegen/kernel_name.h"
#include "codegen/scalar.h"
#include "codegen/writer.h"
#include "loops/program_builder.h"
#include "ops/prims.h"

namespace fulmen::codegen {
namespace {

using loops::Access;
using loops::Instruction;
using loops::kNone;
using loops::value_name;

constexpr int64_t kLongestShuffledStride = 4;

bool needs_math(const Instruction& instruction) {
  const OpInfo* op = instruction.op;
  return op != nullptr && op->is_costly && op != &prims::kSqrt && op != &prims::kRsqrt;
}

std::string math_prelude(const loops::Program& program) {
  if (std::ranges::none_of(program.instructions, needs_math)) return "";
  return cat(prelude("cpu_math"), prelude("cpu_trigonometry"), prelude("cpu_powers"));
}

class CpuWriter final : public Writer {
 public:
  CpuWriter(const loops::Program& program, const CpuLayout& layout)
      : Writer(program, layout.schedule), saved_vectors_(layout.saved_vectors) {}

  // The loops for the kernel's tasks from `begin` to `end`.
  std::string write_all(Indices& indices) {
    indices_ = indices;
    program_.folded_rows == 1 ? write_rows("begin", "end") : write_folded_rows();
    indices = indices_;
    return text_;
  }

  // The loops for this region's share of `task`.
  std::string write_share(const Expr& tasks, Indices& indices) {
    indices_ = indices;
    ++depth_;
    std::string counts = cat(index_text(schedule_.kept), ", ", index_text(tasks));
    write_rows(cat("fm_share(task, ", counts, ")"), cat("fm_share(task + 1, ", counts, ")"));
    indices = indices_;
    return text_;
  }

 private:
  void write_rows(const std::string& begin, const std::string& end) {
    open("for (", index_type(), " i = ", begin, ", stop = ", end, "; i < stop; ++i)");
    write_row();
    close();
  }

  void write_folded_rows() {
    open("for (i64 task = begin; task < end; ++task)");
    for (int id : folds()) declare_totals(id, program_.reduced.value());
    open_folded_rows();
    write_row();
    close();
    for (int id : folds()) {
      line("#pragma omp simd");
      line("for (i32 l = 0; l < ", program_.reduced, "; ++l) b", instruction(id).buffer, "[task * ", program_.reduced,
           " + l] = a", id, "[l];");
    }
    close();
  }

  void write_row() {
    if (!schedule_.along_rows) open_vector("i", program_.kept);
    declare_scans();
    for (const loops::Stage& stage : schedule_.stages) {
      declare_saved(stage.once, 1);
      write_section(stage.once);
      if (!stage.loop.instructions.empty()) write_loop(stage.loop);
    }
    if (!schedule_.along_rows) close_vector();
  }

  void write_loop(const loops::Section& loop) {
    std::vector<int> reductions = of_kind(loop, Instruction::kReduce);
    declare_saved(loop, saved_vectors_);
    for (int id : reductions) {
      if (schedule_.along_rows) {
        line(total_type(id), " total", id, " = ", identity_text(instruction(id)), ";");
      } else {
        declare_totals(id, schedule_.lanes);
      }
    }
    start_scans(loop);
    open_steps(loop);
    if (schedule_.along_rows) open_vector("j", program_.reduced);
    write_section(loop);
    if (schedule_.along_rows) close_vector();
    close();
    if (!schedule_.along_rows) return;
    for (int id : reductions)
      line("const ", value_type(instruction(id).dtype), " ", value_name(id), " = total", id, ";");
  }

  void open_steps(const loops::Section& loop) {
    if (std::vector<int> ranges = of_kind(loop, Instruction::kRange); !ranges.empty()) {
      const std::vector<int>& bounds = instruction(ranges[0]).operands;
      open("for (i64 j = ", value_name(bounds[0]), "; j < ", value_name(bounds[1]), "; ++j)");
    } else if (program_.scans_backward) {
      open("for (", index_type(), " j = ", index_text(schedule_.reduced - 1), ", k = j; j >= 0; --j, --k)");
    } else {
      open("for (", index_type(), " j = 0, k = 0; j < ", index_text(schedule_.reduced), "; ++j, ++k)");
    }
  }

  void open_vector(const char* axis, const Expr& extent) {
    count_lanes(axis, extent);
    if (schedule_.cuts.empty()) return;
    open("for (", index_type(), " first = 0, last = 0; first < lanes; first = last)");
    line("last = lanes;");
    for (const Expr& cut : schedule_.cuts)
      line("last = fm_cut<", index_type(), ">(first, ", index_text(cut), ", last);");
  }

  void close_vector() {
    if (!schedule_.cuts.empty()) close();
  }

  void count_lanes(const char* axis, const Expr& extent) {
    int64_t lanes = schedule_.lanes;
    if (floor_mod(schedule_.remaining, lanes) == 0) return line("constexpr i32 lanes = ", lanes, ";");
    if (extent.is_constant()) {
      return line("const i32 lanes = ", axis, " < ", extent.value() / lanes, " ? ", lanes, " : ",
                  extent.value() % lanes, ";");
    }
    line("const i32 lanes = fm_minimum<", index_type(), ">(", index_text(schedule_.remaining), ", ", lanes, ");");
  }

  // A long sum of floats is kept as a double, so that its error does not grow with its length.
  // So is a running product, as in eager. The sum of a segment is short.
  std::string_view total_type(int id) const override {
    const Instruction& reduction = instruction(id);
    bool is_wide =
        reduction.op == &prims::kSum || (reduction.op == &prims::kProd && reduction.kind == Instruction::kScan);
    return is_wide && reduction.dtype == DType::kF32 && reduction.operands.size() == 1 ? "double"
                                                                                       : value_type(reduction.dtype);
  }

  void declare_totals(int id, int64_t count) {
    line("alignas(64) ", total_type(id), " a", id, "[", count, "];");
    line("#pragma omp simd");
    line("for (i32 l = 0; l < ", count, "; ++l) a", id, "[l] = ", identity_text(instruction(id)), ";");
  }

  bool has_pointer(int id) const {
    const Instruction& access = instruction(id);
    const loops::Placement& where = placement(id);
    if (!access.is_access() || (where.access != Access::kContiguous && where.access != Access::kStrided)) return false;
    return access.mask == kNone || where.access == Access::kContiguous || fits_at_start(id);
  }

  // Whether a load outside its mask can take the first elements of its tensor instead.
  bool fits_at_start(int id) const {
    int64_t stride = placement(id).stride;
    return instruction(id).kind == Instruction::kLoad && stride > 0 &&
           stride * (schedule_.lanes - 1) < program_.buffers[instruction(id).buffer].span.value();
  }

  void declare_pointer(int id) {
    const Instruction& access = instruction(id);
    if (access.mask == kNone || fits_at_start(id)) {
      return line("auto* const p", id, " = b", access.buffer, " + (", masked(id, placement(id).base), ");");
    }
    std::string_view type = memory_type(access.dtype);
    bool is_load = access.kind == Instruction::kLoad;
    if (!is_load) line("alignas(64) ", type, " a", id, "[", schedule_.lanes, "];");
    line("auto* const p", id, " = ", value_name(access.mask), " ? b", access.buffer, " + (",
         index_text(placement(id).base), ") : ", is_load ? cat("(const ", type, "*)zeros") : cat("a", id), ";");
  }

  // No load is conditional. GCC 12 may turn one that is into a blend with a whole vector, read past the tensor's end.
  // The opaque zero keeps GCC 13.3 from taking a mask that goes 0, 1, 0 for a counter, and the index for a stride.
  std::string masked(int id, const Expr& index) const {
    int mask = instruction(id).mask;
    return mask == kNone ? index_text(index)
                         : cat("((", index_text(index), ") & -(", index_type(), ")", value_name(mask), ") ^ zero");
  }

  std::string access(int id) const {
    int64_t stride = placement(id).stride;
    // GCC gives up on a loop where it sees several accesses in one long stride.
    std::string step = stride > kLongestShuffledStride ? cat("(", stride, " + zero)") : cat(stride);
    if (has_pointer(id)) return cat("p", id, "[l", stride == 1 ? "" : " * " + step, "]");
    return cat("b", instruction(id).buffer, "[", masked(id, placement(id).index), "]");
  }

  // The lanes of a scatter along its row may have the same address, so they are stored one after another.
  bool may_collide(int id) const { return instruction(id).is_scatter() && schedule_.along_rows; }

  // A scattered store would keep the whole loop scalar, so costly values wait in an array for a loop of their own.
  bool is_deferred(int id) const {
    const Instruction& store = instruction(id);
    if (may_collide(id)) return true;
    return store.kind == Instruction::kStore && placement(id).access == Access::kScattered &&
           store.inputs() == store.operands && std::ranges::any_of(program_.instructions, needs_math);
  }

  std::string assignment(int id, const std::string& target, const std::string& value) const {
    return cat(target, " = ", instruction(id).is_scatter() ? scattered_text(instruction(id), target, value) : value,
               ";");
  }

  std::string lane_loop() const {
    return cat("for (", index_type(),
               schedule_.cuts.empty() ? " l = 0; l < lanes; ++l)" : " l = first; l < last; ++l)");
  }

  void open_lanes() override {
    line("#pragma omp simd", program_.faults.empty() ? "" : " reduction(max : fault)");
    open(lane_loop());
  }

  void before_lanes(int id) override {
    if (has_pointer(id)) {
      declare_pointer(id);
    } else if (is_deferred(id)) {
      line("alignas(64) ", memory_type(instruction(id).dtype), " a", id, "[", schedule_.lanes, "];");
      if (may_collide(id)) line("alignas(64) ", index_type(), " places", id, "[", schedule_.lanes, "];");
    } else if (instruction(id).kind == Instruction::kReduce && schedule_.along_rows) {
      line("alignas(64) ", value_type(instruction(id).dtype), " a", id, "[", schedule_.lanes, "];");
    }
  }

  void after_lanes(int id) override {
    if (is_deferred(id)) {
      std::string target = may_collide(id) ? cat("b", instruction(id).buffer, "[places", id, "[l]]") : access(id);
      return line(lane_loop(), " ", assignment(id, target, cat("a", id, "[l]")));
    }
    const Instruction& reduction = instruction(id);
    if (reduction.kind != Instruction::kReduce || !schedule_.along_rows) return;
    std::string part = cat("fm_across_lanes(a", id, schedule_.cuts.empty() ? ", lanes, " : " + first, last - first, ",
                           identity_text(reduction), ", ", combiner_text(reduction), ")");
    line("total", id, " = ", combine_text(reduction, cat("total", id), part), ";");
  }

  void scan_lanes(int id) override {
    std::string total = cat("r", id);
    line(program_.scans_backward ? "for (i32 l = lanes - 1; l >= 0; --l)" : lane_loop(), " w", id, "[l] = ", total,
         " = ", combine_text(instruction(id), total, cat("w", id, "[l]")), ";");
  }

  std::string compute(int id) const override {
    const std::vector<int>& operands = instruction(id).operands;
    bool is_blend = instruction(id).op == &prims::kWhere && placement(id).by_lane;
    return is_blend ? cat("fm_blend(", join(operands, ", ", value_name), ")") : Writer::compute(id);
  }

  std::string load(int id) const override { return access(id); }
  void write_store(int id, const std::string& value) override {
    if (may_collide(id)) line("places", id, "[l] = ", index_text(placement(id).index), ";");
    if (is_deferred(id)) return line("a", id, "[l] = ", value, ";");
    int mask = instruction(id).mask;
    if (mask == kNone || has_pointer(id)) return line(assignment(id, access(id), value));
    line("if (", value_name(mask), ") ", element(id), " = ", value, ";");
  }

  void write_accumulation(int id, const std::string& value) override {
    bool is_fold = instruction(id).kind == Instruction::kFold;
    std::string slot = is_fold ? row_slot(id) : cat("a", id, "[l]");
    line(slot, " = ", schedule_.along_rows && !is_fold ? value : combine_text(instruction(id), slot, value), ";");
  }

  void write_fault(int id, const std::string& condition) override {
    line("fault = fm_maximum(fault, ", condition, " ? ", instruction(id).buffer + 1, " : 0);");
  }

  int64_t saved_vectors_;
};

// The regions take turns on this many elements, so that the cache lines which they share are fetched once.
constexpr int64_t kElementsOfTask = 1 << 13;

std::string write_loops(const std::vector<CpuRegion>& regions, const Expr& elements, Source& source) {
  if (regions.size() == 1) {
    const auto& [program, layout] = regions[0];
    source.tasks = loops::divide_up(layout.schedule.kept, program.folded_rows);
    return CpuWriter(program, layout).write_all(source.indices);
  }
  source.tasks = loops::divide_up(elements, kElementsOfTask);
  std::string text = "  for (i64 task = begin; task < end; ++task) {\n";
  for (const auto& [program, layout] : regions)
    text += CpuWriter(program, layout).write_share(source.tasks, source.indices);
  return text + "  }\n";
}

std::string write_function(const loops::Program& program, const Indices& indices, const std::string& loops) {
  std::string text = cat(cpu_kernel_head(kernel_name(program)), " {\n", indices.definitions(cpu_number));
  for (size_t position = 0; position < program.buffers.size(); ++position) {
    const loops::Buffer& buffer = program.buffers[position];
    std::string pointer = cat(buffer.is_result ? "" : "const ", memory_type(buffer.dtype), "*");
    text += cat("  ", pointer, " const b", position, " = (", pointer, ")buffers[", position, "];\n");
  }
  return cat(text, "  fm_align_frame();\n  i32 fault = 0;\n  const i32 zero = fm_opaque_zero();\n", loops,
             "  return fault;\n}\n");
}

Expr count_work(const CpuRegion& region) {
  const loops::Program& program = region.program;
  Expr work = 0;
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    const Instruction& instruction = program.instructions[id];
    if (instruction.kind == Instruction::kConstant) continue;
    bool is_per_element = region.layout.schedule.placements[id].in_loop || instruction.kind == Instruction::kReduce;
    work = work + program.kept * loops::work_of(instruction) * (is_per_element ? program.reduced : 1);
  }
  return work;
}

}  // namespace

std::string cpu_kernel_head(std::string_view name) {
  return cat("extern \"C\" i32 ", name,
             "(void* const* buffers, const i64* numbers, const void* zeros, void* scratch, i64 begin, i64 end)");
}

std::string cpu_number(int position) { return cat("numbers[", position, "]"); }

CpuSource emit_cpu(const loops::Program& general, std::span<const int64_t> parameters) {
  CpuSource source{{.sizes = SizeClass(parameters)}};
  loops::Program program = source.sizes.at_most(general.reduced, 0) ? loops::with_empty_rows(general) : general;
  std::vector<CpuRegion> regions = choose_regions(program, source.sizes);
  std::vector<Expr> indices = {program.kept};
  for (const CpuRegion& region : regions) {
    std::ranges::copy(indices_of(region.program, region.layout.schedule), std::back_inserter(indices));
    source.work = source.work + count_work(region);
  }
  source.indices = Indices(source.sizes.needs_wide_indices(indices));
  std::string loops = write_loops(regions, program.kept, source);
  source.name = kernel_name(general);
  source.kernel = write_function(general, source.indices, loops);
  source.prelude = cat(prelude("cpu"), math_prelude(program), prelude("common"), formats_prelude(program));
  return source;
}

}  // namespace fulmen::codegen

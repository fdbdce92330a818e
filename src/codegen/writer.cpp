#include "codegen/writer.h"

#include <algorithm>

#include "base/error.h"
#include "codegen/scalar.h"

namespace fulmen::codegen {

using loops::Instruction;
using loops::kNone;
using loops::Section;
using loops::value_name;

namespace {

// Compilers vectorise arrays of bytes more readily than arrays of bools.
std::string_view array_type(DType dtype) { return value_type(dtype == DType::kBool ? DType::kU8 : dtype); }

}  // namespace

std::vector<Expr> indices_of(const loops::Program& program, const loops::Schedule& schedule) {
  std::vector<Expr> indices = {program.kept, program.reduced};
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (program.instructions[id].kind != Instruction::kScalar) indices.push_back(schedule.placements[id].index);
  }
  return indices;
}

void Writer::open_folded_rows(std::string_view first, int64_t step) {
  int64_t rows = program_.folded_rows;
  std::string end = cat("(task + 1) * ", rows);
  if (floor_mod(program_.kept, rows) != 0)
    end = cat("fm_minimum<", index_type(), ">(", end, ", ", index_text(program_.kept), ")");
  open("for (", index_type(), " i = task * ", rows, " + ", first, "; i < ", end, "; i += ", step, ")");
}

void Writer::finish(const std::string& head, const std::function<std::string(int)>& passed) {
  close();
  text_.insert(0, cat(head, " {\n", indices_.definitions(passed)));
}

void Writer::write_section(const Section& section) {
  section_ = &section;
  phases_.clear();
  waiting_.clear();
  std::vector<int> by_lane;
  for (int id : section.instructions) runs_by_lane(id) ? by_lane.push_back(id) : write_instruction(id);
  int phases = 0;
  for (int id : by_lane) {
    std::vector<int> inputs = instruction(id).inputs();
    std::erase_if(inputs, [&](int input) { return !phases_.contains(input); });
    int phase = 0;
    for (int input : inputs) phase = std::max(phase, phases_[input]);
    for (int input : inputs) {
      if (phases_[input] < phase) waiting_.insert(input);
    }
    phases_[id] = phase + (scans_lanes(id) ? 1 : 0);
    phases = std::max(phases, phases_[id] + 1);
  }
  for (int id : by_lane) {
    if (waiting_.contains(id) || scans_lanes(id))
      line("alignas(16) ", array_type(instruction(id).dtype), " w", id, "[", schedule_.lanes, "];");
  }
  for (phase_ = 0; phase_ < phases; ++phase_) write_phase(by_lane);
}

void Writer::write_phase(const std::vector<int>& by_lane) {
  std::vector<int> current = by_lane;
  std::erase_if(current, [&](int id) { return phases_[id] != phase_; });
  std::vector<int> scans = by_lane;
  std::erase_if(scans, [&](int id) { return phases_[id] != phase_ + 1 || !scans_lanes(id); });
  for (int id : current) before_lanes(id);
  open_lanes();
  for (int id : section_->restored) line("const ", variable_type(id), " ", value_name(id), " = ", saved_slot(id), ";");
  for (int id : waiting_) {
    if (phases_[id] < phase_) line("const ", variable_type(id), " ", value_name(id), " = w", id, "[l];");
  }
  for (int id : current) {
    write_instruction(id);
    if (waiting_.contains(id) && !scans_lanes(id)) line("w", id, "[l] = ", value_name(id), ";");
  }
  for (int id : scans) line("w", id, "[l] = ", value_name(instruction(id).operands[0]), ";");
  close();
  for (int id : current) after_lanes(id);
  for (int id : scans) scan_lanes(id);
}

void Writer::declare_scans() {
  for (int id = 0; id < std::ssize(program_.instructions); ++id) {
    if (instruction(id).kind != Instruction::kScan) continue;
    line(total_type(id), " r", id, scans_lanes(id) ? "" : cat("[", schedule_.lanes, "]"), ";");
  }
}

void Writer::start_scans(const Section& loop) {
  for (int id : of_kind(loop, Instruction::kScan)) {
    if (!scans_lanes(id)) open_lanes();
    line("r", id, scans_lanes(id) ? "" : "[l]", " = ", identity_text(instruction(id)), ";");
    if (!scans_lanes(id)) close();
  }
}

void Writer::declare_saved(const Section& section, int64_t steps) {
  for (int id : section.instructions) {
    if (!placement(id).is_saved || instruction(id).kind == Instruction::kReduce) continue;
    line("alignas(16) ", array_type(instruction(id).dtype), " a", id, "[", steps * schedule_.lanes, "];");
  }
}

std::vector<int> Writer::of_kind(const Section& section, Instruction::Kind kind) const {
  std::vector<int> found = section.instructions;
  std::erase_if(found, [&](int id) { return instruction(id).kind != kind; });
  return found;
}

std::vector<int> Writer::folds() const {
  std::vector<int> all;
  for (const loops::Stage& stage : schedule_.stages) {
    std::ranges::copy(of_kind(stage.loop, Instruction::kFold), std::back_inserter(all));
  }
  return all;
}

std::string Writer::row_slot(int id) const { return cat("a", id, "[k * ", schedule_.lanes, " + l]"); }

std::string Writer::element(int id) const {
  return cat("b", instruction(id).buffer, "[", index_text(placement(id).index), "]");
}

bool Writer::is_computed_here(int id) const {
  return phases_.contains(id) ? phases_.at(id) == phase_ : std::ranges::binary_search(section_->instructions, id);
}

bool Writer::scans_lanes(int id) const { return instruction(id).kind == Instruction::kScan && schedule_.along_rows; }

std::string_view Writer::variable_type(int id) const {
  return instruction(id).kind == Instruction::kBind ? index_type() : value_type(instruction(id).dtype);
}

std::string_view Writer::total_type(int id) const { return value_type(instruction(id).dtype); }

// A reduction takes in every lane, even if they are all alike.
bool Writer::runs_by_lane(int id) const {
  Instruction::Kind kind = instruction(id).kind;
  return placement(id).by_lane || kind == Instruction::kReduce || kind == Instruction::kFold;
}

std::string Writer::saved_slot(int id) const { return placement(id).in_loop ? row_slot(id) : cat("a", id, "[l]"); }

std::string Writer::compute(int id) const { return compute_text(program_, instruction(id)); }

std::string Writer::expression(int id) {
  const Instruction& current = instruction(id);
  std::string operand = current.operands.empty() ? "" : value_name(current.operands[0]);
  switch (current.kind) {
    case Instruction::kConstant:
      return constant_text(current);
    case Instruction::kScalar: {
      std::string bits = indices_.scalar_text(current.index);
      return is_floating(current.dtype) ? cat("fm_double(", bits, ")") : bits;
    }
    case Instruction::kIndex:
      return index_text(placement(id).index);
    case Instruction::kTest:
      return index_text(placement(id).index) + " >= 0";
    case Instruction::kBind:
      return current.mask == kNone ? operand : cat(value_name(current.mask), " ? ", operand, " : 0");
    case Instruction::kLoad:
      return from_memory(current.dtype, load(id));
    case Instruction::kCompute:
      return compute(id);
    case Instruction::kRange:
      return "j";
    case Instruction::kScan: {
      if (scans_lanes(id)) return cat("w", id, "[l]");
      std::string total = cat("r", id, "[l]");
      line(total, " = ", combine_text(current, total, operand), ";");
      return total;
    }
    case Instruction::kCheck: {
      std::string is_outside = cat("(u64)", operand, " >= (u64)(", index_text(placement(id).index), ")");
      write_fault(id, current.mask == kNone ? is_outside : cat(value_name(current.mask), " & (", is_outside, ")"));
      return cat(is_outside, " ? 0 : ", operand);
    }
    default:
      FULMEN_FAIL("instruction ", id, " has no value");
  }
}

void Writer::write_instruction(int id) {
  const Instruction& current = instruction(id);
  if (current.kind == Instruction::kStore) {
    return write_store(id, to_memory(current.dtype, value_name(current.operands[0])));
  }
  if (current.kind == Instruction::kReduce || current.kind == Instruction::kFold) {
    return write_accumulation(id, value_name(current.operands[0]));
  }
  std::string value = expression(id);
  line("const ", variable_type(id), " ", value_name(id), " = ", value, ";");
  if (placement(id).is_saved) line(saved_slot(id), " = ", value_name(id), ";");
}

}  // namespace fulmen::codegen

#include "codegen/writer.h"

#include <algorithm>

#include "base/error.h"
#include "codegen/scalar.h"

namespace fulmen::codegen {

using loops::Instruction;
using loops::kNone;
using loops::Section;
using loops::value_name;

std::vector<Expr> indices_of(const loops::Program& program, const loops::Schedule& schedule) {
  std::vector<Expr> indices = {program.kept, program.reduced};
  for (size_t id = 0; id < program.instructions.size(); ++id) {
    if (program.instructions[id].kind != Instruction::kScalar) indices.push_back(schedule.placements[id].index);
  }
  return indices;
}

void Writer::open_folded_rows() {
  int64_t rows = program_.folded_rows;
  std::string end = cat("(task + 1) * ", rows);
  if (floor_mod(program_.kept, rows) != 0)
    end = cat("fm_minimum<", index_type(), ">(", end, ", ", index_text(program_.kept), ")");
  open("for (", index_type(), " i = task * ", rows, "; i < ", end, "; ++i)");
}

void Writer::finish(const std::string& head, const std::function<std::string(int)>& passed) {
  close();
  text_.insert(0, cat(head, " {\n", indices_.definitions(passed)));
}

void Writer::write_section(const Section& section) {
  section_ = &section;
  std::vector<int> by_lane;
  for (int id : section.instructions) runs_by_lane(id) ? by_lane.push_back(id) : write_instruction(id);
  if (by_lane.empty()) return;
  for (int id : by_lane) before_lanes(id);
  open_lanes();
  for (int id : section.restored) {
    std::string_view type =
        instruction(id).kind == Instruction::kBind ? index_type() : value_type(instruction(id).dtype);
    line("const ", type, " ", value_name(id), " = ", saved_slot(id), ";");
  }
  for (int id : by_lane) write_instruction(id);
  close();
  for (int id : by_lane) after_lanes(id);
}

void Writer::declare_saved(const Section& section, int64_t steps) {
  for (int id : section.instructions) {
    if (!placement(id).is_saved || instruction(id).kind == Instruction::kReduce) continue;
    // Compilers vectorise arrays of bytes more readily than arrays of bools.
    DType dtype = instruction(id).dtype == DType::kBool ? DType::kU8 : instruction(id).dtype;
    line("alignas(16) ", value_type(dtype), " a", id, "[", steps * schedule_.lanes, "];");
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

bool Writer::is_computed_here(int id) const { return std::ranges::binary_search(section_->instructions, id); }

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
  std::string_view type = current.kind == Instruction::kBind ? index_type() : value_type(current.dtype);
  line("const ", type, " ", value_name(id), " = ", value, ";");
  if (placement(id).is_saved) line(saved_slot(id), " = ", value_name(id), ";");
}

}  // namespace fulmen::codegen

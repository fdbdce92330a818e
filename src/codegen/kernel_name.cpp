#include "codegen/kernel_name.h"

#include <algorithm>
#include "base/text.h"

namespace fulmen::codegen {

using loops::Instruction;

namespace {

const char* shape_of(const loops::Program& program) {
  if (program.scatters()) return "scatter";
  if (program.has(Instruction::kScan)) return "scan";
  if (program.has(Instruction::kRange)) return "segments";
  return program.reduced == 1 ? "pointwise" : program.rows_are_contiguous ? "rows" : "columns";
}

}  // namespace

std::string kernel_name(const loops::Program& program) {
  std::vector<std::string> words = {"fulmen", shape_of(program)};
  for (const Instruction& instruction : program.instructions) {
    const OpInfo* op = instruction.op;
    if (op == nullptr || (instruction.kind == Instruction::kCompute && !op->is_costly)) continue;
    if (std::ranges::count(words, op->name) == 0) words.push_back(op->name);
  }
  return join(words, "_");
}

}  // namespace fulmen::codegen

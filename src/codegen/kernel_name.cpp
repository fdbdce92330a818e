#include "codegen/kernel_name.h"

#include <algorithm>
#include "base/text.h"

namespace fulmen::codegen {

using loops::Instruction;

std::string kernel_name(const loops::Program& program) {
  std::vector<std::string> words = {"fulmen", program.reduced == 1          ? "pointwise"
                                              : program.rows_are_contiguous ? "rows"
                                                                            : "columns"};
  for (const Instruction& instruction : program.instructions) {
    const OpInfo* op = instruction.op;
    if (op == nullptr || (instruction.kind == Instruction::kCompute && !op->is_costly)) continue;
    if (std::ranges::count(words, op->name) == 0) words.push_back(op->name);
  }
  return join(words, "_");
}

}  // namespace fulmen::codegen

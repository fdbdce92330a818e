#include "codegen/kernel_name.h"

#include <algorithm>

namespace fulmen::codegen {

using fusion::Instruction;

std::string kernel_name(const fusion::Program& program) {
  if (program.packing) return program.form == fusion::Program::kUnpack ? "fulmen_unpack" : "fulmen_packed_product";
  if (program.form == fusion::Program::kProducts) return "fulmen_product";
  if (program.form == fusion::Program::kBlockedProduct) return "fulmen_blocked_product";
  if (program.form == fusion::Program::kCpuAttention) return "fulmen_attention";
  if (program.form == fusion::Program::kCpuAttentionGradients) return "fulmen_attention_gradients";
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

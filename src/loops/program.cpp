#include "loops/program.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "symbolic/bounds.h"

namespace fulmen::loops {

bool Instruction::computes(std::initializer_list<const OpInfo*> any) const {
  return kind == kCompute && std::ranges::count(any, op) != 0;
}

std::vector<int> Instruction::inputs() const {
  std::vector<int> all = operands;
  all.insert(all.end(), variables.begin(), variables.end());
  if (mask != kNone) all.push_back(mask);
  return all;
}

bool Program::has(Instruction::Kind kind) const {
  return std::ranges::find(instructions, kind, &Instruction::kind) != instructions.end();
}

bool Program::scatters() const { return std::ranges::any_of(instructions, &Instruction::is_scatter); }

Expr axis(std::string name, const Expr& size) { return index_variable(std::move(name), size); }

std::string value_name(int instruction) { return cat("v", instruction); }

std::vector<bool> runs_in_loop(const Program& program) {
  std::vector<bool> in_loop;
  for (const Instruction& instruction : program.instructions) {
    auto any_in_loop = [&](const std::vector<int>& inputs) {
      return std::ranges::any_of(inputs, [&](int input) { return in_loop[input]; });
    };
    bool depends = uses(instruction.index, kReducedAxis) || uses(instruction.index, kReducedRun) ||
                   any_in_loop(instruction.operands) || any_in_loop(instruction.variables) ||
                   (instruction.mask != kNone && in_loop[instruction.mask]);
    bool repeats = instruction.kind == Instruction::kScan || instruction.kind == Instruction::kRange ||
                   (instruction.is_scatter() && program.reduced != 1);
    in_loop.push_back(repeats || (depends && instruction.kind != Instruction::kReduce));
  }
  return in_loop;
}

std::string print(const Program& program) {
  static constexpr std::array kKinds = {"constant", "scalar", "index", "test", "bind", "load", "compute",
                                        "check",    "reduce", "store", "fold", "scan", "range"};
  std::string text =
      cat(program.device, " i < ", program.kept, ", j < ", program.reduced,
          program.rows_are_contiguous ? ", contiguous rows" : "", program.scans_backward ? ", backward" : "",
          program.has_vector_atomics ? ", vector atomics" : "", ", fold ", program.folded_rows, ", run ", program.run,
          '\n');
  for (const Buffer& buffer : program.buffers) {
    text += cat(buffer.is_result ? "result " : "argument ", short_name(buffer.dtype), "[", buffer.span, "]",
                buffer.is_small ? " small" : "", buffer.is_in_place ? " in place\n" : "\n");
  }
  for (const Fault& fault : program.faults) text += cat("fault ", fault.exception, " ", fault.size, '\n');
  for (const Expr& parameter : program.parameters) {
    text += cat("parameter ", parameter, parameter.range().low < 0 ? "\n" : " >= 0\n");
  }
  int position = 0;
  for (const Instruction& instruction : program.instructions) {
    text += cat(value_name(position++), ": ", short_name(instruction.dtype), " = ", kKinds[instruction.kind]);
    if (instruction.op != nullptr) text += cat(" ", instruction.op->name);
    if (instruction.buffer != kNone) text += cat(" b", instruction.buffer);
    if (instruction.index != 0) text += cat(" [", instruction.index, "]");
    for (int operand : instruction.operands) text += cat(" ", value_name(operand));
    if (instruction.number != 0) text += cat(" #", instruction.number);
    if (instruction.mask != kNone) text += cat(" if ", value_name(instruction.mask));
    text += '\n';
  }
  return text;
}

}  // namespace fulmen::loops

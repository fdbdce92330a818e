#include "runtime/stretches.h"

#include <algorithm>

#include "ops/matmul.h"

namespace fulmen {
namespace {

// Each stretch costs an autograd node.
constexpr int64_t kLeastStretchBytes = 4 << 20;
constexpr int64_t kMostStretches = 32;

int64_t bytes(const Value& value) { return value.numel().estimate() * item_size(value.dtype()); }

struct Memory {
  Milestones::Span span;
  bool is_read = false;  // By more than views.
};

std::vector<Memory> track_memory(const Plan& plan) {
  std::vector<Memory> memory(plan.registers.size());
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    const Plan::Step& step = plan.steps[position];
    for (const std::vector<int>* registers : {&step.args, &step.results}) {
      for (int index : *registers) {
        Memory& touched = memory[plan.roots[index]];
        touched.span = {touched.span.end == 0 ? position : touched.span.begin, position + 1};
        touched.is_read |= registers == &step.args && step.kind != Plan::Step::kView;
      }
    }
  }
  return memory;
}

void find_product(const Plan& plan, const Memory& memory, Milestones::Gradient& gradient) {
  if (memory.is_read) return;
  std::optional<ops::Matmul> matmul = ops::matmul_of_call(*plan.steps[memory.span.begin].op);
  if (!matmul || !matmul->is_addmm() || matmul->bias) return;
  const TensorType& wanted = plan.registers[gradient.output].type();
  TensorType made = plan.registers[plan.roots[gradient.output]].type();
  for (bool is_transposed : {false, true}) {
    if (made.sizes == wanted.sizes && same_layout(made, wanted)) {
      gradient.product = memory.span.begin;
      gradient.is_transposed = is_transposed;
      return;
    }
    std::ranges::reverse(made.sizes);
    std::ranges::reverse(made.strides);
  }
}

}  // namespace

// A gradient is finished when backward reaches the first use of its input.
Stretches divide_into_stretches(const Trace& forward, const std::vector<size_t>& differentiable_inputs) {
  int64_t left = 0;
  for (size_t input : differentiable_inputs) {
    // Autograd would run the stretches on several threads.
    if (forward.inputs[input].device() != forward.inputs[differentiable_inputs[0]].device()) return {};
    left += bytes(forward.inputs[input]);
  }
  if (left < 2 * kLeastStretchBytes) return {};

  ValueMap<size_t> first_uses;
  for (size_t position = 0; position < forward.ops.size(); ++position) {
    for (const Value& operand : forward.ops[position]->args.tensors()) first_uses.emplace(operand, position);
  }
  auto first_use = [&](size_t input) { return first_uses[forward.inputs[input]]; };
  std::vector<size_t> order = differentiable_inputs;
  std::ranges::stable_sort(order, std::greater(), first_use);

  int64_t least = std::max(kLeastStretchBytes, left / kMostStretches);
  int64_t gathered = 0;
  Stretches stretches(1);
  for (size_t input : order) {
    if (gathered >= least && left >= kLeastStretchBytes && first_use(input) != first_use(stretches.back().back())) {
      stretches.emplace_back();
      gathered = 0;
    }
    stretches.back().push_back(input);
    gathered += bytes(forward.inputs[input]);
    left -= bytes(forward.inputs[input]);
  }
  return stretches;
}

Milestones find_milestones(const Trace& forward, size_t output_count, const Plan& backward,
                           const std::vector<size_t>& targets) {
  std::vector<Memory> memory = track_memory(backward);
  Milestones milestones{.gradients = std::vector<Milestones::Gradient>(forward.inputs.size())};
  for (size_t i = 0; i < backward.input_count; ++i) milestones.reads.push_back(memory[i].span);

  ValueMap<size_t> last_reads;
  for (size_t i = output_count; i < forward.outputs.size(); ++i)
    last_reads[forward.outputs[i]] = milestones.reads[i - output_count].end;
  for (size_t i = 0; i < targets.size(); ++i) {
    Milestones::Gradient& gradient = milestones.gradients[targets[i]];
    gradient.output = backward.outputs[i];
    const Memory& own = memory[backward.roots[gradient.output]];
    gradient.end = std::max(own.span.end, last_reads[forward.inputs[targets[i]]]);
    find_product(backward, own, gradient);
  }
  return milestones;
}

}  // namespace fulmen

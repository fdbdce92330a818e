#include "runtime/plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "fusion/kernel.h"
#include "ops/matmul.h"
#include "ops/prims.h"
#include "passes/simplify/keep_checks.h"
#include "runtime/heap.h"
#include "runtime/library_product.h"

namespace fulmen {
namespace {

using Step = Plan::Step;

// Drops the views that only other views needed, and finds the last use of every register.
void trim(Plan& plan) {
  std::vector<bool> is_needed(plan.registers.size());
  for (int output : plan.outputs) is_needed[output] = true;
  std::vector<Step> kept;
  for (auto step = plan.steps.rbegin(); step != plan.steps.rend(); ++step) {
    if (step->kind == Step::kView && !is_needed[step->results[0]]) continue;
    for (const std::vector<int>* registers : {&step->results, &step->args}) {
      for (int index : *registers) {
        if (!is_needed[index]) step->released.push_back(index);
        is_needed[index] = true;
      }
    }
    kept.push_back(std::move(*step));
  }
  plan.steps.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

// A view, and the result of a call that writes, lie in the memory of the step's first argument.
void find_roots_and_writes(Plan& plan) {
  std::vector<int>& roots = plan.roots;
  roots.resize(plan.registers.size());
  std::iota(roots.begin(), roots.end(), 0);
  auto note_write = [&](int root) {
    bool is_new = std::cmp_less(root, plan.input_count) && std::ranges::count(plan.written_inputs, root) == 0;
    if (is_new) plan.written_inputs.push_back(root);
  };
  for (const Step& step : plan.steps) {
    for (size_t i = 0; i < step.destinations.size(); ++i) {
      if (step.destinations[i] >= 0) note_write(roots[step.results[i]] = roots[step.destinations[i]]);
    }
    if (step.kind == Step::kLaunch || (step.kind == Step::kCall && !step.op->has(kWrites | kAliases))) continue;
    int root = roots[step.args[0]];
    for (int result : step.results) roots[result] = root;
    if (step.op->has(kWrites)) note_write(root);
  }
}

// For an op that starts by copying its first argument, the same op without the copy.
const OpInfo* in_place_form(const Op& op) {
  static const auto* const kForms = [] {
    auto* forms = new std::map<std::string, OpInfo>;
    for (const char* target : {"aten::addmm", "aten::scatter_add", "aten::index_add", "aten::index_put"})
      (*forms)[target] = {.target = cat(target, "_")};
    return forms;
  }();
  auto found = kForms->find(op.info->target);
  return found == kForms->end() ? op.info->in_place : &found->second;
}

void reuse_temporaries(Plan& plan) {
  std::vector<int> uses(plan.registers.size());
  for (int output : plan.outputs) ++uses[output];
  for (const Step& step : plan.steps) {
    for (int index : step.args) ++uses[index];
  }
  std::vector<bool> is_fresh(plan.registers.size());  // Other library ops may give memory that is not their own.
  for (Step& step : plan.steps) {
    const OpInfo* form = step.kind == Step::kCall && step.results.size() == 1 ? in_place_form(*step.op) : nullptr;
    if (form != nullptr && is_fresh[step.args[0]] && uses[step.args[0]] == 1 &&
        plan.registers[step.args[0]].type() == step.op->result().type()) {
      Op update = *step.op;
      update.info = form;
      update.result_positions.clear();
      step.in_place = std::make_shared<const Op>(std::move(update));
    }
    std::optional<ops::Matmul> matmul = ops::matmul_of_call(*step.op);
    bool allocates = step.kind == Step::kLaunch || step.in_place || (matmul && matmul->is_addmm());
    for (int result : step.results) is_fresh[result] = allocates && plan.roots[result] == result;
  }
}

void attach_kernels(Plan& plan) {
  std::vector<const Op*> fusions;
  for (const Step& step : plan.steps) {
    if (step.kind == Step::kLaunch) fusions.push_back(step.op.get());
  }
  auto kernels = load_kernels(fusions);
  auto next = kernels.begin();
  for (Step& step : plan.steps) {
    if (step.kind == Step::kLaunch) step.kernel = *next++;
  }
}

}  // namespace

Plan make_plan(const Trace& trace) {
  Plan plan{.input_count = trace.inputs.size()};
  ValueMap<int> registers;
  auto define = [&](const Value& value) {
    plan.registers.push_back(value);
    return registers[value] = static_cast<int>(plan.registers.size()) - 1;
  };
  for (const Value& input : trace.inputs) define(input);

  ValueMap<size_t> view_steps;
  for (const OpRef& op : trace.ops) {
    if (op->is(kKeep)) continue;
    Step step{.kind = op->is(Family::kFusion) ? Step::kLaunch : Step::kCall, .op = op};
    for (const Value& operand : op->args.tensors()) step.args.push_back(registers.at(operand));
    for (const Value& result : op->results) step.results.push_back(define(result));
    if (step.kind == Step::kLaunch) {
      for (int argument : fusion::fusion_of(*op).destinations)
        step.destinations.push_back(argument < 0 ? -1 : step.args[argument]);
    } else if (op->is(Family::kView)) {
      step.kind = Step::kView;
      step.offset = prims::view_offset(*op);
      if (auto inner = view_steps.find(op->args[0].tensor()); inner != view_steps.end()) {
        step.args = plan.steps[inner->second].args;
        step.offset = step.offset + plan.steps[inner->second].offset;
      }
      view_steps[op->result()] = plan.steps.size();
    } else {
      step.product = LibraryProduct::of(*op);
    }
    plan.steps.push_back(std::move(step));
  }
  for (const Value& output : trace.outputs) plan.outputs.push_back(registers.at(output));
  find_roots_and_writes(plan);
  trim(plan);
  reuse_temporaries(plan);
  auto is_final = [](const Step& step) { return step.kind == Step::kLaunch && fusion::fusion_of(*step.op).is_final; };
  plan.first_final_kernel = std::ranges::find_if(plan.steps, is_final) - plan.steps.begin();
  attach_kernels(plan);
  prepare_heap(std::span(plan.registers).subspan(plan.input_count));
  return plan;
}

}  // namespace fulmen

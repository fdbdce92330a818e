#include "driver/tracer/stage_builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "driver/tracer/inner_backward.h"
#include "interpreter/refusal.h"
#include "ops/prims.h"
#include "passes/aliases.h"
#include "passes/simplify/flatten.h"
#include "symbolic/limits.h"
#include "torch/arguments.h"

namespace fulmen::driver {
namespace {

constexpr const char* kDiverged = "the program took another path when it was traced again";

void collect_generators(const std::vector<OpRef>& ops, std::vector<nb::object>& found) {
  for (const OpRef& op : ops) {
    collect_generators(op->body, found);
    if (op->has(kRandom)) found.push_back(torch::to_python(op->args.keyword("generator"), {}));
  }
}

// The views whose memory is written to after they are taken. Eager connects each of them straight to its root.
ValueSet views_before_writes(const Trace& trace, const Aliases& aliases) {
  ValueSet written;
  ValueSet found;
  std::vector<OpRef> ops = flatten(trace).ops;
  for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
    if ((*op)->is(prims::kWrite)) written.insert(aliases.root((*op)->args[0].tensor()));
    if (!written.empty() && is_view(**op) && written.contains(aliases.root((*op)->result())))
      found.insert((*op)->result());
  }
  return found;
}

Expr largest_result(const Trace& trace) {
  Expr largest = 0;
  for (const OpRef& op : trace.ops) {
    for (const Value& result : op->results) {
      double count = 1;
      for (const Expr& size : result.sizes()) count *= static_cast<double>(size.estimate());
      if (count > static_cast<double>(largest.estimate()))
        largest = attempt([&] { return result.numel(); }).value_or(largest);
    }
  }
  return largest;
}

// Sends each output of the trace to its slot, and gives the roots, which are what the graph computes.
// `views` gets the outputs that are not roots.
Values connect_results(Segment& segment, const Trace& trace, const std::vector<Slot>& slots, Values& views) {
  Aliases aliases(trace);
  ValueMap<size_t> places;
  for (const Value& input : trace.inputs) places.emplace(input, places.size());
  Values roots;
  for (const Value& output : trace.outputs) {
    Value root = aliases.root(output);
    if (places.emplace(root, places.size()).second) roots.push_back(root);
  }
  size_t first_view = places.size();
  auto take = [&](const OpRef& view, size_t base) {
    segment.views.push_back({base, torch::PreparedCall(view)});
    return first_view + segment.views.size() - 1;
  };
  ValueSet outdated = views_before_writes(trace, aliases);
  for (const Value& output : trace.outputs) {
    if (!outdated.contains(output) || places.contains(output)) continue;
    size_t place = places.at(aliases.root(output));
    for (const OpRef& view : aliases.path(output)) place = take(view, place);
    places[output] = place;
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    for (const OpRef& view :
         places.contains(trace.outputs[i]) ? std::vector<OpRef>() : aliases.path(trace.outputs[i])) {
      if (!places.contains(view->result())) places[view->result()] = take(view, places.at(view->args[0].tensor()));
    }
    segment.results.push_back({slots[i], places.at(trace.outputs[i])});
    if (!aliases.view_op(trace.outputs[i])) continue;
    views.push_back(trace.outputs[i]);
    segment.view_ports.push_back(places.at(trace.outputs[i]));
  }
  return roots;
}

}  // namespace

int64_t StageBuilder::ask_number(const std::function<int64_t()>& question) {
  if (!is_retracing()) return answers_.emplace_back(question());
  const std::vector<int64_t>& earlier = call_.path[index_].stage->answers;
  if (answers_.size() == earlier.size()) throw interpreter::WhollyUnsupported(kDiverged);
  return answers_.emplace_back(earlier[answers_.size()]);
}

void StageBuilder::add_input(const Value& value, Segment::Input source) {
  trace_.inputs.push_back(value);
  inputs_[value] = std::move(source);
}

const Segment::Input* StageBuilder::find_input(const Value& value) const {
  auto found = inputs_.find(value);
  return found == inputs_.end() ? nullptr : &found->second;
}

bool StageBuilder::add_write(const Value& input, bool through_data) {
  if (!through_data) versioned_.insert(input);
  if (std::ranges::count(written_, input) > 0) return true;
  if (overlaps(inputs_.at(input).slot, trace_.inputs)) return false;
  written_.push_back(input);
  return true;
}

bool StageBuilder::overlaps(Slot slot, const Values& inputs) {
  return !inputs.empty() && ask([&] {
    torch::ByteRange range = torch::byte_range(call_.slots[slot]);
    return std::ranges::any_of(inputs, [&](const Value& input) {
      const Segment::Input& other = inputs_.at(input);
      return !other.literal.is_valid() && other.slot != slot &&
             range.overlaps(torch::byte_range(call_.slots[other.slot]));
    });
  });
}

StageRef StageBuilder::end(Ending ending) {
  interpreter::Prologue prologue = ending.capture.take_prologue();
  torch::NumberGuards number_guards = scalars_.take_guards();
  if (!is_retracing()) return build(std::move(ending), std::move(prologue), std::move(number_guards));
  const Stage& earlier = *call_.path[index_].stage;
  if (ending.epilogue || earlier.op_count != trace_.ops.size() ||
      earlier.eliminated_count != scalars_.assumptions.eliminated_count() ||
      earlier.slot_count != ending.capture.slot_count()) {
    throw interpreter::WhollyUnsupported(kDiverged);
  }
  return nullptr;
}

// A stage is retraced with the numbers of the call that first traced it, so that every choice comes out the same.
void StageBuilder::begin_next() {
  ++index_;
  premises = {};
  inputs_.clear();
  written_.clear();
  versioned_.clear();
  answers_.clear();
  first_numbers_.resize(scalars_.assumptions.numbers().size());
  changed_numbers_.clear();
  if (is_retracing()) {
    changed_numbers_ = call_.path[index_].stage->first_numbers;
  } else {
    Numbers present = call_.numbers;
    present.resize(first_numbers_.size());
    for (size_t symbol = 0; symbol < present.size(); ++symbol) {
      if (present[symbol] != first_numbers_[symbol]) changed_numbers_.emplace_back(symbol, present[symbol]);
    }
  }
  for (const auto& [symbol, value] : changed_numbers_) {
    if (symbol < first_numbers_.size()) first_numbers_[symbol] = value;
  }
  scalars_.assumptions.set_numbers(first_numbers_);
}

StageRef StageBuilder::build(Ending ending, interpreter::Prologue prologue, torch::NumberGuards number_guards) {
  call_.reserve(ending.capture.slot_count());
  if (call_.writes_to_scratch && ending.epilogue && !ending.epilogue->only_sets_flags())
    throw interpreter::WhollyUnsupported("the model changes a Python object");
  Segment segment = compile_segment(ending, [&] {
    return UsersPasses::Context{prologue.print(number_guards.print()), ending.epilogue ? ending.epilogue->print() : ""};
  });
  {
    torch::Entered callers(ending.settings.using_callers());
    premises.settle(call_.slots);
  }
  call_.numbers = scalars_.assumptions.numbers();
  number_guards.add(segment.compiled->conditions());
  for (const Condition& condition : segment.compiled->conditions()) condition.check(call_.numbers);
  return std::make_shared<Stage>(Stage{.modes = call_.modes,
                                       .slot_count = ending.capture.slot_count(),
                                       .prologue = std::move(prologue),
                                       .number_guards = std::move(number_guards),
                                       .segment = std::move(segment),
                                       .settings = ending.settings.for_kernels(),
                                       .epilogue = std::move(ending.epilogue),
                                       .exported_numbers = std::move(exported_numbers_),
                                       .answers = answers_,
                                       .first_numbers = changed_numbers_,
                                       .op_count = trace_.ops.size(),
                                       .eliminated_count = scalars_.assumptions.eliminated_count(),
                                       .premises = std::move(premises),
                                       .largest_result = largest_result(trace_),
                                       .instruction_count = ending.capture.instruction_count()});
}

Segment StageBuilder::compile_segment(const Ending& ending, const std::function<UsersPasses::Context()>& describe) {
  Trace acquired = trace_;
  ValueSet used;
  for (const OpRef& op : acquired.ops) {
    for (const Value& operand : op->args.tensors()) used.insert(operand);
  }
  std::erase_if(acquired.inputs, [&](const Value& input) { return !used.contains(input); });
  std::vector<Slot> result_slots;
  for (const auto& [slot, value] : ending.results) {
    result_slots.push_back(slot);
    acquired.outputs.push_back(value);
  }

  Segment segment{.hooks = backends_.hooks, .in_inference_mode = in_inference_mode};
  Tensors examples;
  ValueSet inputs_requiring_grad;
  auto connect_input = [&](const Segment::Input& source) {
    const Value& input = acquired.inputs[segment.inputs.size()];
    if (std::ranges::count(written_, input) > 0) {
      segment.written.push_back(segment.inputs.size());
      if (!versioned_.contains(input)) segment.unversioned.push_back(segment.inputs.size());
    }
    examples.push_back(source.literal.is_valid() ? source.literal : call_.slots[source.slot]);
    if (torch::requires_grad(examples.back())) inputs_requiring_grad.insert(input);
    segment.inputs.push_back(source);
  };
  for (const Value& input : acquired.inputs) connect_input(inputs_.at(input));

  Assumptions::Scope compiling(nullptr);
  Assumptions assumptions = scalars_.assumptions;
  std::vector<PassLog::Entry> users_traces;
  if (UsersPasses::is_needed(backends_)) {
    UsersPasses::Context context = describe();
    context.example_inputs = torch::to_list(examples);
    for (size_t i = 0; i < examples.size(); ++i) {
      if (segment.inputs[i].literal.is_valid()) context.literals.append(i);
    }
    UsersPasses users =
        under(assumptions, [&] { return UsersPasses(acquired, inputs_requiring_grad, backends_, context); });
    acquired = users.result();
    users_traces = users.traces();
    for (const nb::object& constant : users.constants()) connect_input({.literal = constant});
  }
  collect_generators(acquired.ops, segment.generators);
  Values views;
  Values roots = connect_results(segment, acquired, result_slots, views);
  segment.spent = under(assumptions, [&] { return detach_spent(acquired, roots, ending.requiring_grad); });
  segment.compiled = std::make_shared<CompiledTrace>(acquired, roots, views, inputs_requiring_grad, backends_,
                                                     std::move(assumptions), std::move(users_traces));
  return segment;
}

}  // namespace fulmen::driver

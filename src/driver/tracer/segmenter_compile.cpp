// From the ops recorded since the last cut to a segment that can run.
#include <algorithm>

#include "driver/tracer/segmenter.h"
#include "ops/prims.h"
#include "passes/simplify/flatten.h"
#include "torch/arguments.h"

namespace fulmen::driver {
namespace {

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

Segment Segmenter::compile_segment(const std::function<UsersPasses::Context()>& describe) {
  Trace acquired = trace_;
  ValueSet used;
  for (const OpRef& op : acquired.ops) {
    for (const Value& operand : op->args.tensors()) used.insert(operand);
  }
  std::erase_if(acquired.inputs, [&](const Value& input) { return !used.contains(input); });
  std::vector<Slot> result_slots;
  for (const Tracked& entry : tracked_) {
    if (!entry.is_requested) continue;
    result_slots.push_back(entry.slot);
    acquired.outputs.push_back(value_of(entry.proxy));
  }

  Segment segment{.hooks = backends_.hooks, .in_inference_mode = is_inference_segment_};
  Tensors examples;
  ValueSet inputs_requiring_grad;
  auto add_input = [&](const Segment::Input& source) {
    const Value& input = acquired.inputs[segment.inputs.size()];
    if (std::ranges::count(written_, input) > 0) {
      segment.written.push_back(segment.inputs.size());
      if (!versioned_.contains(input)) segment.unversioned.push_back(segment.inputs.size());
    }
    examples.push_back(source.literal.is_valid() ? source.literal : call_.slots[source.slot]);
    if (torch::requires_grad(examples.back())) inputs_requiring_grad.insert(input);
    segment.inputs.push_back(source);
  };
  for (const Value& input : acquired.inputs) add_input(inputs_.at(input));

  Assumptions::Scope compiling(nullptr);
  Assumptions assumptions = scalars_.assumptions;
  std::vector<PassLog::Entry> history;
  if (UsersPasses::is_needed(backends_)) {
    UsersPasses::Context context = describe();
    context.example_inputs = torch::to_list(examples);
    for (size_t i = 0; i < examples.size(); ++i) {
      if (segment.inputs[i].literal.is_valid()) context.literals.append(i);
    }
    UsersPasses users =
        under(assumptions, [&] { return UsersPasses(acquired, inputs_requiring_grad, backends_, context); });
    acquired = users.result();
    history = users.traces();
    for (const nb::object& constant : users.constants()) add_input({.literal = constant});
  }
  collect_generators(acquired.ops, segment.generators);
  Values views;
  Values roots = connect_results(segment, acquired, result_slots, views);
  segment.spent = under(assumptions, [&] { return detach_spent(acquired, roots); });
  segment.compiled = std::make_shared<CompiledTrace>(acquired, roots, views, inputs_requiring_grad, backends_,
                                                     std::move(assumptions), std::move(history));
  return segment;
}

}  // namespace fulmen::driver

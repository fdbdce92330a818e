#include "driver/tracer/inner_backward.h"

#include <algorithm>

#include "base/error.h"
#include "driver/tracer/segmenter.h"
#include "ops/prims.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/derivatives.h"
#include "passes/autodiff/gradient_graph.h"
#include "passes/autodiff/history.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/mutation/functionalize.h"
#include "passes/simplify/instantiate.h"
#include "torch/bridge.h"
#include "torch/recorder/expansion.h"

namespace fulmen::driver {
namespace {

Trace opened_with_outputs(Trace trace, Values outputs) {
  trace.outputs = std::move(outputs);
  return open_for_autodiff(functionalize(trace));
}

void refuse_second_pass(const Trace& opened, const History& history) {
  ValueSet spent = spent_values(opened);
  if (std::ranges::none_of(history.ops, [&](const OpRef& op) { return spent.contains(op->result()); })) return;
  PyErr_SetObject(PyExc_RuntimeError, torch::bridge().second_backward_error().ptr());
  throw nb::python_error();
}

// The inputs of a trace that get gradients from its outputs.
Values active_sources(const Trace& opened, const ValueSet& active) {
  Values inputs = opened.inputs;
  std::erase_if(inputs, [&](const Value& input) { return !active.contains(input); });
  return History(opened, opened.outputs, inputs).reached;
}

bool defines(const Op& op, const Value& value) {
  return std::ranges::count(op.results, value) > 0 ||
         std::ranges::any_of(op.body, [&](const OpRef& inner) { return defines(*inner, value); });
}

// A composite such as `matmul` may give only a view of what it computes. It is then replaced by its body.
void bring_to_top_level(std::vector<OpRef>& ops, const Value& root) {
  auto maker = std::ranges::find_if(ops, [&](const OpRef& op) { return defines(*op, root); });
  if (maker == ops.end() || std::ranges::count((*maker)->results, root) > 0) return;
  std::vector<OpRef> body = (*maker)->body;
  bring_to_top_level(body, root);
  ops.insert(ops.erase(maker), body.begin(), body.end());
}

// As autograd lays out `.grad`.
TensorType gradient_type(const Value& target, const Value& earlier) {
  TensorType type = target.type();
  if (earlier) type.strides = earlier.strides();
  if (!is_dense(type)) type.strides = contiguous_strides(type.sizes);
  return type;
}

}  // namespace

bool InnerBackward::is_leaf(nb::handle proxy) {
  if (!torch::requires_grad(proxy) || segmenter_.is_inner_leaf(proxy)) return true;
  return segmenter_.proxies().at(proxy).is_realized() &&
         segmenter_.stage().ask([&] { return torch::is_true(segmenter_.real_tensor(proxy).attr("is_leaf")); });
}

nb::object InnerBackward::tensors_requiring_grad() {
  nb::list found;
  for (const ProxyTable::Entry& entry : segmenter_.proxies()) {
    bool may_be_leaf = entry.real.is_valid() || is_leaf(entry.proxy);
    if (may_be_leaf && torch::requires_grad(entry.proxy)) found.append(entry.proxy);
  }
  return found;
}

nb::object InnerBackward::find_history(nb::handle roots, nb::handle cotangents, nb::handle targets) {
  segmenter_.take_inputs(nb::make_tuple(roots, cotangents, targets));
  Values ends = segmenter_.values_of(torch::leaves(nb::make_tuple(roots, targets)));
  Trace opened = opened_with_outputs(segmenter_.trace(), ends);
  auto first_target = std::ssize(ends) - nb::len(targets);
  Values root_values(opened.outputs.begin(), opened.outputs.begin() + first_target);
  Values target_values = before_overwrites(opened, {opened.outputs.begin() + first_target, opened.outputs.end()});

  ValueMap<nb::handle> proxies;
  Values starts = segmenter_.trace().inputs;
  for (const ProxyTable::Entry& entry : segmenter_.proxies()) {
    bool is_inner_leaf = segmenter_.is_inner_leaf(entry.proxy);
    if (entry.is_realized() || is_inner_leaf) proxies[segmenter_.value_of(entry.proxy)] = entry.proxy;
    if (is_inner_leaf) starts.push_back(segmenter_.value_of(entry.proxy));
  }
  // An anchor has no proxy.
  std::erase_if(starts,
                [&](const Value& start) { return !segmenter_.requires_grad(start) || !proxies.contains(start); });
  // No history from before this segment can lead to a target that it has computed.
  auto is_input = [&](const Value& value) { return segmenter_.stage().find_input(value) != nullptr; };
  if (!target_values.empty() && std::ranges::none_of(target_values, is_input)) starts.clear();
  History whole(opened, root_values, starts);
  History wanted = target_values.empty() ? whole : History(opened, root_values, target_values);
  refuse_second_pass(opened, wanted);

  nb::list sources;
  history_stage_ = segmenter_.stage().index();
  direct_sources_ = whole.reached;
  prefix_.reset();
  // A root from an earlier segment is left to autograd, which must free its history.
  bool may_go_on = target_values.empty() && std::ranges::none_of(root_values, is_input);
  for (const Value& source : may_go_on ? follow_into_earlier_segments(whole.reached, proxies) : whole.reached)
    sources.append(proxies.at(source));
  if (segmenter_.stage().index() != history_stage_) return nb::none();
  for (size_t i = 0; i < target_values.size(); ++i) {
    // A view that was taken again after a write is no longer the value that its earlier uses read.
    const Value& original = ends[first_target + i];
    if (segmenter_.aliases().view_op(original) && target_values[i] != original) return nb::none();
    proxies[target_values[i]] = targets[i];
  }
  nb::list reached;
  for (const Value& target : target_values.empty() ? Values() : wanted.reached) reached.append(proxies.at(target));
  return nb::make_tuple(sources, reached);
}

// A model may read a mask's values just after its embedding. The little that came before is then recorded again.
Values InnerBackward::follow_into_earlier_segments(const Values& sources, const ValueMap<nb::handle>& proxies) {
  Values leaves;
  Values computed;
  for (const Value& source : sources) {
    nb::handle proxy = proxies.at(source);
    (segmenter_.proxies().real_behind(proxy).is_valid() || is_leaf(proxy) ? leaves : computed).push_back(source);
  }
  std::optional<Trace> prefix = computed.empty() ? std::nullopt : segmenter_.earlier_segments().cheap_history(computed);
  auto is_intact = [&](const Value& input) {
    return proxies.contains(input) && std::ranges::count(segmenter_.stage().written(), input) == 0;
  };
  if (!prefix || !std::ranges::all_of(prefix->inputs, is_intact)) return sources;
  nb::list operands;
  for (const Value& input : prefix->inputs) operands.append(proxies.at(input));
  segmenter_.take_inputs(operands);
  for (const Value& source : active_sources(*prefix, segmenter_.requiring_grad())) {
    if (std::ranges::count(leaves, source) == 0) leaves.push_back(source);
  }
  prefix_ = std::move(prefix);
  return leaves;
}

Values InnerBackward::append_gradients(const Values& roots, const Values& cotangents, const Values& targets,
                                       const ValueMap<Value>& earlier, bool keeps_graph) {
  Values starts;
  for (const Value& target : targets) starts.push_back(earlier.contains(target) ? earlier.at(target) : Value());
  Op call = segmenter_.builder().draft(kGradients, {roots, cotangents, targets, starts, keeps_graph});
  call.no_grad = true;
  call.checkpoint = 0;
  for (size_t i = 0; i < targets.size(); ++i)
    call.results.push_back(segmenter_.builder().new_value(gradient_type(targets[i], starts[i])));
  segmenter_.append([&] { segmenter_.builder().append(call); });
  return call.results;
}

// (roots, cotangents, targets, earlier, keeps_graph)
nb::object InnerBackward::record_gradients(nb::handle args) {
  segmenter_.take_inputs(args);
  if (segmenter_.stage().index() != history_stage_)
    throw Unsupported("a gradient overlaps a tensor that it has written to");
  auto values_in = [&](nb::handle proxies) {
    Values values;
    for (nb::handle proxy : proxies) values.push_back(proxy.is_none() ? Value() : segmenter_.value_of(proxy));
    return values;
  };
  Values targets = values_in(args[2]);
  ValueMap<Value> totals;
  auto update = [&](const Values& keys, const Values& gradients) {
    for (size_t i = 0; i < keys.size(); ++i) totals[keys[i]] = gradients[i];
  };
  update(targets, values_in(args[3]));
  bool keeps_graph = PyObject_IsTrue(nb::object(args[4]).ptr()) == 1;
  segmenter_.builder().line = segmenter_.capture().user_line();
  segmenter_.builder().no_grad = false;
  const Values& first = prefix_ ? direct_sources_ : targets;
  update(first, append_gradients(values_in(args[0]), values_in(args[1]), first, totals, keeps_graph));
  if (prefix_) {
    std::unordered_map<int, Expr> same_symbols;
    for (const Expr& symbol : symbols_in(*prefix_)) same_symbols[symbol_index(symbol)] = symbol;
    Values again;
    segmenter_.append([&] { again = instantiate(segmenter_.builder(), *prefix_, prefix_->inputs, same_symbols); });
    Values cotangents;
    for (const Value& source : direct_sources_) {
      if (std::ranges::count(targets, source) == 0) cotangents.push_back(totals.at(source));
    }
    Values behind = active_sources(*prefix_, segmenter_.requiring_grad());
    update(behind, append_gradients(again, cotangents, behind, totals, keeps_graph));
  }
  segmenter_.note_backward(keeps_graph);
  nb::list gradients;
  for (const Value& target : targets) gradients.append(segmenter_.make_proxy(totals.at(target)));
  return gradients;
}

nb::object InnerBackward::record_graph(nb::handle roots, nb::handle cotangents, nb::handle targets,
                                       bool allows_unused) {
  // Checkpoints know their ops by their places in the trace.
  auto is_checkpointed = [](const OpRef& op) { return op->checkpoint != 0; };
  if (std::ranges::any_of(segmenter_.trace().ops, is_checkpointed) || !segmenter_.functionalize_temporaries())
    return nb::none();
  auto values_in = [&](nb::handle proxies) { return segmenter_.values_of(torch::leaves(proxies)); };
  std::optional<Trace> graph = [&] {
    torch::Modes current = torch::Modes::current();
    torch::ModeScope scope(current, current.without_autocast());
    return gradient_graph(segmenter_.trace(), values_in(roots), values_in(cotangents), values_in(targets),
                          torch::try_composable_formula);
  }();
  if (!graph || (!allows_unused && std::ranges::count(graph->outputs, Value()) > 0)) return nb::none();
  segmenter_.reveal(free_values(*graph));
  segmenter_.append([&] {
    for (const OpRef& op : graph->ops) segmenter_.builder().append(op);
  });

  // As in eager, a gradient that is only passed on stays the same object.
  ValueMap<nb::object> known = {{Value(), nb::none()}};
  for (nb::handle cotangent : cotangents) known.emplace(segmenter_.value_of(cotangent), nb::borrow(cotangent));
  nb::list gradients;
  for (const Value& gradient : graph->outputs) {
    if (!known.contains(gradient)) known.emplace(gradient, segmenter_.make_proxy(gradient));
    gradients.append(known.at(gradient));
  }
  return gradients;
}

std::vector<size_t> detach_spent(Trace& acquired, Values& roots, const ValueSet& requiring_grad) {
  std::vector<size_t> positions;
  if (!calls_backward(acquired)) return positions;
  Trace opened = opened_with_outputs(acquired, roots);
  ValueSet spent = spent_values(opened);
  for (const OpRef& op : opened.ops) propagate_requires_grad(*op, spent);
  Builder b(acquired);
  b.line = acquired.ops.back()->line;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!requiring_grad.contains(roots[i]) || !spent.contains(opened.outputs[i])) continue;
    bring_to_top_level(acquired.ops, roots[i]);
    roots[i] = b.emit_one(prims::kDetach, {roots[i]});
    positions.push_back(i);
  }
  return positions;
}

}  // namespace fulmen::driver

#include "driver/tracer/function_transforms.h"

#include <algorithm>

#include "base/error.h"
#include "driver/tracer/closed_trace.h"
#include "ops/tensor.h"
#include "passes/autodiff/derivatives.h"
#include "passes/batching/vmap.h"
#include "passes/mutation/functionalize.h"
#include "passes/simplify/flatten.h"
#include "torch/arguments.h"
#include "torch/numbers/program_numbers.h"
#include "torch/recorder/expansion.h"

namespace fulmen::driver {
namespace {

using Region = TransformRegions::Kind;

Value alias(Builder& b, const Value& x) { return b.emit_one(prims::kPermute, {x, all_dims(x.rank())}); }

Value moved(Builder& b, const Value& x, int from, int to) {
  Dims order = all_dims(x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return ops::permute(b, x, order);
}

nb::list proxies(Segmenter& segmenter, const Values& values) {
  nb::list list;
  for (const Value& value : values) list.append(value ? segmenter.make_proxy(value) : nb::none());
  return list;
}

nb::tuple numbers_for(const ClosedTrace& code) {
  nb::list numbers;
  for (const Arg& symbol : code.symbols) numbers.append(torch::to_program(symbol));
  return nb::tuple(numbers);
}

// The function under the innermost transform, without mutation, and the ops that are to take its place.
class Replacement {
 public:
  Replacement(Segmenter& segmenter, nb::handle depth, nb::handle results) : segmenter_(segmenter) {
    Values outputs = segmenter.use(results);
    function = segmenter.regions().function_at(nb::cast<size_t>(depth));
    function.outputs = outputs;
    Values outside = free_values(function);
    for (const Value& output : outputs) is_handed_through.push_back(std::ranges::count(outside, output) > 0);
    replacement_.next_name = function.next_name;
    b.line = segmenter.builder().line;
    is_hidden = !torch::Modes::current().grad;
  }

  // Only reverse mode heeds no_grad, so under it the others must remove writes as if gradients were on.
  void look_through_no_grad() {
    auto is_active = [&](const Value& value) { return segmenter_.requires_grad(value); };
    bool matters =
        std::ranges::any_of(function.inputs, is_active) || std::ranges::any_of(free_values(function), is_active);
    is_hidden &= !matters || !computes_with_grad(function.ops);
    if (is_hidden || !matters) function.ops = with_grad_mode(function.ops, true);
  }

  void remove_mutation() {
    Trace whole = function;
    std::ranges::copy(free_values(whole), std::back_inserter(whole.inputs));
    check_writes(whole);
    Trace functional = functionalize(whole, Views::kOpened, Parts::kMerged);
    function.outputs = functional.outputs;
    function.ops.clear();
    for (const OpRef& op : functional.ops) (op->is(prims::kWrite) ? writes : function.ops).push_back(op);
  }

  void append(const std::vector<OpRef>& ops) {
    for (const OpRef& op : ops) b.append(op);
  }

  // Gives proxies for the function's outputs, and None for one from outside that is handed through as it is.
  nb::list close() {
    append(writes);
    ValueMap<const Op*> made_by = producers(replacement_);
    for (size_t i = 0; i < function.outputs.size(); ++i) {
      Value& output = function.outputs[i];
      if (is_handed_through[i]) {
        output = {};
      } else if (!made_by.contains(output)) {
        output = alias(b, output);
      }
    }
    segmenter_.regions().close(is_hidden ? with_grad_mode(replacement_.ops, false) : replacement_.ops);
    return proxies(segmenter_, function.outputs);
  }

 private:
  void check_writes(const Trace& whole) const {
    const Aliases& outer = segmenter_.aliases();
    ValueSet changed = segmenter_.regions().written_roots(whole.ops);
    ValueSet seen;
    for (const Value& input : whole.inputs) {
      if (!changed.contains(outer.root(input))) continue;
      if (!is_dense(input.type()) || !seen.insert(outer.root(input)).second)
        throw Unsupported(
            "a transformed function writes to a tensor that is not dense, or that it also sees as another");
    }
  }

  Segmenter& segmenter_;
  Trace replacement_;

 public:
  Builder b{replacement_};
  Trace function;                       // Its inputs are the transformed arguments.
  std::vector<OpRef> writes;            // To tensors from outside.
  std::vector<bool> is_handed_through;  // For each output.
  bool is_hidden = false;               // From autograd and from outer reverse transforms.
};

// Passes trace PyTorch's own rules, which must not see the program's autocast or no_grad.
template <class Pass>
auto in_plain_modes(const Pass& pass) {
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.without_autocast().with_grad(true));
  return pass();
}

nb::object enter_derivative(Segmenter& segmenter, nb::handle primals, bool is_reverse) {
  if (segmenter.in_inference_mode) throw Unsupported("it takes a derivative in inference mode");
  Values values = segmenter.use(primals);
  size_t depth = segmenter.regions().open(is_reverse ? Region::kReverse : Region::kForward, [&] {
    for (Value& value : values) value = alias(segmenter.builder(), value);
    return values;
  });
  return nb::make_tuple(depth, proxies(segmenter, values));
}

// As in torch.func, the function may write to its other arguments and to nothing else.
void prepare_reverse(Replacement& r, const Segmenter& segmenter, nb::handle arguments) {
  r.remove_mutation();
  ValueSet writable;
  for (const nb::object& proxy : torch::leaves(arguments))
    writable.insert(segmenter.aliases().root(segmenter.value_of(proxy)));
  for (const Value& primal : r.function.inputs) writable.erase(segmenter.aliases().root(primal));
  for (const OpRef& write : r.writes) {
    if (!writable.contains(segmenter.aliases().root(write->args[0].tensor())))
      throw Unsupported("a function writes to a tensor that it captured or is differentiated by");
  }
}

// The first `count` results are differentiated, and the rest only passed on.
Trace first_outputs(Trace function, size_t count) {
  function.outputs.resize(count);
  return function;
}

nb::object leave_grad(Segmenter& segmenter, nb::handle depth, nb::handle results, nb::handle arguments) {
  Replacement r(segmenter, depth, results);
  prepare_reverse(r, segmenter, arguments);
  Value one = ops::full_like(r.b, r.function.outputs[0], 1);
  Trace backward =
      in_plain_modes([&] { return vjp(first_outputs(r.function, 1), {one}, torch::trace_composable_formula); });
  r.append(reveal(r.function, free_values(backward)).ops);
  r.append(backward.ops);
  nb::list outputs = r.close();
  return nb::make_tuple(outputs, proxies(segmenter, backward.outputs));
}

nb::object leave_vjp(Segmenter& segmenter, nb::handle depth, nb::handle results, size_t count, nb::handle arguments) {
  Replacement r(segmenter, depth, results);
  prepare_reverse(r, segmenter, arguments);
  Trace function = first_outputs(r.function, count);
  Values cotangents;
  for (const Value& output : function.outputs)
    cotangents.push_back(r.b.new_value(contiguous_type(output.dtype(), output.device(), output.sizes())));
  Trace backward = in_plain_modes([&] { return vjp(function, cotangents, torch::trace_composable_formula); });
  Values saved;
  ClosedTrace pullback(function, backward, saved);
  r.append(reveal(function, saved).ops);
  // The program may write to any of them before it calls the pullback. Copies that turn out needless are dropped.
  for (Value& value : saved)
    value = is_dense(value.type()) ? ops::copy(r.b, value, value.strides()) : alias(r.b, value);
  nb::list outputs = r.close();
  nb::tuple numbers = numbers_for(pullback);
  return nb::make_tuple(outputs, std::move(pullback), proxies(segmenter, saved), numbers);
}

nb::object call_closed(Segmenter& segmenter, nb::handle code, nb::handle operands, nb::handle numbers) {
  Values values = segmenter.use(operands);
  segmenter.builder().no_grad = !torch::Modes::current().grad;
  segmenter.append([&] { values = nb::cast<const ClosedTrace&>(code).record(segmenter.builder(), values, numbers); });
  return proxies(segmenter, values);
}

nb::object leave_jvp(Segmenter& segmenter, nb::handle depth, nb::handle results, size_t count, nb::handle tangents) {
  Values directions = segmenter.use(tangents);
  Replacement r(segmenter, depth, results);
  r.look_through_no_grad();
  r.remove_mutation();
  if (!r.writes.empty()) throw Unsupported("under jvp, it writes to a tensor from outside");
  Trace function = first_outputs(r.function, count);
  Trace forward = in_plain_modes(
      [&] { return jvp(function, directions, torch::trace_composable_formula, torch::apply_forward_rule); });
  r.append(reveal(function, free_values(forward)).ops);
  r.append(forward.ops);
  nb::list outputs = r.close();
  return nb::make_tuple(outputs, proxies(segmenter, forward.outputs));
}

// Each argument is a view of its batch's first example. Nothing is left that reads it.
nb::object enter_vmap(Segmenter& segmenter, nb::handle tensors, nb::handle dims) {
  Values values = segmenter.use(tensors);
  size_t depth = segmenter.regions().open(Region::kMapped, [&] {
    Builder& b = segmenter.builder();
    for (size_t i = 0; i < values.size(); ++i) {
      Value batch = moved(b, values[i], nb::cast<int>(dims[i]), 0);
      values[i] = ops::squeeze(b, b.emit_one(prims::kSlice, {batch, 0, 0, 1, 1}), {0});
    }
    return values;
  });
  return nb::make_tuple(depth, proxies(segmenter, values));
}

Value batch_behind(const Aliases& aliases, const Value& example) {
  return aliases.view_op(aliases.view_op(example)->args[0].tensor())->args[0].tensor();
}

nb::object leave_vmap(Segmenter& segmenter, nb::handle depth, nb::handle results, nb::handle dims,
                      const std::string& randomness) {
  Replacement r(segmenter, depth, results);
  r.look_through_no_grad();
  Values free = free_values(r.function);
  r.remove_mutation();
  ValueMap<Value> batched;
  for (const Value& example : r.function.inputs) batched[example] = batch_behind(segmenter.aliases(), example);
  Batch batch{batched.at(r.function.inputs[0]).size(0), randomness == "same"        ? Randomness::kSame
                                                        : randomness == "different" ? Randomness::kDifferent
                                                                                    : Randomness::kError};
  std::ranges::move(std::exchange(r.writes, {}), std::back_inserter(r.function.ops));
  in_plain_modes([&] { vmap(r.b, r.function.ops, batch, batched, torch::pytorch_batching()); });

  r.b.no_grad = false;
  Values outputs;
  for (const Value& output : r.function.outputs) {
    nb::object dim = dims[outputs.size()];
    bool varies = batched.contains(output);
    if (dim.is_none()) {
      if (varies) throw Unsupported("a result of vmap differs between examples, and its `out_dims` is None");
      outputs.push_back(output);
      continue;
    }
    r.is_handed_through[outputs.size()] = false;
    Shape sizes = batched_sizes(batch.size, output);
    Value all = varies ? batched.at(output) : ops::broadcast(r.b, output, sizes);
    // `zeros_like(x)` reads nothing of `x`, yet each example has its own.
    if (!varies && std::ranges::count(free, output) == 0) all = ops::copy(r.b, all, contiguous_strides(sizes));
    outputs.push_back(moved(r.b, all, 0, nb::cast<int>(dim)));
  }
  r.function.outputs = outputs;
  return r.close();
}

nb::object enter_subgraph(Segmenter& segmenter, nb::handle tensors, nb::handle indexing_forms) {
  Values values = segmenter.use(tensors);
  segmenter.regions().indexing_forms = nb::borrow<nb::dict>(indexing_forms);
  size_t depth = segmenter.regions().open(Region::kSubgraph, [&] {
    for (Value& value : values) value = alias(segmenter.builder(), value);
    return values;
  });
  return nb::make_tuple(depth, proxies(segmenter, values));
}

// A literal has no proxy, and a segment can give only a view of it.
nb::object proxy_outside(Segmenter& segmenter, Value value) {
  for (const ProxyTable::Entry& entry : segmenter.proxies()) {
    if (segmenter.value_of(entry.proxy) == value) return nb::borrow(entry.proxy);
  }
  segmenter.append([&] { value = alias(segmenter.builder(), value); });
  return segmenter.make_proxy(value);
}

nb::object leave_subgraph(Segmenter& segmenter, nb::handle depth, nb::handle results) {
  Replacement r(segmenter, depth, results);
  r.remove_mutation();
  if (!r.writes.empty() || segmenter.regions().has_side_effects()) segmenter.regions().inline_subgraphs();
  Builder b(r.function);
  b.line = r.b.line;
  for (Value& output : r.function.outputs) output = ops::copy(b, output, preserved_strides(output.type()));
  Values captured;
  ClosedTrace code({}, r.function, captured);
  Options options = segmenter.options();
  options.fullgraph = options.arguments_vary = options.only_rehearses = false;
  code.options = std::make_shared<const Options>(std::move(options));
  bool is_random = std::ranges::any_of(flatten(code.trace).ops, [](const OpRef& op) { return op->has(kRandom); });
  segmenter.regions().close({});

  nb::list operands;
  for (const Value& value : captured) operands.append(proxy_outside(segmenter, value));
  nb::tuple numbers = numbers_for(code);
  return nb::make_tuple(std::move(code), operands, numbers, is_random);
}

}  // namespace

nb::object transform_function(Segmenter& segmenter, const std::string& request, nb::handle args) {
  auto count = [&] { return nb::cast<size_t>(args[2]); };
  if (request == "is_transforming") return nb::bool_(segmenter.is_transforming());
  if (request == "enter_derivative") return enter_derivative(segmenter, args[0], torch::is_true(args[1]));
  if (request == "leave_grad") return leave_grad(segmenter, args[0], args[1], args[2]);
  if (request == "leave_vjp") return leave_vjp(segmenter, args[0], args[1], count(), args[3]);
  if (request == "leave_jvp") return leave_jvp(segmenter, args[0], args[1], count(), args[3]);
  if (request == "call_closed") return call_closed(segmenter, args[0], args[1], args[2]);
  if (request == "can_open_subgraph") return nb::bool_(segmenter.regions().can_open_subgraph());
  if (request == "is_mapped") return nb::bool_(segmenter.regions().follows_arguments(segmenter.use(args), true));
  if (request == "enter_subgraph") return enter_subgraph(segmenter, args[0], args[1]);
  if (request == "leave_subgraph") return leave_subgraph(segmenter, args[0], args[1]);
  if (request == "inline_subgraphs") {
    segmenter.regions().inline_subgraphs();
    return nb::none();
  }
  if (request == "enter_vmap") return enter_vmap(segmenter, args[0], args[1]);
  FULMEN_CHECK(request == "leave_vmap", "no such request: ", request);
  return leave_vmap(segmenter, args[0], args[1], args[2], torch::text_of(args[3]));
}

}  // namespace fulmen::driver

#include "torch/recorder/recorder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "ops/aten/pointwise.h"
#include "ops/known.h"
#include "ops/partial_write.h"
#include "ops/restride.h"
#include "ops/tensor.h"
#include "passes/autodiff/autodiff.h"
#include "symbolic/limits.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/modes.h"
#include "torch/numbers/scalars.h"
#include "torch/numbers/symbolic_node.h"
#include "torch/recorder/users_ops.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

// What eager refuses between the target of an in-place op and its operands.
bool partly_overlap(const Aliases& aliases, const Value& a, const Value& b) {
  if (aliases.root(a) != aliases.root(b) || !is_dense(a.type()) || !is_dense(b.type())) return false;
  Expr distance = 0;
  for (const OpRef& view : aliases.path(b)) distance = distance + prims::view_offset(*view);
  for (const OpRef& view : aliases.path(a)) distance = distance - prims::view_offset(*view);
  if (distance == 0 && a.sizes() == b.sizes() && same_layout(a.type(), b.type())) return false;
  return distance < a.numel() && 0 - distance < b.numel();
}

// `as_strided_` as composites use it: to choose the strides of dimensions of size one.
Values restride_ones(Builder& b, const Args& args) {
  const Value& x = args[0].tensor();
  require(args[1].shape() == x.sizes() && args[3].is_none());
  return {ops::restride_ones(b, x, args[2].shape())};
}

const OpInfo kSameElements = {
    .module = "ltorch", .name = "as_strided", .family = Family::kComposite, .decompose = restride_ones};

nb::object new_proxy(const TensorType& type, bool requires_grad) {
  return bridge().make_proxy(to_python(type.sizes), to_python(type.strides), to_python(type.dtype),
                             to_python(type.device), requires_grad);
}

bool has_symbolic_sizes(const Args& args) {
  return std::ranges::any_of(args.tensors(), [](const Value& operand) { return is_symbolic(operand.type()); });
}

// Whatever is recorded beneath an operator, and later derived from it, keeps that operator's name.
class OutermostOperation {
 public:
  OutermostOperation(SourceLine& line, std::string_view name) : line_(line), outer_(line.operation) {
    if (outer_.empty()) line.operation = name;
  }
  OutermostOperation(const OutermostOperation&) = delete;
  OutermostOperation& operator=(const OutermostOperation&) = delete;
  ~OutermostOperation() { line_.operation = outer_; }

 private:
  SourceLine& line_;
  std::string_view outer_;
};

}  // namespace

Recorder::Recorder(Trace& trace) : builder_(trace) {
  mode_ = bridge().recording_mode(nb::cpp_function(
      [this](nb::handle overload, nb::handle args, nb::handle kwargs) { return dispatch(overload, args, kwargs); }));
}

// A traceback may keep the mode alive.
Recorder::~Recorder() {
  nb::error_scope pending;
  if (PyObject_SetAttrString(mode_.ptr(), "_handler", Py_None) != 0) PyErr_Clear();
}

nb::object Recorder::record(nb::handle function, nb::handle args, nb::handle kwargs, bool with_autograd) {
  Modes modes = Modes::current();
  builder_.default_dtype = dtype_from(modes.default_dtype).value_or(DType::kF32);
  is_autocast_live_ = modes.has_autocast();
  tracks_gradients_ = !with_autograd;
  depth_ = 0;
  gives_views_ = true;
  just_made_ = {};
  is_declined_ = has_raised_ = saw_mutation_ = saw_randomness_ = saw_value_read_ = saw_unknown_sizes_ = false;
  saw_metadata_change_ = false;
  nb::object result;
  std::vector<OpRef> ops;
  int outer_modes = bridge().dispatch_mode_count();
  try {
    ops = builder_.collect([&] { result = mode_.attr("run")(function, args, kwargs, with_autograd); });
  } catch (const nb::python_error& error) {
    bridge().leave_dispatch_modes(outer_modes);
    if (!failure_ && is_interruption(error)) throw;
    has_raised_ = !std::exchange(is_declined_, true);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (is_declined_) return {};
  for (const nb::object& leaf : leaves(result)) {
    if (!is_tensor(leaf)) continue;
    // A factory sets `requires_grad` behind the dispatcher's back.
    if (!is_proxy(leaf) || (tracks_gradients_ && requires_grad(leaf) != active_.contains(value_of(leaf)))) return {};
  }
  for (OpRef& op : ops) builder_.append(std::move(op));
  return result;
}

nb::object Recorder::record_or_pin(nb::handle function, nb::handle args, nb::handle kwargs, bool with_autograd) {
  const Op* reused = reused_;
  nb::object result = record(function, args, kwargs, with_autograd);
  if (result.is_valid() || !has_raised_ || !has_symbols()) return result;
  // A proxy keeps its symbolic sizes even once they are known, so a twin takes its place.
  bool has_changed = false;
  std::unordered_map<PyObject*, nb::object> twins;
  nb::object plain = map_leaves(nb::make_tuple(args, kwargs), [&](nb::handle leaf) {
    std::optional<Arg> number = symbolic_from(leaf);
    if (!number && (!is_proxy(leaf) || !is_symbolic(value_of(leaf).type()))) return nb::borrow(leaf);
    has_changed = true;
    if (number) return pin(*number);
    pin_sizes(value_of(leaf).type());
    nb::object& twin = twins[leaf.ptr()];
    if (twin.is_valid()) return twin;
    twin = make_proxy(value_of(leaf));
    if (is_lazy(leaf)) set_lazy_bits(twin, bridge().is_conj(leaf), bridge().is_neg(leaf));
    return twin;
  });
  reused_ = reused;
  if (!has_changed || !(result = record(function, plain[0], plain[1], with_autograd)).is_valid()) return {};
  for (const auto& [original, twin] : twins) {
    if (value_of(twin) != value_of(original)) throw Unsupported("a tensor of symbolic size changes its shape in place");
  }
  return map_leaves(result, [&](nb::handle leaf) {
    auto found = std::ranges::find_if(twins, [&](const auto& entry) { return entry.second.is(leaf); });
    return found == twins.end() ? nb::borrow(leaf) : nb::borrow(found->first);
  });
}

nb::object Recorder::dispatch(nb::handle overload, nb::handle args, nb::handle kwargs) {
  try {
    if (nb::isinstance(overload, bridge().traceable_callable)) return record_users_operator(overload, args, kwargs);
    OutermostOperation naming(builder_.line, Operator::of(overload).composite->name);
    return record_op(overload, args, kwargs);
  } catch (const nb::python_error&) {
    throw;
  } catch (const Declined&) {
    is_declined_ = true;
  } catch (const Inexpressible&) {
    is_declined_ = true;
  } catch (...) {
    failure_ = std::current_exception();
  }
  throw std::runtime_error("this operation cannot be recorded");
}

nb::object Recorder::record_op(nb::handle overload, nb::handle python_args, nb::handle kwargs) {
  const Operator& op = Operator::of(overload);
  saw_mutation_ |= op.mutates;
  saw_randomness_ |= op.may_be_random;
  saw_value_read_ |= op.reads_values;
  saw_metadata_change_ |= op.changes_metadata && depth_ == 0;
  require(!op.must_run_eagerly);
  builder_.no_grad = tracks_gradients_ && !bridge().is_grad_enabled();
  if (op.target == "aten::lift_fresh") return record_literal(python_args[0]);

  Args args = args_from(python_args, kwargs, [&](nb::handle tensor) { return value_of(tensor); });
  // PyTorch detaches what a factory has just made, only to get a tensor object of its own.
  if (op.target == "aten::detach" && args[0] == Arg(just_made_) && !requires_grad(python_args[0])) {
    return make_proxy(just_made_);
  }
  before_op(op, args);
  if (concerns_lazy_views(op, python_args, kwargs)) return record_with_lazy_views(overload, args, python_args, kwargs);
  if (op.changes_metadata) return record_metadata_change(op, args, python_args[0]);
  // On CUDA this op has no autocast rule, but those beneath it do.
  bool casts_inside = is_autocast_live_ && op.target == "aten::cross_entropy_loss" && is_half(args[0].tensor().dtype());
  bool is_filled = op.leaves_memory_unset && bridge().is_deterministic();  // As PyTorch sees fit.
  if (std::optional<Values> results = try_known(casts_inside || is_filled ? nullptr : op.known, args)) {
    nb::list proxies;
    for (const Value& result : *results) proxies.append(make_proxy(result));
    if (op.returns_list) return proxies;
    return op.returns_tuple ? nb::object(nb::tuple(proxies)) : nb::object(proxies[0]);
  }
  for (const nb::object* function : {&op.symbolic_decomposition, &op.decomposition}) {
    if (function->is_none() || (function != &op.decomposition && !has_symbolic_sizes(args))) continue;
    nb::object result =
        record_composite(op, args, [&] { return record_decomposition(op, *function, python_args, kwargs); });
    if (result.is(Py_NotImplemented)) continue;
    if (op.may_alias && gives_views_ && is_proxy(result) && is_proxy(python_args[0]))
      follow_layout_copy(op, args[0].tensor(), value_of(result));
    return result;
  }
  if (!op.mutates) return record_opaque(op, args, python_args, kwargs);
  return record_composite(op, args, [&] { return record_in_place(op, args, python_args, kwargs); });
}

nb::object Recorder::record_users_operator(nb::handle symbol, nb::handle python_args, nb::handle kwargs) {
  require(tracks_gradients_);  // PyTorch's autograd cannot see into it.
  builder_.no_grad = !Modes::current().grad;
  Args args = args_from(python_args, kwargs, [&](nb::handle tensor) { return value_of(tensor); });
  nb::object returned;
  commit([&] { returned = emit_users_operator(builder_, symbol, args, active_); });
  return map_leaves(returned, [&](nb::handle leaf) {
    return nb::isinstance<Value>(leaf) ? make_proxy(nb::cast<Value>(leaf)) : nb::borrow(leaf);
  });
}

nb::object Recorder::record_data(nb::handle proxy) {
  Value alias;
  commit([&] { alias = builder_.emit_one(prims::kDetach, {value_of(proxy), true}); });
  return make_proxy(alias);
}

nb::object Recorder::record_literal(nb::handle tensor) {
  if (is_proxy(tensor)) return nb::borrow(tensor);
  require(bridge().is_plain_tensor(tensor));
  TensorType type = type_of(tensor);
  Value fresh;
  commit([&] {
    if (type.rank() == 0 && is_basic(type.dtype)) {
      Arg number = args_from(nb::make_tuple(tensor.attr("item")()), nb::dict(), {})[0];
      fresh = ops::full(builder_, {}, number, type.dtype, type.device);
    } else {
      ++escapes_;
      fresh = ops::copy(builder_, literal(tensor), type.strides);
    }
  });
  return make_proxy(fresh);
}

// Eager lets a CPU tensor with no dimensions join GPU tensors. If it is a constant, it is made on the GPU instead.
Args Recorder::with_constants_moved(const OpInfo& known, const Args& args) {
  Values operands = args.tensors();
  auto on_gpu = std::ranges::find_if(operands, [](const Value& value) { return value.device().is_cuda(); });
  if (on_gpu == operands.end() || constants_.empty()) return args;
  return args.with_tensors([&](const Value& value) {
    auto constant = constants_.find(value);
    if (constant == constants_.end()) return value;
    // Arithmetic would round it to the half type there, and does not from here.
    if (is_half(on_gpu->dtype()) && value.dtype() != on_gpu->dtype() && known.keeps_host_scalar) return value;
    return ops::full(builder_, {}, constant->second, value.dtype(), on_gpu->device());
  });
}

std::optional<Values> Recorder::try_known(const OpInfo* known, const Args& args) {
  auto is_basic_tensor = [](const Value& value) { return is_basic(value.dtype()); };
  if (known == nullptr || !std::ranges::all_of(args.tensors(), is_basic_tensor)) return std::nullopt;
  if (reused_ != nullptr && reused_->info == known) return std::exchange(reused_, nullptr)->results;
  Values results;
  std::vector<OpRef> ops;
  try {
    ops = builder_.collect([&] { results = builder_.emit(*known, with_constants_moved(*known, args)); });
  } catch (const Declined&) {
    return std::nullopt;
  } catch (const Inexpressible&) {
    return std::nullopt;
  } catch (const std::bad_variant_access&) {  // An argument of a kind that the rule does not take.
    return std::nullopt;
  }
  for (const OpRef& op : ops) {
    follow(op);
    builder_.append(op);
  }
  return results;
}

nb::object Recorder::record_composite(const Operator& op, const Args& args,
                                      const std::function<nb::object()>& record_body) {
  Op whole = builder_.draft(*op.composite, args);
  int escapes = escapes_;
  nb::object returned;
  whole.body = builder_.collect([&] { returned = record_body(); });
  if (escapes != escapes_ || whole.body.empty()) {
    for (OpRef& inner : whole.body) builder_.append(std::move(inner));
    return returned;
  }
  Values operands = args.tensors();
  ValueSet seen(operands.begin(), operands.end());
  std::vector<nb::object> flat = leaves(returned);
  for (size_t position = 0; position < flat.size(); ++position) {
    if (!is_tensor(flat[position]) || !seen.insert(value_of(flat[position])).second) continue;
    whole.results.push_back(value_of(flat[position]));
    whole.result_positions.push_back(static_cast<int>(position));
  }
  if (whole.results.size() == flat.size()) whole.result_positions.clear();
  whole.no_grad = false;  // Its body has the say.
  builder_.append(std::move(whole));
  return returned;
}

// In eager, autocast applies beneath an op unless the op itself has an autocast rule.
nb::object Recorder::record_decomposition(const Operator& op, nb::handle function, nb::handle args, nb::handle kwargs) {
  bool outer = is_autocast_live_;
  is_autocast_live_ = outer && !is_true(op.facts.attr("has_autocast_rule")(args));
  bool outer_gives_views = std::exchange(gives_views_, gives_views_ && op.may_alias);
  ++depth_;
  nb::object result = mode_.attr("decompose")(function, args, kwargs, is_autocast_live_);
  --depth_;
  gives_views_ = outer_gives_views;
  is_autocast_live_ = outer;
  return result;
}

nb::object Recorder::record_in_place(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs) {
  auto is_of_input = [&](const Value& target) { return !computed_.contains(aliases_.root(target)); };
  // A rule would compute, and later store, the elements that are not selected too.
  bool stays_whole = selector_count(op.target) > 0 && tracks_gradients_ && is_of_input(args[0].tensor());
  if (std::optional<Values> results = try_known(stays_whole ? nullptr : op.known_out_of_place, args)) {
    const Value& target = args[0].tensor();
    const Value& result = results->front();
    for (const Value& operand : args.tensors()) require(!partly_overlap(aliases_, target, operand));
    require(result.sizes() == target.sizes() && ops::category(result.dtype()) <= ops::category(target.dtype()));
    commit([&] { builder_.emit(prims::kWrite, {target, ops::convert(builder_, result, target.dtype())}); });
    return python_args[0];
  }
  std::vector<nb::object> targets = leaves(op.facts.attr("mutated")(python_args, kwargs));
  // A custom operator may change any part of an input, so it must be given the input itself.
  if (const OpInfo& info = op.opaque(false); info.in_place == nullptr && !op.target.starts_with("aten::")) {
    for (const nb::object& target : targets) require(target.is_none() || !is_of_input(value_of(target)));
  }
  nb::object copies_and_result = record_opaque(op, args, python_args, kwargs);
  std::vector<nb::object> copies = leaves(copies_and_result[0]);
  commit([&] {
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!targets[i].is_none()) builder_.emit(prims::kWrite, {value_of(targets[i]), value_of(copies[i])});
    }
  });
  return map_leaves(copies_and_result[1], [&](nb::handle leaf) {
    auto copy = std::ranges::find_if(copies, [&](const nb::object& candidate) { return candidate.is(leaf); });
    return copy == copies.end() ? nb::borrow(leaf) : targets[copy - copies.begin()];
  });
}

nb::object Recorder::record_metadata_change(const Operator& op, const Args& args, nb::handle proxy) {
  if (op.target == "aten::detach_" && !requires_grad(proxy)) return nb::borrow(proxy);
  const OpInfo* known = op.target == "aten::as_strided_" ? &kSameElements : op.known_out_of_place;
  std::optional<Values> view = allow_rebinding(proxy) ? try_known(known, args) : std::nullopt;
  require(view.has_value());
  ++escapes_;
  const Value& value = view->front();
  bridge().restride_proxy(proxy, to_python(value.sizes()), to_python(value.strides()));
  rebind(proxy, value);
  return nb::borrow(proxy);
}

void Recorder::rebind(nb::handle proxy, const Value& value) {
  proxies_.at(proxy.ptr()).value = value;
  if (tracks_gradients_) set_requires_grad(proxy, active_.contains(value));
}

void Recorder::retype(nb::handle proxy, const Value& value) {
  bridge().retype_proxy(proxy, new_proxy(value.type(), false));
  rebind(proxy, value);
}

void Recorder::commit(const std::function<void()>& build) {
  for (const OpRef& op : builder_.collect(build)) {
    follow(op);
    builder_.append(op);
  }
}

// The innermost op that copies has the say: `ravel` copies where `contiguous` does, not where `reshape` does.
void Recorder::follow_layout_copy(const Operator& op, const Value& source, const Value& result) {
  Value copy = aliases_.root(result);
  if (!is_symbolic(source.type()) || copy == aliases_.root(source) || copy == std::exchange(last_copy_, copy)) return;
  if (source.dtype() != result.dtype() || source.device() != result.device()) return;
  bool was_asked_for = op.composite->name == "to" && same_layout(source.type(), result.type());
  if (was_asked_for || allow_layout_copy(source, result)) return;
  PyErr_SetString(PyExc_RuntimeError, "whether this call copies depends on symbolic sizes");
  throw nb::python_error();
}

void Recorder::follow(const OpRef& op) {
  if (op->is(prims::kWrite)) return follow_write(*op);
  for (const OpRef& inner : op->body) follow(inner);
  if (op->body.empty()) aliases_.add(op);
  if (op->is(prims::kFull) && op->result().rank() == 0 && !op->result().device().is_cuda()) {
    constants_[op->result()] = op->args[1];
  }
  if (op->results.size() == 1 && !aliases_.view_op(op->result())) just_made_ = op->result();
  computed_.insert(op->results.begin(), op->results.end());
  if (!tracks_gradients_ || (!op->body.empty() && !op->info->derivative)) return;
  for (const Value& result : op->results) active_.erase(result);  // A rule overrides the body.
  propagate_requires_grad(*op, active_);
}

// Declines the writes that a functional trace cannot express, and those that autograd must see or may refuse.
void Recorder::follow_write(const Op& write) {
  saw_mutation_ = true;
  const Value& target = write.args[0].tensor();
  Value root = aliases_.root(target);
  bool is_tracked = !write.no_grad && (active_.contains(target) || active_.contains(write.args[1].tensor()));
  constants_.erase(root);
  before_write(root);
  require(is_dense(root.type()));
  bool through_data = false;
  for (const OpRef& view : aliases_.path(target)) {
    require(view->is(Family::kView) && !view->is(prims::kExpand));
    through_data |= view->is(prims::kDetach) && !view->args[1].is_none();
    require(!is_tracked || (!view->no_grad && !view->is(prims::kDetach)));
  }
  require(computed_.contains(root) || (!is_tracked && allow_input_write(root, through_data)));
  if (!is_tracked || !active_.insert(root).second) return;
  for (const auto& [object, proxy] : proxies_) {
    if (aliases_.root(proxy.value) != root) continue;
    for (const OpRef& view : aliases_.path(proxy.value)) propagate_requires_grad(*view, active_);
    set_requires_grad(object, active_.contains(proxy.value));
  }
}

nb::object Recorder::make_proxy(const Value& value) {
  nb::object proxy = new_proxy(value.type(), active_.contains(value));
  proxies_[proxy.ptr()] = {proxy, value};
  on_new_proxy(proxy);
  return proxy;
}

const Value& Recorder::value_of(nb::handle proxy) const {
  auto found = proxies_.find(proxy.ptr());
  require(found != proxies_.end());
  return found->second.value;
}

Value Recorder::literal(nb::handle /*tensor*/) { throw Declined(); }

void Recorder::set_requires_grad(nb::handle proxy, bool requires_grad) {
  if (torch::requires_grad(proxy) != requires_grad) bridge().set_proxy_requires_grad(proxy, requires_grad);
  if (requires_grad) {
    active_.insert(value_of(proxy));
  } else {
    active_.erase(value_of(proxy));
  }
}

void Recorder::start_afresh() {
  aliases_ = {};
  computed_.clear();
  constants_.clear();
}

}  // namespace fulmen::torch

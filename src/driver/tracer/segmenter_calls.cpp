// One call of PyTorch: recorded if it can be, and otherwise made for real between two stages.
#include <algorithm>
#include <deque>
#include <limits>

#include "base/error.h"
#include "base/progress.h"
#include "driver/tracer/segmenter.h"
#include "interpreter/refusal.h"
#include "ops/prims.h"
#include "torch/arrays.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostOps = 100'000;

constexpr size_t kOpsForEachReport = 16;

std::vector<nb::object> tensors_in(nb::handle args, nb::handle kwargs) {
  std::vector<nb::object> found = torch::leaves(nb::make_tuple(args, kwargs));
  std::erase_if(found, [](const nb::object& leaf) { return !torch::is_tensor(leaf); });
  return found;
}

bool is_among(const std::vector<nb::object>& objects, nb::handle object) {
  return std::ranges::any_of(objects, [&](nb::handle other) { return other.is(object); });
}

bool has_stand_in(nb::handle result) {
  if (torch::is_tensor(result)) return !obstacle_of(result);
  return torch::can_be_symbolic(result) || torch::is_array_result(result);
}

nb::handle symbolic_form(nb::handle function, nb::handle args, nb::handle kwargs) {
  PyObject* form = PyDict_GetItem(torch::bridge().symbolic_forms.ptr(), function.ptr());
  auto is_symbolic = [](nb::handle leaf) { return torch::program_number_type(leaf) != nullptr; };
  return form != nullptr && std::ranges::any_of(torch::leaves(nb::make_tuple(args, kwargs)), is_symbolic) ? form
                                                                                                          : function;
}

bool reshapes_by_pinned_number(nb::handle function, const std::vector<int>& pinned, const torch::Scalars& scalars) {
  if (std::ranges::none_of(pinned, [&](int symbol) { return scalars.is_programs_number(symbol); })) return false;
  std::string name = torch::bridge().name_of(function);
  return name.ends_with(".reshape") || name.ends_with(".view");
}

}  // namespace

// A tensor that overlaps one written in this segment must be read after the write has really happened.
void Segmenter::take_inputs(nb::handle args, nb::handle kwargs) {
  std::vector<nb::object> operands = tensors_in(args, kwargs);
  auto is_new_input = [&](nb::handle proxy) {
    return proxies_.at(proxy).is_realized() && stage_.find_input(value_of(proxy)) == nullptr;
  };
  auto is_stale = [&](const nb::object& proxy) {
    return is_new_input(proxy) && stage_.overlaps_written(proxies_.at(proxy).slot);
  };
  bool changes_mode = in_inference_mode != stage_.in_inference_mode && !trace_.ops.empty();
  // Eager lets a view that was taken under `no_grad` require a gradient, which leads nowhere.
  auto is_cut_off = [&](const nb::object& proxy) {
    const Value& view = value_of(proxy);
    if (requires_grad(view) || !requires_grad(aliases_.root(view)) || is_transforming()) return false;
    return std::ranges::none_of(aliases_.path(view), [](const OpRef& op) { return op->is(prims::kDetach); }) &&
           is_differentiable(view.dtype()) && torch::Modes::current().grad;
  };
  if (changes_mode || std::ranges::any_of(operands, is_cut_off) || std::ranges::any_of(operands, is_stale)) cut();
  stage_.in_inference_mode = in_inference_mode;
  for (const nb::object& proxy : operands) {
    if (is_new_input(proxy)) stage_.add_input(value_of(proxy), {.slot = proxies_.at(proxy).slot});
  }
}

Values Segmenter::values_of(const std::vector<nb::object>& proxies) const {
  Values values;
  for (const nb::object& proxy : proxies) values.push_back(value_of(proxy));
  return values;
}

std::string Segmenter::site_of(nb::handle function) const {
  return cat("(", torch::bridge().name_of(function), " at ", capture_->user_line(), ")");
}

// For ops that may raise, where the segment could not be taken back after that.
bool Segmenter::must_be_made_for_real(std::span<const OpRef> ops, bool follows_write) {
  bool is_recovering = call_.is_recovering && !stage_.is_retracing();
  if ((!is_recovering && !follows_write) || is_transforming()) return false;
  if (std::ranges::none_of(ops, [](const OpRef& op) { return may_raise(*op); })) return false;
  if (is_recovering || has_observed(&Observations::cuts_before_raising)) return true;
  may_raise_after_writing_ = true;
  return false;
}

nb::object Segmenter::call(nb::handle function, nb::handle args, nb::handle kwargs) {
  if (trace_.ops.size() > kMostOps)
    throw interpreter::WhollyUnsupported(cat("the trace passed the limit of ", kMostOps, " operations"));
  if (trace_.ops.size() % kOpsForEachReport == 0) Progress::report(cat("tracing, at operation ", trace_.ops.size()));
  take_inputs(args, kwargs);
  builder().line = capture_->user_line();
  if (function.is(torch::bridge().read_data) && is_proxy(args[0]) && !is_lazy(args[0])) return record_data(args[0]);
  if (function.is(torch::bridge().read_strides) || function.is(torch::bridge().is_contiguous)) {
    for (const Value& operand : values_of(tensors_in(args, kwargs))) settle_strides(operand);
  }
  using enum Symbolizer::Sizing;
  const Observations::Pins* pins = symbolizer_.would_pin_anew([&] { return site_of(function); });
  if (pins != nullptr && !is_transforming() && !torch::Modes::current().obstacle())
    return call_eagerly(function, args, kwargs, pins->effects,
                        pins->are_bound_to_change ? kFromNumbers : kMaybeFromValues);

  std::vector<int> pinned_before = scalars_.assumptions.pinned_symbols();
  auto earlier_ops = std::ssize(trace_.ops);
  bool had_written = !stage_.written().empty();
  nb::object result = record_or_pin(symbolic_form(function, args, kwargs), args, kwargs);
  if (!result.is_valid() && saw_value_read_) result = regions_.record_indexing(function, args);
  if (must_be_made_for_real(std::span(trace_.ops).subspan(earlier_ops), had_written)) {
    trace_.ops.resize(earlier_ops);
    result.reset();
  }
  EagerCall::Effects effects{.mutates = saw_mutation_, .is_random = saw_randomness_};
  effects.reshapes = saw_metadata_change_ || (saw_mutation_ && nb::borrow<nb::dict>(kwargs).contains("out"));
  std::vector<int> pinned = scalars_.assumptions.pinned_symbols();
  std::erase_if(pinned, [&](int symbol) { return std::ranges::count(pinned_before, symbol) > 0; });
  bool may_reshape_operand = effects.mutates && nb::len(args) > 0 && result.is(args[0]);
  if (!pinned.empty() && !may_reshape_operand)
    symbolizer_.note_pins(site_of(function), pinned, values_of(tensors_in(args, kwargs)), effects);
  // The user has said that the numbers vary, and a view costs little to take for real.
  if (options_.arguments_vary && !stage_.is_retracing() && reshapes_by_pinned_number(function, pinned, scalars_)) {
    auto noted = symbolizer_.observations().pins.find(site_of(function));
    is_outdated =
        noted != symbolizer_.observations().pins.end() && !std::exchange(noted->second.are_bound_to_change, true);
    if (is_outdated) throw Unsupported("a reshape needs the value of a number");
  }
  if (result.is_valid()) return result;
  Symbolizer::Sizing sizing = saw_value_read_ ? kMaybeFromValues : kFromSizes;
  return call_eagerly(function, args, kwargs, effects, saw_unknown_sizes_ ? kFromValues : sizing);
}

nb::object Segmenter::number_in(nb::handle proxy) {
  auto read = [&](const Value& value) -> std::optional<Arg> {
    const Segment::Input* input = stage_.find_input(value);
    if (input == nullptr || input->literal.is_valid()) return std::nullopt;
    Slot slot = input->slot;
    int64_t bits = stage_.ask_number([&] { return torch::symbol_value(call_.slots[slot].attr("item")()).value_or(0); });
    // -0.0 cannot be a symbol's first value.
    if (bits == std::numeric_limits<int64_t>::min()) return std::nullopt;
    return scalars_.read_number(slot, bits, true, cat(value.name(), ".item()"));
  };
  std::optional<Arg> number = host_numbers_.number_in(value_of(proxy), trace_, read);
  if (!number) return nb::none();
  return number->is_symbolic() ? torch::to_program(*number) : torch::pin(*number);
}

nb::object Segmenter::call_eagerly(nb::handle function, nb::handle args, nb::handle kwargs, EagerCall::Effects effects,
                                   Symbolizer::Sizing sizing) {
  if (is_transforming()) {
    // Other calls ask about a tensor's history or memory, which would not be those that the function sees.
    static nb::handle to_list = nb::getattr(torch::bridge().tensor_base, "tolist").release();
    bool only_reads = !effects.mutates && (sizing != Symbolizer::Sizing::kFromSizes || function.is(to_list));
    return regions_.call_outside(tensors_in(args, kwargs), only_reads, effects.is_random,
                                 [&] { return call_eagerly(function, args, kwargs, effects, sizing); });
  }
  // The call may write to an operand, or give a view of it.
  Values touched = values_of(tensors_in(args, kwargs));
  for (const Value& operand : touched) settle_layout_copies(aliases_.root(operand));
  if (effects.mutates && !touched.empty()) watched_.note_write(aliases_.root(touched[0]));
  eager_write_count_ +=
      effects.mutates && !touched.empty() && proxies_.stand_in_of(aliases_.root(touched[0])).is_valid();
  torch::Modes modes = torch::Modes::current();
  modes.inference = in_inference_mode;
  has_written_ |= effects.mutates && !touched.empty();
  // Any call but a read of values may change a tensor or its history.
  bool only_reads_values = !effects.mutates && sizing != Symbolizer::Sizing::kFromSizes;
  auto add_call = [&](Stage& stage) {
    stage.call.emplace(
        function, args, kwargs, [&](nb::handle proxy) { return proxies_.at(proxy).slot; }, modes, effects);
    stage.call_line = capture_->user_line();
    for (const ProxyTable::Entry& entry : proxies_) {
      if (entry.real.is_valid()) stage.call->outside_tensors.push_back(entry.slot);
    }
  };
  const EagerCall::Outcome& outcome = cut(add_call, only_reads_values);
  if (!only_reads_values) earlier_.forget();
  has_run_backward_ |= effects.runs_backward;

  if (outcome.exception.is_valid()) {
    PyErr_SetObject(outcome.exception.type().ptr(), outcome.exception.ptr());
    throw nb::python_error();
  }
  std::vector<nb::object> operands = tensors_in(args, kwargs);
  for (const nb::object& proxy : operands) {
    if (effects.reshapes && is_among(outcome.parts, real_tensor(proxy))) continue;
    auto was_resized = [&] {
      return torch::type_of(real_tensor(proxy)).sizes != torch::evaluate(value_of(proxy).type(), call_.numbers).sizes;
    };
    // A piece that is recovering ends with this instruction, and the next one sees the new size.
    if (effects.mutates && stage_.ask(was_resized) && !call_.is_recovering)
      throw Unsupported(cat(torch::bridge().name_of(function), " resizes a tensor that it is given"));
  }
  return proxies_for(outcome, operands, site_of(function), sizing, effects.reshapes);
}

nb::object Segmenter::proxies_for(const EagerCall::Outcome& outcome, const std::vector<nb::object>& operands,
                                  const std::string& subject, Symbolizer::Sizing sizing, bool reshapes) {
  std::unordered_map<PyObject*, nb::object> proxies;
  std::vector<Slot> slots;
  std::deque<std::pair<nb::handle, nb::object>> stand_ins;  // For the other parts, in order.
  Values operand_values = values_of(operands);
  for (size_t i = 0; i < outcome.parts.size(); ++i) {
    nb::handle tensor = outcome.parts[i];
    std::string name = outcome.parts.size() == 1 ? subject : cat(subject, "[", i, "]");
    slots.push_back(capture_->new_slot());
    call_.reserve(slots.back() + 1);
    call_.slots[slots.back()] = nb::borrow(tensor);
    if (!has_stand_in(tensor)) {
      capture_->add_outcome(tensor, slots.back());
      if (torch::is_tensor(tensor)) proxies[tensor.ptr()] = nb::borrow(tensor);
      continue;
    }
    if (!torch::is_tensor(tensor)) {
      nb::object stand_in = torch::is_array_result(tensor) ? torch::bridge().array_stand_in(tensor.type(), slots.back())
                                                           : symbolizer_.number(tensor, slots.back(), name);
      stand_ins.emplace_back(tensor, std::move(stand_in));
      continue;
    }
    if (outcome.operands[i] >= 0 && !reshapes) {
      proxies[tensor.ptr()] = operands[outcome.operands[i]];
      continue;
    }
    Value value = builder().new_value(symbolizer_.outcome_type(tensor, slots.back(), name, operand_values, sizing));
    if (stage_.ask([&] { return torch::requires_grad(tensor); })) active_.insert(value);
    nb::object& proxy = proxies[tensor.ptr()];
    if (outcome.operands[i] < 0) {
      proxies_.at(proxy = make_proxy(value)).slot = slots.back();
    } else {
      retype(proxy = operands[outcome.operands[i]], value);
      if (const ProxyTable::Entry& entry = proxies_.at(proxy); entry.real.is_valid())
        proxies_.make_stand_in(proxy, value, entry.real, entry.slot);
    }
    copy_lazy_bits(proxy, tensor);
  }
  outcome_slots.back() = slots;
  return torch::map_leaves(outcome.result, [&](nb::handle leaf) {
    if (torch::is_tensor(leaf)) return proxies[leaf.ptr()];
    if (stand_ins.empty() || !leaf.is(stand_ins.front().first)) return nb::borrow(leaf);
    nb::object stand_in = std::move(stand_ins.front().second);
    stand_ins.pop_front();
    return stand_in;
  });
}

}  // namespace fulmen::driver

#include "driver/tracer/segmenter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "interpreter/refusal.h"
#include "ops/prims.h"
#include "passes/autodiff/derivatives.h"
#include "passes/mutation/functionalize.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostStages = 10'000;
constexpr const char* kCopyIsView = "a tensor that is a copy at other sizes is a view at these";

}  // namespace

Segmenter::Segmenter(Trace& trace, Call& call, const Options& options, Observations& observations)
    : Recorder(trace),
      in_inference_mode(call.modes.inference),
      trace_(trace),
      call_(call),
      options_(options),
      scalars_([this] { return capture_->user_line(); }),
      stage_(trace, call, options.backends, scalars_),
      symbolizer_(scalars_, observations, options,
                  [this](const auto& question) { return stage_.ask_number(question); }) {}

const TensorType& Segmenter::adopt(nb::handle tensor, Slot slot, const std::string& name,
                                   const interpreter::Origin& origin) {
  Value value(proxies_.unique_name(name), symbolizer_.input_type(tensor, slot, origin));
  if (stage_.ask([&] { return torch::requires_grad(tensor); })) active_.insert(value);
  nb::handle proxy = make_proxy(value);
  copy_lazy_bits(proxy, tensor);
  proxies_.make_stand_in(proxy, value, tensor, slot);
  call_.reserve(slot + 1);
  call_.slots[slot] = nb::borrow(tensor);
  if (tensor.type().is(torch::bridge().watched_class)) watched_.watch(value, true);
  return value_of(proxy).type();
}

void Segmenter::copy_lazy_bits(nb::handle proxy, nb::handle tensor) {
  set_lazy_bits(proxy, torch::bridge().is_conj(tensor), torch::bridge().is_neg(tensor));
}

nb::object Segmenter::refer_to(nb::handle object) {
  Slot slot = reentry.slot_of(object);
  call_.reserve(slot + 1);
  call_.slots[slot] = nb::borrow(object);
  return torch::bridge().array_stand_in(object.type(), slot);
}

nb::handle Segmenter::proxy_for(nb::handle tensor) const {
  nb::handle proxy = is_proxy(tensor) ? tensor : proxies_.stand_in_for(tensor);
  if (!proxy.is_valid()) throw Unsupported("a tensor came from somewhere that cannot be guarded");
  return proxy;
}

nb::handle Segmenter::real_tensor(nb::handle proxy) {
  Slot slot = proxies_.at(proxy).slot;
  return slot < call_.slots.size() ? call_.slots[slot] : nb::handle();
}

void Segmenter::on_new_proxy(nb::handle proxy) {
  has_open_history_ |= active_.contains(value_of(proxy)) && is_computed(value_of(proxy));
  proxies_.add(proxy, regions_.depth());
}

void Segmenter::track(const ProxyTable::Entry& entry) {
  on_new_proxy(entry.proxy);
  proxies_.at(entry.proxy) = entry;
}

void Segmenter::note_backward(bool keeps_graph) {
  has_open_history_ &= keeps_graph;
  has_run_backward_ = true;
}

Values Segmenter::use(nb::handle proxies) {
  take_inputs(proxies);
  builder().line = capture_->user_line();
  builder().no_grad = false;
  return values_of(torch::leaves(proxies));
}

void Segmenter::append(const std::function<void()>& build) {
  try {
    commit(build);
  } catch (const Declined&) {
    throw Unsupported("a function transform meets an operation or a write that it cannot express");
  }
}

Value Segmenter::literal(nb::handle tensor) {
  Value value = builder().new_value(torch::type_of(tensor));
  stage_.add_input(value, {.literal = nb::borrow(tensor)});
  return value;
}

bool Segmenter::allow_input_write(const Value& input, bool through_data) {
  nb::handle stand_in = options_.writes_to_scratch ? proxies_.stand_in_of(input) : nb::handle();
  if (stand_in.is_valid() && !torch::bridge().is_scratch(proxies_.real_behind(stand_in)))
    throw interpreter::WhollyUnsupported("the model writes to a tensor that outlives the step");
  // Only an optimizer's write will do. In a forward pass, eager's backward would silently use the new contents.
  if (through_data && (has_open_history_ || !(has_run_backward_ || builder().no_grad))) return false;
  // Eager's kernel leaves the version of its running statistics alone, though its own backward has saved them.
  bool is_statistic = builder().line.operation == "batch_norm" || builder().line.operation == "native_batch_norm";
  if (!stage_.add_write(input, through_data || is_statistic)) return false;
  has_written_ = true;
  return true;
}

bool Segmenter::allow_layout_copy(const Value& source, const Value& copy) {
  if (has_observed(&Observations::guards_layout_copies)) return rule_out_view(source.type(), copy.type());
  layout_copies_.add(source, copy, aliases_, !is_computed(aliases_.root(source)));
  doubtful_layouts_.add_copy(aliases_.root(copy), source.type(), copy.type());
  return true;
}

void Segmenter::before_op(const torch::Operator& op, const Args& args) {
  for (nb::handle getter : op.settings) stage_.premises.add(getter, std::nullopt, builder().line);
  if (op.draws_by_alignment && args[0].tensor().device().is_cuda()) require(is_aligned(args[0].tensor()));
  if (scalars_.assumptions.numbers().empty()) return;
  for (const Value& operand : args.tensors()) {
    if (has_small_symbolic_size(operand.type()) && has_observed(&Observations::guards_layout_copies))
      pin_small_sizes(operand.type());
  }
}

// To 16 bytes, as a fused dropout and a CUDA graph's copy of an input take it to be.
bool Segmenter::is_aligned(const Value& value) {
  Expr offset = 0;
  for (const OpRef& view : aliases_.path(value)) {
    if (!view->is(Family::kView)) return false;
    offset = offset + prims::view_offset(*view);
  }
  if (is_dense(value.type()) && !decide_equal(floor_mod(offset * item_size(value.dtype()), 16), 0)) return false;
  const Segment::Input* input = stage_.find_input(aliases_.root(value));
  if (input == nullptr) return true;
  stage_.premises.add(torch::bridge().is_aligned, input->slot, builder().line);
  return stage_.ask([&] { return torch::bridge().is_aligned(call_.slots[input->slot]); });
}

void Segmenter::before_write(const Value& root) {
  if (leaf_roots_.contains(root)) require_real_leaves();
  regions_.before_write(root);
  watched_.note_write(root);
  settle_layout_copies(root);
}

void Segmenter::settle_layout_copies(const Value& root) {
  start_again_unless(layout_copies_.settle_for_write(root, !is_computed(root)));
  settle_strides(root);  // They decided which of its reshapes are views.
}

void Segmenter::settle_strides(const Value& value) {
  if (scalars_.assumptions.numbers().empty()) return;
  doubtful_layouts_.follow(trace_.ops);
  if (doubtful_layouts_.settle(value)) return;
  require_observation(&Observations::guards_layout_copies, kCopyIsView);
}

void Segmenter::start_again_unless(bool copies_hold) {
  if (copies_hold) return;
  is_outdated = symbolizer_.observations().guards_layout_copies = true;
  throw Unsupported(kCopyIsView);
}

Values Segmenter::realized_values() {
  Values values;
  for (const ProxyTable::Entry& entry : proxies_) {
    if (entry.is_realized()) values.push_back(value_of(entry.proxy));
  }
  return values;
}

ValueSet Segmenter::visible_values() const {
  ValueSet visible(trace_.inputs.begin(), trace_.inputs.end());
  for (const OpRef& op : trace_.ops) visible.insert(op->results.begin(), op->results.end());
  return visible;
}

// Garbage may still hold a composite's temporary, which the program never saw.
bool Segmenter::is_live(const ProxyTable::Entry& entry, const ValueSet& visible) {
  bool is_visible = entry.is_realized() || visible.contains(value_of(entry.proxy));
  return entry.real.is_valid() || (is_visible && stage_.ask([&] { return Py_REFCNT(entry.proxy.ptr()) > 1; }));
}

std::vector<nb::handle> Segmenter::tracked_proxies_since(size_t count) {
  ValueSet visible = visible_values();
  std::vector<nb::handle> found;
  for (const ProxyTable::Entry& entry : proxies_) {
    bool is_new = entry.number >= count && !entry.real.is_valid();
    if (is_new && requires_grad(value_of(entry.proxy)) && is_live(entry, visible)) found.push_back(entry.proxy);
  }
  return found;
}

void Segmenter::drop_history(nb::handle proxy) {
  Value value = use(nb::make_tuple(proxy))[0];
  append([&] { value = builder().emit_one(prims::kDetach, {value}); });
  proxies_.at(proxy).slot = ProxyTable::kUnrealized;
  rebind(proxy, value);
}

size_t Segmenter::reveal(const Values& values) {
  size_t before = trace_.ops.size();
  trace_.ops = fulmen::reveal(trace_, values).ops;
  return trace_.ops.size() - before;
}

bool Segmenter::functionalize_temporaries() {
  ValueSet written = regions_.written_roots(trace_.ops);
  std::erase_if(written, [&](const Value& root) { return !is_computed(root); });
  if (written.empty()) return true;
  if (std::ranges::any_of(written, [&](const Value& root) { return watched_.contains(root); })) return false;

  Trace whole = trace_;
  std::vector<nb::handle> changed;
  ValueSet visible = visible_values();
  for (const ProxyTable::Entry& entry : proxies_) {
    if (!written.contains(root_of(entry.proxy)) || !visible.contains(value_of(entry.proxy))) continue;
    changed.push_back(entry.proxy);
    whole.outputs.push_back(value_of(entry.proxy));
  }
  if (!scalars_.assumptions.numbers().empty()) doubtful_layouts_.follow(trace_.ops);
  doubtful_layouts_.end_segment();
  Trace functional = fulmen::functionalize_temporaries(whole);
  trace_.ops.clear();
  for (const OpRef& op : functional.ops) {
    // The writes that are left have been allowed already.
    op->is(prims::kWrite) ? trace_.ops.push_back(op) : append([&] { builder().append(op); });
  }
  for (size_t i = 0; i < changed.size(); ++i) rebind(changed[i], functional.outputs[i]);
  return true;
}

bool Segmenter::has_observed(bool Observations::*flag) {
  return stage_.ask([&] { return symbolizer_.observations().*flag; });
}

void Segmenter::require_observation(bool Observations::*flag, const char* cause) {
  if (has_observed(flag)) return;
  is_outdated = symbolizer_.observations().*flag = true;
  throw Unsupported(cause);
}

nb::object Segmenter::change_setting(const std::function<nb::object()>& setter) {
  return settings_.change(setter, [&] {
    if (!trace_.ops.empty()) cut();
  });
}

Slot Segmenter::request(nb::handle proxy) {
  ProxyTable::Entry& entry = proxies_.at(proxy);
  if (entry.is_realized()) return entry.slot;
  note_escape(value_of(proxy));
  entry.is_requested = true;
  return entry.slot = capture_->new_slot();
}

Slot Segmenter::request_number(const Arg& number) {
  Slot slot = capture_->new_slot();
  stage_.export_number(slot, number);
  return slot;
}

// Whatever the program can still reach may be used on some later path. Gives the slots of the rest.
std::vector<Slot> Segmenter::request_live_proxies() {
  std::vector<Slot> dropped;
  ValueSet visible = visible_values();
  auto is_hidden = [&](const ProxyTable::Entry& entry) {
    return !entry.is_realized() && !visible.contains(value_of(entry.proxy));
  };
  // A stage notes only the places of those that have died, since thousands may live on.
  std::vector<int64_t> dead;
  int64_t place = 0;
  for (const ProxyTable::Entry& entry : proxies_) {
    if (entry.real.is_valid() || is_hidden(entry)) continue;
    if (Py_REFCNT(entry.proxy.ptr()) == 1) dead.push_back(place);
    ++place;
  }
  dead.resize(stage_.ask_number([&] { return std::ssize(dead); }));
  for (int64_t& each : dead) each = stage_.ask_number([&] { return each; });
  auto next = dead.begin();
  place = 0;
  auto has_died = [&](const ProxyTable::Entry& entry) {
    if (entry.real.is_valid()) return false;
    if (is_hidden(entry)) return true;
    bool is_next = next != dead.end() && *next == place++;
    next += is_next ? 1 : 0;
    return is_next;
  };
  for (const auto& entry : proxies_.remove_if(has_died)) {
    if (entry.is_realized()) dropped.push_back(entry.slot);
    forget(entry.proxy);
  }
  for (const ProxyTable::Entry& entry : proxies_) {
    if (!entry.is_realized()) request(entry.proxy);
  }
  return dropped;
}

const EagerCall::Outcome& Segmenter::cut(const std::function<void(Stage&)>& add_call, bool only_reads_values) {
  if (stage_.index() > kMostStages)
    throw interpreter::WhollyUnsupported(cat("the call passed the limit of ", kMostStages, " value reads"));
  if (is_transforming() || torch::Modes::current().obstacle()) throw Unsupported(TransformRegions::kNeedsRealTensors);
  std::vector<Slot> dropped = request_live_proxies();
  if (!layout_copies_.are_settled()) layout_copies_.keep_reachable(realized_values(), aliases_);
  if (has_written_) prepare_for_lasting_writes();
  if (!watched_.is_empty()) watched_.keep_reachable(realized_values(), aliases_);
  // A write may give any alias a history.
  bool may_change_any = !only_reads_values || !stage_.written().empty();
  std::vector<std::pair<nb::handle, Slot>> changing;
  for (const ProxyTable::Entry& entry : proxies_) {
    if (may_change_any || entry.is_requested) changing.emplace_back(entry.proxy, entry.slot);
  }
  StageRef stage = end_stage();
  if (stage) {
    stage->released = std::move(dropped);
    if (add_call) add_call(*stage);
    call_.visit(stage, torch::Modes::current());
  }
  outcome_slots.emplace_back();
  const EagerCall::Outcome& outcome = call_.path[stage_.index()].outcome;
  stage_.begin_next();
  for (const auto& each : changing)
    set_requires_grad(each.first, stage_.ask([&] { return torch::requires_grad(call_.slots[each.second]); }));
  return outcome;
}

// Once a stage has written, the piece cannot start again. So nothing may be left open that would need it to.
void Segmenter::prepare_for_lasting_writes() {
  start_again_unless(layout_copies_.settle_all());
  if (!options_.fullgraph && !call_.is_recovering && capture_->is_in_unresumable_program())
    throw Unsupported(
        "after a write to an input, it needs a tensor's value inside a generator, a property or a callback");
}

// A piece that has written cannot run again after a race. It can only draw its tickets together with its guards.
bool Segmenter::needs_lone_thread(const std::optional<interpreter::Epilogue>& epilogue) {
  if (!has_written_ || options_.writes_to_scratch || options_.only_rehearses || call_.is_recovering) return false;
  std::optional<interpreter::Ticket> ticket = stage_.is_retracing() ? std::nullopt : capture_->first_ticket();
  if (!ticket || (epilogue && epilogue->can_claim())) return false;
  if (!interpreter::has_other_threads()) return true;
  if (may_end_at_tickets) throw *ticket;
  return false;
}

bool Segmenter::can_suspend() {
  if (is_transforming() || are_overrides_off || !torch::Modes::current().unusual.is(call_.modes.unusual)) return false;
  return std::ranges::none_of(proxies_, [&](const ProxyTable::Entry& entry) {
    return !entry.real.is_valid() && Py_REFCNT(entry.proxy.ptr()) > 1 && watched_.contains(root_of(entry.proxy));
  });
}

StageRef Segmenter::finish(interpreter::Epilogue epilogue, const torch::Modes& final_modes) {
  if (is_transforming()) throw Unsupported(TransformRegions::kLeftByException);
  layout_copies_.keep_reachable(realized_values(), aliases_);
  start_again_unless(layout_copies_.settle_all());  // The caller may write to them.
  for (const Value& result : realized_values()) {
    settle_strides(result);
    if (is_computed(aliases_.root(result)) && !rule_out_empty_swap(result.type()))
      require_observation(&Observations::guards_layout_copies, kCopyIsView);
  }
  StageRef stage = end_stage(std::move(epilogue));
  stage->final_modes = final_modes;
  return stage;
}

// Null if the stage exists already.
StageRef Segmenter::end_stage(std::optional<interpreter::Epilogue> epilogue) {
  std::vector<std::pair<Slot, Value>> results;
  for (ProxyTable::Entry& entry : proxies_) {
    if (std::exchange(entry.is_requested, false)) results.emplace_back(entry.slot, value_of(entry.proxy));
  }
  // What users made of a segment is not in `trace_`.
  bool can_be_repeated = stage_.written().empty() && !active_.empty() && !UsersPasses::is_needed(options_.backends);
  bool is_for_lone_thread = needs_lone_thread(epilogue);
  StageRef stage = stage_.end({*capture_, settings_, active_, std::move(results), std::move(epilogue)});
  if (stage) stage->needs_lone_thread = is_for_lone_thread;
  if (std::exchange(may_raise_after_writing_, false) && stage && stage->parts().writes_whole_early() &&
      stage->segment.written_bytes(call_.slots) > int64_t{Journal::kMostSmallBytes}) {
    require_observation(&Observations::cuts_before_raising, "an operation may raise after a large write");
  }
  can_be_repeated ? earlier_.add(trace_) : earlier_.forget();
  host_numbers_ = {};
  anchors_.clear();
  leaf_roots_.clear();
  if (!scalars_.assumptions.numbers().empty()) doubtful_layouts_.follow(trace_.ops);
  doubtful_layouts_.end_segment();
  has_open_history_ = false;
  trace_.inputs.clear();
  past_ops_.insert(past_ops_.end(), trace_.ops.begin(), trace_.ops.end());
  trace_.ops.clear();
  start_afresh();
  return stage;
}

}  // namespace fulmen::driver

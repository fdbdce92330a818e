#include "driver/tracer/segmenter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "ops/prims.h"
#include "passes/autodiff/derivatives.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostStages = 10'000;
constexpr const char* kDiverged = "the program took another path when it was traced again";

// Names that printed traces use for other things.
bool is_reserved(const std::string& name) {
  auto is_numbered = [&](std::string_view prefix) {
    return name.starts_with(prefix) && name.size() > prefix.size() &&
           name.find_first_not_of("0123456789", prefix.size()) == std::string::npos;
  };
  constexpr std::array kGlobals = {"torch", "ltorch", "prims", "float", "complex", "_"};
  return std::ranges::count(kGlobals, name) != 0 ||
         std::ranges::any_of(std::array{"t", "s", "grad_output", "cpu_fusion", "cuda_fusion"}, is_numbered);
}

}  // namespace

Segmenter::Segmenter(Trace& trace, Call& call, const Backends& backends, Observations& observations,
                     bool arguments_vary)
    : Recorder(trace),
      in_inference_mode(call.modes.inference),
      trace_(trace),
      call_(call),
      backends_(backends),
      scalars_([this] { return capture_->user_line(); }),
      symbolizer_(scalars_, observations, arguments_vary,
                  [this](const auto& question) { return ask_number(question); }),
      is_inference_segment_(call.modes.inference) {}

const TensorType& Segmenter::adopt(nb::handle tensor, Slot slot, const std::string& name,
                                   const interpreter::Origin& origin) {
  std::string unique = identifier(name);
  for (int suffix = 1; is_reserved(unique) || !names_.insert(unique).second; ++suffix) {
    unique = cat(identifier(name), "_", suffix);
  }
  Value value(unique, symbolizer_.input_type(tensor, slot, origin));
  if (ask([&] { return torch::requires_grad(tensor); })) active_.insert(value);
  nb::handle proxy = stand_ins_[tensor.ptr()] = make_proxy(value);
  stand_in_values_[value] = proxy;
  tracked(proxy) = {.proxy = proxy, .real = tensor, .slot = slot};
  call_.reserve(slot + 1);
  call_.slots[slot] = nb::borrow(tensor);
  if (tensor.type().is(torch::bridge().watched_class)) watch(proxy, true);
  return value_of(proxy).type();
}

nb::handle Segmenter::proxy_for(nb::handle tensor) const {
  if (is_proxy(tensor)) return tensor;
  auto found = stand_ins_.find(tensor.ptr());
  if (found == stand_ins_.end()) throw Unsupported("a tensor came from somewhere that cannot be guarded");
  return found->second;
}

nb::handle Segmenter::real_behind(nb::handle proxy) const { return tracked_[positions_.at(proxy.ptr())].real; }

void Segmenter::on_new_proxy(nb::handle proxy) {
  has_open_history_ |= active_.contains(value_of(proxy)) && is_computed(value_of(proxy));
  positions_[proxy.ptr()] = tracked_.size();
  tracked_.push_back({.proxy = proxy, .depth = regions_.size(), .number = proxy_count_++});
}

Segmenter::Tracked& Segmenter::tracked(nb::handle proxy) {
  auto found = positions_.find(proxy.ptr());
  if (found == positions_.end()) throw Unsupported("a tensor escapes from a function transform");
  return tracked_[found->second];
}

int64_t Segmenter::ask_number(const std::function<int64_t()>& question) {
  if (!is_retracing()) return answers_.emplace_back(question());
  const std::vector<int64_t>& earlier = call_.path[stage_index_].stage->answers;
  if (answers_.size() == earlier.size()) throw Unsupported(kDiverged);
  return answers_.emplace_back(earlier[answers_.size()]);
}

bool Segmenter::overlaps(Slot slot, const Values& inputs) {
  return !inputs.empty() && ask([&] {
    torch::ByteRange range = torch::byte_range(call_.slots[slot]);
    return std::ranges::any_of(inputs, [&](const Value& input) {
      const Segment::Input& other = inputs_.at(input);
      return !other.literal.is_valid() && other.slot != slot &&
             range.overlaps(torch::byte_range(call_.slots[other.slot]));
    });
  });
}

Value Segmenter::literal(nb::handle tensor) {
  Value value = builder().new_value(torch::type_of(tensor));
  trace_.inputs.push_back(value);
  inputs_[value] = {.literal = nb::borrow(tensor)};
  return value;
}

bool Segmenter::allow_input_write(const Value& input, bool through_data) {
  // Only an optimizer's write will do. In a forward pass, eager's backward would silently use the new contents.
  if (through_data && (has_open_history_ || !(has_run_backward_ || builder().no_grad))) return false;
  if (!through_data) versioned_.insert(input);
  if (std::ranges::count(written_, input) > 0) return true;
  if (overlaps(inputs_.at(input).slot, trace_.inputs)) return false;
  written_.push_back(input);
  has_written_ = true;
  return true;
}

bool Segmenter::allow_rebinding(nb::handle proxy) { return tracked(proxy).slot == kUnrealized; }

bool Segmenter::allow_layout_copy(const Value& source, const Value& copy) {
  if (ask([&] { return symbolizer_.observations().guards_layout_copies; }))
    return rule_out_view(source.type(), copy.type());
  layout_copies_.add(source, copy, aliases_, !is_computed(aliases_.root(source)));
  doubtful_layouts_.add_copy(aliases_.root(copy), source.type(), copy.type());
  return true;
}

void Segmenter::before_op(const torch::Operator& op, const Args& args) {
  for (nb::handle getter : op.settings) premises_.add(getter, std::nullopt, builder().line);
  if (op.draws_by_alignment && args[0].tensor().device().is_cuda()) require(is_aligned(args[0].tensor()));
  if (scalars_.assumptions.numbers().empty()) return;
  for (const Value& operand : args.tensors()) {
    if (has_small_symbolic_size(operand.type()) && ask([&] { return symbolizer_.observations().guards_layout_copies; }))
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
  auto input = inputs_.find(aliases_.root(value));
  if (input == inputs_.end()) return true;
  premises_.add(torch::bridge().is_aligned, input->second.slot, builder().line);
  return ask([&] { return torch::bridge().is_aligned(call_.slots[input->second.slot]); });
}

void Segmenter::before_write(const Value& root) {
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
  start_again_unless(ask([&] { return symbolizer_.observations().guards_layout_copies; }));
}

void Segmenter::start_again_unless(bool copies_hold) {
  if (copies_hold) return;
  should_start_again = symbolizer_.observations().guards_layout_copies = true;
  throw Unsupported("a tensor that is a copy at other sizes is a view at these");
}

Values Segmenter::realized_values() const {
  Values values;
  for (const Tracked& entry : tracked_) {
    if (entry.slot != kUnrealized) values.push_back(value_of(entry.proxy));
  }
  return values;
}

nb::handle Segmenter::stand_in_of(const Value& value) const {
  auto input = stand_in_values_.find(value);
  return input == stand_in_values_.end() ? nb::handle() : input->second;
}

ValueSet Segmenter::visible_values() const {
  ValueSet visible(trace_.inputs.begin(), trace_.inputs.end());
  for (const OpRef& op : trace_.ops) visible.insert(op->results.begin(), op->results.end());
  return visible;
}

// Garbage may still hold a composite's temporary, which the program never saw.
bool Segmenter::is_live(const Tracked& entry, const ValueSet& visible) {
  bool is_visible = entry.slot != kUnrealized || visible.contains(value_of(entry.proxy));
  return entry.real.is_valid() || (is_visible && ask([&] { return Py_REFCNT(entry.proxy.ptr()) > 1; }));
}

std::vector<nb::handle> Segmenter::tracked_proxies_since(size_t count) {
  ValueSet visible = visible_values();
  std::vector<nb::handle> found;
  for (const Tracked& entry : tracked_) {
    bool is_new = entry.number >= count && !entry.real.is_valid();
    if (is_new && requires_grad(value_of(entry.proxy)) && is_live(entry, visible)) found.push_back(entry.proxy);
  }
  return found;
}

void Segmenter::drop_history(nb::handle proxy) {
  Value value = use(nb::make_tuple(proxy))[0];
  append([&] { value = builder().emit_one(prims::kDetach, {value}); });
  tracked(proxy).slot = kUnrealized;
  rebind(proxy, value);
}

size_t Segmenter::reveal(const Values& values) {
  size_t before = trace_.ops.size();
  trace_.ops = fulmen::reveal(trace_, values).ops;
  return trace_.ops.size() - before;
}

bool Segmenter::rewinds_checkpoints() {
  return ask([&] { return symbolizer_.observations().rewinds_checkpoints; });
}

void Segmenter::require_rewinding_checkpoints() {
  if (rewinds_checkpoints()) return;
  should_start_again = symbolizer_.observations().rewinds_checkpoints = true;
  throw Unsupported("a checkpointed region has side effects and draws random numbers");
}

nb::object Segmenter::change_setting(const std::function<nb::object()>& change) {
  nb::object before = torch::bridge().read_settings();
  if (!original_settings_.is_valid()) original_settings_ = before;
  nb::object result = change();
  nb::object after = torch::bridge().read_settings();
  if (torch::bridge().same_for_kernels(before, after)) return result;
  if (!trace_.ops.empty()) {
    torch::Entered earlier(torch::bridge().using_settings(before));
    cut([](Stage&) {});
  }
  kernel_settings_ = torch::bridge().same_for_kernels(original_settings_, after) ? nb::object() : after;
  return result;
}

void Segmenter::restore_settings() {
  if (has_changed_settings()) torch::bridge().write_settings(original_settings_);
}

Slot Segmenter::request(nb::handle proxy) {
  Tracked& entry = tracked(proxy);
  if (entry.slot != kUnrealized) return entry.slot;
  entry.is_requested = true;
  return entry.slot = capture_->new_slot();
}

Slot Segmenter::request_number(const Arg& number) {
  return exported_numbers_.emplace_back(capture_->new_slot(), number).first;
}

// Whatever the program can still reach may be used on some later path. Gives the slots of the rest.
std::vector<Slot> Segmenter::request_live_proxies() {
  std::vector<Slot> dropped;
  std::vector<Tracked> all = std::move(tracked_);
  tracked_.clear();
  positions_.clear();
  ValueSet visible = visible_values();
  for (const Tracked& entry : all) {
    if (is_live(entry, visible)) {
      on_new_proxy(entry.proxy);
      tracked_.back() = entry;
      request(entry.proxy);
      continue;
    }
    if (entry.slot != kUnrealized) dropped.push_back(entry.slot);
    forget(entry.proxy);
  }
  return dropped;
}

const EagerCall::Outcome& Segmenter::cut(const std::function<void(Stage&)>& add_call) {
  if (stage_index_ > kMostStages) throw Unsupported(cat("the call passed the limit of ", kMostStages, " value reads"));
  if (is_transforming() || torch::Modes::current().obstacle()) throw Unsupported(kNeedsRealTensors);
  std::vector<Slot> dropped = request_live_proxies();
  layout_copies_.keep_reachable(realized_values(), aliases_);
  watched_.keep_reachable(realized_values(), aliases_);
  StageRef stage = end_stage();
  if (stage) {
    stage->released = std::move(dropped);
    add_call(*stage);
    if (stage->writes_parts() && capture_->has_drawn_ticket()) leave_to_lone_threads(stage);
    call_.visit(stage, torch::Modes::current());
  }
  outcome_slots.emplace_back();
  const EagerCall::Outcome& outcome = call_.path[stage_index_++].outcome;
  begin_stage();
  // A write may have given any alias a history.
  for (const Tracked& entry : tracked_) {
    set_requires_grad(entry.proxy, ask([&] { return torch::requires_grad(call_.slots[entry.slot]); }));
  }
  return outcome;
}

// Only the last stage can claim a ticket. Until then another thread may draw the same, and write the same part.
void Segmenter::leave_to_lone_threads(const StageRef& stage) {
  (call_.path.empty() ? stage : call_.path.front().stage)->calls_to_yield = SIZE_MAX;
  if (!interpreter::has_other_threads() || !call_.journal.can_undo()) return;
  call_.path.push_back({stage});
  throw interpreter::Raced();
}

// A stage is retraced with the numbers of the call that first traced it, so that every choice comes out the same.
void Segmenter::begin_stage() {
  first_numbers_ = is_retracing() ? call_.path[stage_index_].stage->first_numbers : call_.numbers;
  first_numbers_.resize(scalars_.assumptions.numbers().size());
  scalars_.assumptions.set_numbers(first_numbers_);
}

StageRef Segmenter::finish(interpreter::Epilogue epilogue, const torch::Modes& final_modes) {
  if (is_retracing()) throw Unsupported(kDiverged);
  if (is_transforming()) throw Unsupported(kLeftByException);
  if (has_changed_settings() && !original_settings_.equal(torch::bridge().read_settings())) {
    throw Unsupported("it changes one of PyTorch's back-end settings for good");
  }
  layout_copies_.keep_reachable(realized_values(), aliases_);
  start_again_unless(layout_copies_.settle_all());  // The caller may write to them.
  for (const Value& result : realized_values()) {
    settle_strides(result);
    if (is_computed(aliases_.root(result)) && !rule_out_empty_swap(result.type()))
      start_again_unless(ask([&] { return symbolizer_.observations().guards_layout_copies; }));
  }
  StageRef stage = end_stage(&epilogue);
  stage->epilogue = std::move(epilogue);
  stage->exported_numbers = std::move(exported_numbers_);
  stage->final_modes = final_modes;
  return stage;
}

// Null if the stage exists already.
StageRef Segmenter::end_stage(const interpreter::Epilogue* epilogue) {
  interpreter::Prologue prologue = capture_->take_prologue();
  torch::NumberGuards number_guards = scalars_.take_guards();
  StageRef stage;
  if (!is_retracing()) {
    call_.reserve(capture_->slot_count());
    Segment segment = compile_segment([&] {
      return UsersPasses::Context{prologue.print(number_guards.print()), epilogue != nullptr ? epilogue->print() : ""};
    });
    stage = std::make_shared<Stage>(Stage{.modes = call_.modes,
                                          .slot_count = capture_->slot_count(),
                                          .prologue = std::move(prologue),
                                          .number_guards = std::move(number_guards),
                                          .segment = std::move(segment),
                                          .settings = kernel_settings_,
                                          .answers = answers_,
                                          .first_numbers = first_numbers_,
                                          .op_count = trace_.ops.size(),
                                          .eliminated_count = scalars_.assumptions.eliminated_count()});
    {
      torch::Entered callers(has_changed_settings() ? torch::bridge().using_settings(original_settings_)
                                                    : nb::object());
      premises_.settle(call_.slots);
    }
    stage->premises = std::move(premises_);
    call_.numbers = scalars_.assumptions.numbers();
    stage->number_guards.add(stage->segment.compiled->conditions());
    for (const Condition& condition : stage->segment.compiled->conditions()) condition.check(call_.numbers);
  } else if (const Stage& earlier = *call_.path[stage_index_].stage;
             earlier.op_count != trace_.ops.size() ||
             earlier.eliminated_count != scalars_.assumptions.eliminated_count() ||
             earlier.slot_count != capture_->slot_count()) {
    throw Unsupported(kDiverged);
  }
  for (Tracked& entry : tracked_) entry.is_requested = false;
  // What users made of a segment is not in `trace_`.
  written_.empty() && !active_.empty() && !UsersPasses::is_needed(backends_) ? earlier_.add(trace_) : earlier_.forget();
  host_numbers_ = {};
  premises_ = {};
  if (!scalars_.assumptions.numbers().empty()) doubtful_layouts_.follow(trace_.ops);
  doubtful_layouts_.end_segment();
  versioned_.clear();
  has_open_history_ = false;
  trace_.inputs.clear();
  past_ops_.insert(past_ops_.end(), trace_.ops.begin(), trace_.ops.end());
  trace_.ops.clear();
  inputs_.clear();
  written_.clear();
  answers_.clear();
  start_afresh();
  return stage;
}

}  // namespace fulmen::driver

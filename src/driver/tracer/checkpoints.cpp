#include "driver/tracer/checkpoints.h"

#include <algorithm>

#include "base/error.h"
#include "driver/tracer/closed_trace.h"
#include "ops/tensor.h"
#include "passes/autodiff/history.h"
#include "passes/memory/recomputation.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"

namespace fulmen::driver {
namespace {

bool calls_library(const Op& op) {
  return op.is(Family::kLibrary) ||
         std::ranges::any_of(op.body, [](const OpRef& inner) { return calls_library(*inner); });
}

// Those that a dispatch mode would see, and two that `fulmen._capture.checkpoints` translates.
void add_dispatched(const OpRef& op, std::vector<OpRef>& ops) {
  const std::string& target = op->info->target;
  if (target == "aten::linear" || target == "aten::batch_norm" ||
      (!target.empty() && torch::Operator::of(torch::bridge().overload_of(target.c_str())).decomposition.is_none())) {
    return ops.push_back(op);
  }
  for (const OpRef& inner : op->body) add_dispatched(inner, ops);
}

OpRef with_choices(const OpRef& op, const std::vector<OpRef>& chosen, bool is_chosen) {
  is_chosen |= std::ranges::count(chosen, op) > 0;
  Op marked = *op;
  if (is_chosen) marked.checkpoint = kSavedByPolicy;
  for (OpRef& inner : marked.body) inner = with_choices(inner, chosen, is_chosen);
  return is_chosen || marked.body != op->body ? std::make_shared<const Op>(std::move(marked)) : op;
}

}  // namespace

Checkpoints::Mark Checkpoints::now() const {
  Mark mark = seen_;
  mark.proxies = segmenter_.proxies().added_count();
  mark.effects = segmenter_.capture().effect_count();
  mark.writes += segmenter_.eager_write_count();
  return mark;
}

void Checkpoints::follow(nb::handle result) {
  const std::vector<OpRef>& ops = segmenter_.trace().ops;
  size_t saves = seen_.saves;
  if (std::exchange(seen_.stage, segmenter_.stage().index()) != segmenter_.stage().index()) {
    seen_.op = 0;
    auto is_tracked = [](const nb::object& leaf) { return torch::is_tensor(leaf) && torch::requires_grad(leaf); };
    if (ops.empty() && std::ranges::any_of(torch::leaves(result), is_tracked)) ++seen_.saves;  // PyTorch made the call.
  }
  for (size_t i = seen_.op; i < ops.size(); ++i) follow(*ops[i]);
  seen_.op = ops.size();
  if (seen_.saves != saves) last_save_ = now();
}

void Checkpoints::follow(const Op& op) {
  for (const OpRef& inner : op.body) follow(*inner);
  auto is_active = [&](const Value& result) { return segmenter_.requires_grad(result); };
  seen_.saves +=
      std::ranges::any_of(op.results, is_active) && (op.body.empty() || op.info->derivative) && !saves_nothing(op);
  seen_.writes += op.is(prims::kWrite) && is_state(op.args[0].tensor());
  seen_.draws += op.has(kRandom);
  seen_.own_draws += op.has(kRandom) && !op.args.keyword("generator").is_none();
}

bool Checkpoints::is_state(const Value& value) const {
  Value root = segmenter_.aliases().root(value);
  return !exempt_.contains(root) && segmenter_.proxies().stand_in_of(root).is_valid();
}

bool Checkpoints::has_effects(const Mark& from, const Mark& to) const {
  return to.writes > from.writes || segmenter_.capture().has_effects(from.effects, to.effects);
}

EffectOrder Checkpoints::effect_order() const {
  if (last_save_.saves == 0 || !has_effects(last_save_, now())) return EffectOrder::kNoneAfterLastSave;
  return has_effects({}, last_save_) ? EffectOrder::kAroundLastSave : EffectOrder::kAllAfterLastSave;
}

bool Checkpoints::is_in_reentrant_region() const { return std::ranges::any_of(regions_, &Region::is_reentrant); }

std::optional<nb::object> Checkpoints::answer(const std::string& name, nb::handle args) {
  if (name == "open_region") {
    open(torch::is_true(args[0]));
    return nb::bool_(segmenter_.has_observed(&Observations::rewinds_checkpoints));
  }
  if (name == "close_region")
    return close(args[0], torch::is_true(args[1]), torch::is_true(args[2]), torch::is_true(args[3]));
  if (name == "region_operations") return list_operations(args[0]);
  if (name == "save_operations") {
    save_operations(args[0]);
    return nb::none();
  }
  if (name == "pending_reruns") return reruns_;
  if (name != "update_once") return std::nullopt;
  exempt_.insert(segmenter_.value_of(args[0]));
  return nb::borrow(args[0]);
}

void Checkpoints::open(bool is_reentrant) {
  follow(nb::none());
  if (regions_.empty()) segmenter_.builder().checkpoint = ++count_;
  regions_.push_back({now(), is_reentrant});
}

// None, or the tensors whose gradients set off a rerun, and either its compiled updates or whether it draws numbers.
nb::object Checkpoints::close(nb::handle outputs, bool stops_early, bool has_context, bool preserves_draws) {
  follow(nb::none());
  auto [start, is_reentrant] = regions_.back();
  regions_.pop_back();
  Mark end = now();
  nb::list results;
  for (nb::handle proxy : segmenter_.tracked_proxies_since(start.proxies)) {
    // Eager runs a reentrant region under `no_grad`, and gives a history to its outputs alone.
    if (!is_reentrant ||
        std::ranges::any_of(torch::leaves(outputs), [&](nb::handle output) { return output.is(proxy); })) {
      results.append(proxy);
    } else {
      segmenter_.drop_history(proxy);
    }
  }
  if (regions_.empty()) segmenter_.builder().checkpoint = 0;
  if (results.empty() || (!is_reentrant && end.saves == start.saves)) return nb::none();

  Mark stop = is_reentrant || !stops_early ? end : last_save_;
  bool draws = stop.draws > start.draws;
  if ((draws && !preserves_draws) || stop.own_draws > start.own_draws)
    throw Unsupported("a checkpointed region would draw other random numbers when it runs again");
  if (!has_context && !has_effects(start, stop)) return nb::none();
  if (segmenter_.is_transforming()) throw Unsupported("a checkpointed region in a function transform has side effects");
  std::optional<Trace> updates = start.stage == end.stage ? updates_of_state(start, stop) : std::nullopt;
  if (updates && !has_context && !segmenter_.capture().has_effects(start.effects, stop.effects))
    return nb::make_tuple(results, prepare_updates(*updates));
  if (has_effects(stop, end))
    throw Unsupported("a checkpointed region has side effects both before and after the last op that saves a tensor");
  if (end.draws > start.draws) {
    segmenter_.require_observation(&Observations::rewinds_checkpoints,
                                   "a checkpointed region has side effects and draws random numbers");
  }
  return nb::make_tuple(results, end.draws > start.draws);
}

bool Checkpoints::writes_state(const Op& op) const {
  return (op.is(prims::kWrite) && is_state(op.args[0].tensor())) ||
         std::ranges::any_of(op.body, [&](const OpRef& inner) { return writes_state(*inner); });
}

// Blank tensors stand for the operands. If no op matters, one is listed all the same, to see what the policy does.
nb::object Checkpoints::list_operations(nb::handle start) {
  follow(nb::none());
  if (start.is_none()) return nb::make_tuple(seen_.stage, seen_.op);
  listed_.clear();
  size_t first = nb::cast<size_t>(start[0]) == seen_.stage ? nb::cast<size_t>(start[1]) : 0;
  for (const OpRef& op : std::span(segmenter_.trace().ops).subspan(first)) add_dispatched(op, listed_);
  auto is_minor = [&](const OpRef& op) { return !calls_library(*op) && !writes_state(*op); };
  if (std::ranges::all_of(listed_, is_minor)) {
    listed_.resize(std::min<size_t>(listed_.size(), 1));
  } else {
    std::erase_if(listed_, is_minor);
  }
  auto blank = [&](const Value& like) {
    Value made;
    segmenter_.append([&] { made = ops::full(segmenter_.builder(), like.sizes(), 0, like.dtype(), like.device()); });
    return segmenter_.make_proxy(made);
  };
  nb::list calls;
  for (const OpRef& op : listed_) {
    calls.append(nb::make_tuple(op->info->target.c_str(), torch::positional_to_python(op->args, blank),
                                torch::keywords_to_python(op->args, blank)));
  }
  listed_at_ = now();
  return calls;
}

void Checkpoints::save_operations(nb::handle choices) {
  if (has_effects(listed_at_, now())) throw Unsupported("the policy of a selective checkpoint has side effects");
  std::vector<OpRef> chosen;
  for (size_t i = 0; i < listed_.size(); ++i) {
    if (!torch::is_true(choices[i])) continue;
    if (writes_state(*listed_[i])) throw Unsupported("a selective checkpoint saves an op that updates a tensor");
    chosen.push_back(listed_[i]);
  }
  for (OpRef& op : segmenter_.trace().ops) {
    if (op->checkpoint > 0 && !chosen.empty()) op = with_choices(op, chosen, false);
  }
}

// The ops that take tensors such as running statistics from their old contents to their new ones. Nothing if they
// could not run apart from the rest.
std::optional<Trace> Checkpoints::updates_of_state(const Mark& from, const Mark& to) const {
  const Aliases& aliases = segmenter_.aliases();
  const std::vector<OpRef>& ops = segmenter_.trace().ops;
  Trace region = segmenter_.builder().scratch_trace();
  region.ops.assign(ops.begin() + static_cast<ptrdiff_t>(from.op), ops.begin() + static_cast<ptrdiff_t>(to.op));
  region = flatten(region);
  ValueSet changing;  // What will be different the second time.
  for (const OpRef& op : region.ops) {
    if (op->is(prims::kWrite) && is_state(op->args[0].tensor())) changing.insert(aliases.root(op->args[0].tensor()));
  }
  Trace updates = region.without_ops();
  ValueSet read;
  bool can_run_apart = true;
  for (const OpRef& op : region.ops) {
    Values operands = op->args.tensors();
    if (std::ranges::none_of(operands, [&](const Value& x) { return changing.contains(aliases.root(x)); })) continue;
    bool feeds_gradient =
        op->is(prims::kWrite)
            ? !is_state(operands[0]) && segmenter_.requires_grad(operands[0])
            : std::ranges::any_of(op->results, [&](const Value& x) { return segmenter_.requires_grad(x); });
    if (feeds_gradient) throw Unsupported("the results of a checkpointed region depend on a tensor that it updates");
    if (op->is(prims::kWrite) && !is_state(operands[0]))
      can_run_apart &= !changing.insert(aliases.root(operands[0])).second;
    can_run_apart &= !op->has(kRandom);
    changing.insert(op->results.begin(), op->results.end());
    for (const Value& operand : operands) read.insert(aliases.root(operand));
    updates.ops.push_back(op);
  }
  // They get their other operands as those are at the end of the region.
  Trace rest = region.without_ops();
  rest.ops.assign(ops.begin() + static_cast<ptrdiff_t>(from.op), ops.end());
  for (const OpRef& op : flatten(rest).ops) {
    Value target = op->is(prims::kWrite) ? aliases.root(op->args[0].tensor()) : Value();
    can_run_apart &= !read.contains(target) || changing.contains(target);
  }
  return can_run_apart ? std::optional(eliminate_dead_code(updates)) : std::nullopt;
}

nb::object Checkpoints::prepare_updates(const Trace& updates) {
  Values operands;
  ClosedTrace code(segmenter_.trace(), updates, operands);
  size_t added = segmenter_.reveal(operands);
  seen_.op += added;
  last_save_.op += added;
  nb::list proxies;
  for (const Value& operand : operands) {
    nb::handle stand_in = segmenter_.proxies().stand_in_of(operand);
    Value copy;
    Builder& b = segmenter_.builder();
    // The program may yet write to it.
    if (!stand_in.is_valid())
      segmenter_.append(
          [&] { copy = ops::copy(b, b.emit_one(prims::kDetach, {operand}), preserved_strides(operand.type())); });
    proxies.append(copy ? segmenter_.make_proxy(copy) : nb::borrow(stand_in));
  }
  nb::list numbers;
  for (const Arg& symbol : code.symbols) numbers.append(torch::to_program(symbol));
  return nb::make_tuple(std::move(code), proxies, nb::tuple(numbers));
}

}  // namespace fulmen::driver

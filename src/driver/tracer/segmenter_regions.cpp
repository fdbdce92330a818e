// Stretches of a trace that a function transform replaces once they are complete.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "driver/tracer/segmenter.h"
#include "ops/prims.h"
#include "passes/autodiff/derivatives.h"

namespace fulmen::driver {
namespace {

void for_each_leaf(const std::vector<OpRef>& ops, const std::function<void(const Op&)>& visit) {
  for (const OpRef& op : ops) {
    if (op->body.empty()) visit(*op);
    for_each_leaf(op->body, visit);
  }
}

}  // namespace

Values Segmenter::use(nb::handle proxies) {
  take_inputs(proxies, nb::dict());
  builder().line = capture_->user_line();
  builder().no_grad = false;
  return values_of(torch::leaves(proxies));
}

size_t Segmenter::open_region(Region::Kind kind, const std::function<Values()>& make_arguments) {
  Region region{.kind = kind, .start = trace_.ops.size()};
  append([&] { region.arguments = make_arguments(); });
  region.body = trace_.ops.size();
  if (kind == Region::kReverse) active_.insert(region.arguments.begin(), region.arguments.end());
  regions_.push_back(std::move(region));
  return regions_.size();
}

Trace Segmenter::region(size_t depth) const {
  if (depth != regions_.size()) throw Unsupported(kLeftByException);
  const Region& region = regions_.back();
  return {.inputs = region.arguments,
          .ops = {trace_.ops.begin() + static_cast<ptrdiff_t>(region.body), trace_.ops.end()},
          .next_name = trace_.next_name};
}

void Segmenter::close_region(const std::vector<OpRef>& replacement) {
  Region region = std::move(regions_.back());
  regions_.pop_back();
  ValueSet changed = written_roots({trace_.ops.begin() + static_cast<ptrdiff_t>(region.body), trace_.ops.end()});
  trace_.ops.resize(region.body);
  for (const Value& argument : region.arguments) {
    if (!active_.contains(aliases_.view_op(argument)->args[0].tensor())) active_.erase(argument);
  }
  append([&] {
    for (const OpRef& op : replacement) builder().append(op);
  });

  ValueSet kept;
  if (region.kind != Region::kMapped) kept.insert(region.arguments.begin(), region.arguments.end());
  for (const OpRef& op : replacement) kept.insert(op->results.begin(), op->results.end());
  untrack([&](const Tracked& entry) {
    const Value& value = value_of(entry.proxy);
    return entry.depth > regions_.size() && (!kept.contains(value) || changed.contains(aliases_.root(value)));
  });
  for (Tracked& entry : tracked_) {
    if (entry.depth <= regions_.size()) continue;
    entry.depth = regions_.size();
    set_requires_grad(entry.proxy, active_.contains(value_of(entry.proxy)));
  }
}

void Segmenter::append(const std::function<void()>& build) {
  try {
    commit(build);
  } catch (const Declined&) {
    throw Unsupported("a function transform meets an operation or a write that it cannot express");
  }
}

ValueSet Segmenter::written_roots(const std::vector<OpRef>& ops) const {
  ValueSet roots;
  for_each_leaf(ops, [&](const Op& op) {
    if (op.is(prims::kWrite)) roots.insert(aliases_.root(op.args[0].tensor()));
  });
  return roots;
}

std::vector<Segmenter::Tracked> Segmenter::untrack(const std::function<bool(const Tracked&)>& condition) {
  std::vector<Tracked> removed;
  positions_.clear();
  for (const Tracked& entry : std::exchange(tracked_, {})) {
    if (condition(entry)) {
      removed.push_back(entry);
    } else {
      positions_[entry.proxy.ptr()] = tracked_.size();
      tracked_.push_back(entry);
    }
  }
  return removed;
}

// Whether any of the values may change with the arguments of the open regions, or of those that map.
bool Segmenter::follows_arguments(const Values& values, bool only_mapped) const {
  ValueSet varying;
  for (const Region& region : regions_) {
    if (!only_mapped || region.kind == Region::kMapped)
      varying.insert(region.arguments.begin(), region.arguments.end());
  }
  auto varies = [&](const Value& value) { return varying.contains(value) || varying.contains(aliases_.root(value)); };
  for_each_leaf(trace_.ops, [&](const Op& op) {
    if (std::ranges::none_of(op.args.tensors(), varies)) return;
    varying.insert(op.results.begin(), op.results.end());
    if (op.is(prims::kWrite)) varying.insert(aliases_.root(op.args[0].tensor()));
  });
  return std::ranges::any_of(values, varies);
}

// A transform needs its region whole. So this segment computes only what the call needs, and the next one starts the
// open regions again from their operands.
nb::object Segmenter::call_inside_regions(const std::vector<nb::object>& operands, bool only_reads, bool is_random,
                                          const std::function<nb::object()>& make_call) {
  Values read = values_of(operands);
  bool follows = follows_arguments(read, false);
  if (follows_arguments(read, true)) throw Unsupported("an operation inside torch.vmap needs real tensors");
  Trace carried{.ops = {trace_.ops.begin() + static_cast<ptrdiff_t>(regions_.front().start), trace_.ops.end()}};
  Values outside = free_values(carried);
  ValueSet changed = written_roots(carried.ops);
  bool can_repeat = std::ranges::none_of(outside, [&](const Value& x) { return changed.contains(aliases_.root(x)); });
  for_each_leaf(carried.ops, [&](const Op& op) { can_repeat &= !op.has(kRandom | kExternal); });
  if (!can_repeat || (!only_reads && !operands.empty())) throw Unsupported(kNeedsRealTensors);

  nb::list held;
  std::vector<std::pair<Value, Segment::Input>> literals;
  for (const Value& value : outside) {
    auto input = inputs_.find(value);
    if (input != inputs_.end() && input->second.literal.is_valid()) {
      literals.emplace_back(*input);
    } else if (input != inputs_.end()) {
      held.append(std::ranges::find(tracked_, input->second.slot, &Tracked::slot)->proxy);
    } else {
      held.append(make_proxy(value));
      tracked_.back().depth = 0;
    }
  }
  // The operands that were made inside are real for this call alone.
  std::vector<Tracked> inside = untrack([](const Tracked& entry) { return entry.depth > 0; });
  for (const nb::object& proxy : operands) {
    auto entry = std::ranges::find_if(inside, [&](const Tracked& candidate) { return candidate.proxy.is(proxy); });
    if (entry == inside.end() || positions_.contains(proxy.ptr())) continue;
    on_new_proxy(proxy);
  }
  std::vector<Region> regions = std::exchange(regions_, {});
  auto resume = [&] {
    untrack([](const Tracked& entry) { return entry.depth > 0; });
    earlier_.forget();  // It defines the values that are about to be defined again.
    take_inputs(held, nb::dict());
    for (const auto& [value, input] : literals) {
      trace_.inputs.push_back(value);
      inputs_[value] = input;
    }
    ValueSet differentiated;
    for (Region& region : regions) {
      if (region.kind == Region::kReverse) differentiated.insert(region.arguments.begin(), region.arguments.end());
    }
    size_t start = regions.front().start;
    for (const OpRef& op : carried.ops) {
      append([&] { builder().append(op); });
      if (!op->results.empty() && differentiated.contains(op->result())) active_.insert(op->result());
    }
    for (Region& region : regions) {
      region.start -= start;
      region.body -= start;
    }
    regions_ = std::move(regions);
    for (const Tracked& entry : inside) {
      on_new_proxy(entry.proxy);
      tracked_.back() = entry;
      set_requires_grad(entry.proxy, active_.contains(value_of(entry.proxy)));
    }
  };

  nb::object result;
  try {
    result = make_call();
  } catch (const nb::python_error&) {
    resume();
    throw;
  }
  resume();
  for (const nb::object& leaf : torch::leaves(result)) {
    if (!is_proxy(leaf)) continue;
    // The transforms would take it for a constant, and the same for all examples.
    if (is_random || (follows && is_differentiable(value_of(leaf).dtype()))) throw Unsupported(kNeedsRealTensors);
  }
  return result;
}

}  // namespace fulmen::driver

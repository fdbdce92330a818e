#include "driver/tracer/transform_regions.h"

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

size_t TransformRegions::open(Kind kind, const std::function<Values()>& make_arguments) {
  Region region{.kind = kind, .start = segmenter_.trace().ops.size()};
  segmenter_.append([&] { region.arguments = make_arguments(); });
  region.body = segmenter_.trace().ops.size();
  region.effect_count = segmenter_.capture().effect_count();
  // What a loop carries may come to require a gradient in a later step.
  bool is_active = kind == Kind::kReverse || (kind == Kind::kSubgraph && torch::Modes::current().grad);
  for (const Value& argument : region.arguments) {
    if (is_active && is_differentiable(argument.dtype())) segmenter_.requiring_grad().insert(argument);
  }
  open_.push_back(std::move(region));
  return open_.size();
}

std::vector<OpRef> TransformRegions::ops_from(size_t start) const {
  const std::vector<OpRef>& ops = segmenter_.trace().ops;
  return {ops.begin() + static_cast<ptrdiff_t>(start), ops.end()};
}

Trace TransformRegions::function_at(size_t depth) const {
  if (depth != open_.size()) throw Unsupported(kLeftByException);
  const Region& region = open_.back();
  return {.inputs = region.arguments, .ops = ops_from(region.body), .next_name = segmenter_.trace().next_name};
}

void TransformRegions::close(const std::vector<OpRef>& replacement) {
  Region region = std::move(open_.back());
  open_.pop_back();
  ValueSet changed = written_roots(ops_from(region.body));
  segmenter_.trace().ops.resize(region.body);
  for (const Value& argument : region.arguments) {
    if (!segmenter_.requires_grad(segmenter_.aliases().view_op(argument)->args[0].tensor()))
      segmenter_.requiring_grad().erase(argument);
  }
  segmenter_.append([&] {
    for (const OpRef& op : replacement) segmenter_.builder().append(op);
  });

  ValueSet kept;
  if (region.kind != Kind::kMapped) kept.insert(region.arguments.begin(), region.arguments.end());
  for (const OpRef& op : replacement) kept.insert(op->results.begin(), op->results.end());
  segmenter_.proxies().remove_if([&](const ProxyTable::Entry& entry) {
    const Value& value = segmenter_.value_of(entry.proxy);
    return entry.depth > open_.size() && (!kept.contains(value) || changed.contains(segmenter_.aliases().root(value)));
  });
  for (ProxyTable::Entry& entry : segmenter_.proxies()) {
    if (entry.depth <= open_.size()) continue;
    entry.depth = open_.size();
    segmenter_.refresh_requires_grad(entry.proxy);
  }
}

ValueSet TransformRegions::written_roots(const std::vector<OpRef>& ops) const {
  ValueSet roots;
  for_each_leaf(ops, [&](const Op& op) {
    if (op.is(prims::kWrite)) roots.insert(segmenter_.aliases().root(op.args[0].tensor()));
  });
  return roots;
}

// Whether any of the values may change with the arguments of the open regions, or of those that map.
bool TransformRegions::follows_arguments(const Values& values, bool only_mapped) const {
  ValueSet varying;
  for (const Region& region : open_) {
    if (!only_mapped || region.kind == Kind::kMapped) varying.insert(region.arguments.begin(), region.arguments.end());
  }
  auto varies = [&](const Value& value) {
    return varying.contains(value) || varying.contains(segmenter_.aliases().root(value));
  };
  for_each_leaf(segmenter_.trace().ops, [&](const Op& op) {
    if (std::ranges::none_of(op.args.tensors(), varies)) return;
    varying.insert(op.results.begin(), op.results.end());
    if (op.is(prims::kWrite)) varying.insert(segmenter_.aliases().root(op.args[0].tensor()));
  });
  return std::ranges::any_of(values, varies);
}

bool TransformRegions::is_in_subgraph() const { return std::ranges::count(open_, Kind::kSubgraph, &Region::kind) > 0; }

// A transform must see every op of its function.
bool TransformRegions::can_open_subgraph() {
  return std::ranges::count(open_, Kind::kSubgraph, &Region::kind) == std::ssize(open_) &&
         !segmenter_.has_observed(&Observations::inlines_subgraphs);
}

void TransformRegions::inline_subgraphs() {
  segmenter_.require_observation(&Observations::inlines_subgraphs, "a branch or a loop's body cannot be traced apart");
}

bool TransformRegions::has_side_effects() const {
  return segmenter_.capture().has_effects(open_.back().effect_count, segmenter_.capture().effect_count());
}

nb::object TransformRegions::record_indexing(nb::handle function, nb::handle args) {
  if (!is_in_subgraph() || !indexing_forms.contains(function)) return {};
  nb::object result = segmenter_.record_or_pin(indexing_forms[function], args, nb::dict());
  if (result.is_valid() && segmenter_.is_proxy(result))
    indexed_[segmenter_.root_of(result)] = segmenter_.root_of(args[0]);
  return result;
}

void TransformRegions::before_write(const Value& root) {
  if (indexed_.empty() || !is_in_subgraph()) return;
  auto would_see_it = [&](const ProxyTable::Entry& entry) {
    auto copy = indexed_.find(segmenter_.root_of(entry.proxy));
    return copy != indexed_.end() && copy->second == root &&
           segmenter_.stage().ask([&] { return Py_REFCNT(entry.proxy.ptr()) > 1; });
  };
  if (indexed_.contains(root) || std::ranges::any_of(segmenter_.proxies(), would_see_it)) inline_subgraphs();
}

void TransformRegions::reopen(std::vector<Region> regions, const std::vector<OpRef>& ops) {
  ValueSet differentiated;
  for (Region& region : regions) {
    if (region.kind == Kind::kReverse) differentiated.insert(region.arguments.begin(), region.arguments.end());
  }
  size_t start = regions.front().start;
  for (const OpRef& op : ops) {
    segmenter_.append([&] { segmenter_.builder().append(op); });
    if (!op->results.empty() && differentiated.contains(op->result())) segmenter_.requiring_grad().insert(op->result());
  }
  for (Region& region : regions) {
    region.start -= start;
    region.body -= start;
  }
  open_ = std::move(regions);
}

// A transform needs its region whole. So this segment computes only what the call needs, and the next one starts the
// open regions again from their operands.
nb::object TransformRegions::call_outside(const std::vector<nb::object>& operands, bool only_reads, bool is_random,
                                          const std::function<nb::object()>& make_call) {
  if (is_in_subgraph()) inline_subgraphs();
  Values read = segmenter_.values_of(operands);
  bool follows = follows_arguments(read, false);
  if (follows_arguments(read, true)) throw Unsupported("an operation inside torch.vmap needs real tensors");
  Trace carried{.ops = ops_from(open_.front().start)};
  Values outside = free_values(carried);
  ValueSet changed = written_roots(carried.ops);
  bool can_repeat =
      std::ranges::none_of(outside, [&](const Value& x) { return changed.contains(segmenter_.aliases().root(x)); });
  for_each_leaf(carried.ops, [&](const Op& op) { can_repeat &= !op.has(kRandom | kExternal); });
  if (!can_repeat || (!only_reads && !operands.empty())) throw Unsupported(kNeedsRealTensors);

  nb::list held;
  std::vector<std::pair<Value, Segment::Input>> literals;
  for (const Value& value : outside) {
    const Segment::Input* input = segmenter_.stage().find_input(value);
    if (input != nullptr && input->literal.is_valid()) {
      literals.emplace_back(value, *input);
    } else if (input != nullptr) {
      held.append(std::ranges::find(segmenter_.proxies(), input->slot, &ProxyTable::Entry::slot)->proxy);
    } else {
      nb::object proxy = segmenter_.make_proxy(value);
      segmenter_.proxies().at(proxy).depth = 0;
      held.append(proxy);
    }
  }
  // The operands that were made inside are real for this call alone.
  std::vector<ProxyTable::Entry> inside =
      segmenter_.proxies().remove_if([](const ProxyTable::Entry& entry) { return entry.depth > 0; });
  for (const nb::object& proxy : operands) {
    auto entry =
        std::ranges::find_if(inside, [&](const ProxyTable::Entry& candidate) { return candidate.proxy.is(proxy); });
    if (entry != inside.end() && !segmenter_.proxies().contains(proxy))
      segmenter_.track({.proxy = proxy, .depth = depth()});
  }
  std::vector<Region> regions = std::exchange(open_, {});
  auto resume = [&] {
    segmenter_.proxies().remove_if([](const ProxyTable::Entry& entry) { return entry.depth > 0; });
    segmenter_.earlier_segments().forget();  // It defines the values that are about to be defined again.
    segmenter_.take_inputs(held);
    for (const auto& [value, input] : literals) segmenter_.stage().add_input(value, input);
    reopen(std::move(regions), carried.ops);
    for (const ProxyTable::Entry& entry : inside) {
      segmenter_.track(entry);
      segmenter_.refresh_requires_grad(entry.proxy);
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
    if (!segmenter_.is_proxy(leaf)) continue;
    // The transforms would take it for a constant, and the same for all examples.
    if (is_random || (follows && is_differentiable(segmenter_.value_of(leaf).dtype())))
      throw Unsupported(kNeedsRealTensors);
  }
  return result;
}

}  // namespace fulmen::driver

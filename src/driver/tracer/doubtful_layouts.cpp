#include "driver/tracer/doubtful_layouts.h"

#include <algorithm>
#include <array>

#include "passes/aliases.h"
#include "symbolic/assumptions.h"

namespace fulmen::driver {
namespace {

// Eager keeps this layout at every size.
bool is_plain(const Value& value) { return value.rank() < 2 || value.strides() == contiguous_strides(value.sizes()); }

bool may_be_small(const Expr& size) { return !known_less(1, size) && !simplified(size).is_constant(); }

bool is_small_now(const Expr& size) { return may_be_small(size) && current_value(size) < 2; }

bool reduces(const Op& op) {
  return op.is(Family::kReduction) || std::ranges::any_of(op.body, [](const OpRef& inner) { return reduces(*inner); });
}

// As a slice of a plain tensor is.
bool has_usual_order(const Value& value) {
  Shape strides = value.strides();
  std::erase(strides, 0);
  auto ascends = [](const Expr& outer, const Expr& inner) { return !known_at_most(inner, outer); };
  return is_plain(value) || std::ranges::adjacent_find(strides, ascends) == strides.end();
}

// Whether its result may take over the very strides of an operand, and not just their order.
bool may_keep_strides(const Op& op) {
  constexpr std::array kKeeping = {"clone", "_to_copy", "flip", "nan_to_num", "_prelu_kernel", "constant_pad_nd"};
  const std::string& name = op.info->name;
  return !op.info->decompose || std::ranges::count(kKeeping, name) > 0 || name.ends_with("_like") ||
         name.ends_with("_loss") || name.ends_with("_scatter") || name.starts_with("binary_cross_entropy");
}

// Products, reductions and norms.
bool ignores_layouts(const Op& op, const Value& result) {
  return result.rank() < 2 || (op.is(Family::kLibrary) && op.info->shape) || (is_plain(result) && reduces(op));
}

}  // namespace

void DoubtfulLayouts::add_copy(const Value& root, const TensorType& from, const TensorType& to) {
  doubts_[root].copies.emplace_back(from, to);
}

void DoubtfulLayouts::follow(const std::vector<OpRef>& ops) {
  for (; followed_ < ops.size(); ++followed_) follow(*ops[followed_]);
}

void DoubtfulLayouts::follow(const Op& op) {
  if (op.is(Family::kComposite) && !op.info->decompose) {
    for (const OpRef& inner : op.body) follow(*inner);
    return;
  }
  bool only_views = is_view(op) || (!op.body.empty() &&
                                    std::ranges::all_of(op.body, [](const OpRef& inner) { return is_view(*inner); }));
  Values operands = op.args.tensors();
  for (const Value& result : op.results) {
    if (!only_views && ignores_layouts(op, result)) continue;
    Values sources;
    std::ranges::copy_if(operands, std::back_inserter(sources), [&](const Value& x) { return doubts_.contains(x); });
    bool is_ordered = has_usual_order(result) && std::ranges::all_of(operands, has_usual_order) &&
                      std::ranges::all_of(sources, [&](const Value& x) { return doubts_[x].is_ordered; });
    if (is_ordered && !only_views && !may_keep_strides(op)) continue;
    Shape sizes;
    if (!only_views && !(is_plain(result) && std::ranges::all_of(operands, is_plain))) {
      for (const Value& value : operands) std::ranges::copy_if(value.sizes(), std::back_inserter(sizes), may_be_small);
      std::ranges::copy_if(result.sizes(), std::back_inserter(sizes), may_be_small);
    }
    if (sources.empty() && sizes.empty() && !doubts_.contains(result)) continue;
    doubts_[result].is_ordered = is_ordered;
    doubts_[result].sizes = std::move(sizes);
    doubts_[result].sources = std::move(sources);
  }
}

bool DoubtfulLayouts::settle(const Value& value) {
  for (Values open = {value}; !open.empty();) {
    auto doubt = doubts_.extract(open.back());
    open.pop_back();
    if (!doubt) continue;
    for (const Expr& size : doubt.mapped().sizes) {
      if (may_be_small(size) && size < 2) return false;
    }
    for (const auto& [from, to] : doubt.mapped().copies) {
      if (!rule_out_view(from, to)) return false;
    }
    open.insert(open.end(), doubt.mapped().sources.begin(), doubt.mapped().sources.end());
  }
  return true;
}

bool rule_out_empty_swap(const TensorType& type) {
  auto swaps = [](const Expr& outer, const Expr& inner) {
    return (may_be_small(outer) || may_be_small(inner)) && !known_less(1, inner) && outer < 1 && decide_equal(inner, 1);
  };
  return std::ranges::adjacent_find(type.sizes, swaps) == type.sizes.end();
}

bool has_small_symbolic_size(const TensorType& type) { return std::ranges::any_of(type.sizes, is_small_now); }

void pin_small_sizes(const TensorType& type) {
  for (const Expr& size : type.sizes) {
    if (is_small_now(size)) decide_equal(size, current_value(size));
  }
}

}  // namespace fulmen::driver

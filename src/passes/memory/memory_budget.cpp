#include "passes/memory/memory_budget.h"
#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "ops/collectives.h"
#include "ops/matmul.h"
#include "passes/aliases.h"
#include "passes/memory/recomputation.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

// The range searched for the number of FLOPs that a saved byte is worth, as logarithms to base 2.
constexpr double kLeastWorth = -4;
constexpr double kMostWorth = 24;
constexpr int kSearchSteps = 18;

// Equal layers would all change sides at once. Later ones are made a little dearer, since by the time that backward
// recomputes the earlier ones it has freed the rest.
constexpr double kLastRegionSurcharge = 0.1;

constexpr double kFlopsPerOpaqueElement = 16;

double elements(const Value& value) { return static_cast<double>(likely_elements(value)); }
double size(const Value& value, int dim) {
  return static_cast<double>(std::max<int64_t>(value.size(dim).estimate(), 1));
}

double flops(const Op& op) {
  const std::string& name = op.info->name;
  Values operands = op.args.tensors();
  if (std::optional<ops::Matmul> matmul = ops::as_matmul(op))  // A scaled one runs at twice the speed.
    return (matmul->is_scaled ? 1 : 2) * elements(matmul->a) * size(matmul->b, matmul->is_transposed ? -2 : -1);
  if (name == "convolution") return 2 * elements(op.result()) * elements(operands[1]) / size(operands[1], 0);
  if (ops::is_attention(op)) return ops::Attention::of(op).flops();
  if (name.starts_with("_scaled_dot_product")) return 4 * elements(operands[0]) * size(operands[1], -2);
  double largest = elements(op.result());
  for (const Value& operand : operands) largest = std::max(largest, elements(operand));
  return op.is(Family::kLibrary) ? kFlopsPerOpaqueElement * largest : largest;
}

// The positions of the ops that make a value and that last read its memory.
struct Lifetime {
  Value value;
  size_t first, last;
};

// Divides forward into regions, which backward recomputes one at a time from the values that cross between them.
// The peak is then what crosses and the largest region, so the division makes their sum least.
class Regions {
 public:
  Regions(const Trace& forward, const Values& usually_saved, const ValueSet& cheap) : load_before_(1) {
    ValueSet saved(usually_saved.begin(), usually_saved.end());
    for (const OpRef& op : forward.ops) {
      double load = load_before_.back();
      for (const Value& result : op->results)
        load += saved.contains(result) ? static_cast<double>(likely_bytes(result)) : 0;
      load_before_.push_back(load);
    }
    find_lifetimes(forward, cheap);
    constexpr double kStep = 0.85;
    constexpr int kTrials = 40;
    double least = std::numeric_limits<double>::infinity();
    for (int trial = 0; trial < kTrials && load_before_.back() > 0; ++trial) {
      double capacity = load_before_.back() * std::pow(kStep, trial);
      auto [crossing, starts] = divide(capacity);
      if (crossing + capacity >= least) continue;
      least = crossing + capacity;
      starts_ = std::move(starts);
    }
  }

  // From 0 for the first region to 1 for the last.
  double place_of(size_t position) const {
    return static_cast<double>(region_of(position)) / static_cast<double>(std::max<size_t>(starts_.size(), 1));
  }

  ValueSet crossing_values() const {
    ValueSet crossing;
    for (const Lifetime& life : lifetimes_) {
      if (region_of(life.first) != region_of(life.last)) crossing.insert(life.value);
    }
    return crossing;
  }

 private:
  ptrdiff_t region_of(size_t position) const { return std::ranges::upper_bound(starts_, position) - starts_.begin(); }

  // What comes cheaply from the inputs alone, such as a mask or a cast weight, ties no region to another.
  void find_lifetimes(const Trace& forward, const ValueSet& cheap) {
    Aliases aliases(forward);
    ValueMap<size_t> indices;
    for (size_t position = 0; position < forward.ops.size(); ++position) {
      const Op& op = *forward.ops[position];
      bool is_derived = false;
      for (const Value& operand : op.args.tensors()) {
        auto found = indices.find(aliases.root(operand));
        if (found == indices.end()) continue;
        lifetimes_[found->second].last = position;
        is_derived = true;
      }
      for (const Value& result : op.results) {
        if (is_view(op) || (!is_derived && cheap.contains(result))) continue;
        indices[result] = lifetimes_.size();
        lifetimes_.push_back({result, position, position});
      }
    }
  }

  // The bytes that cross a boundary just before each op. A value that outlives several regions is paid for once.
  std::vector<double> widths(double capacity) const {
    std::vector<double> changes(load_before_.size() + 1);
    for (const Lifetime& life : lifetimes_) {
      double regions = std::max(1.0, (load_before_[life.last] - load_before_[life.first]) / capacity);
      double share = static_cast<double>(likely_bytes(life.value)) / regions;
      changes[life.first + 1] += share;
      changes[life.last + 1] -= share;
    }
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return changes;
  }

  // The fewest crossing bytes with no region over `capacity`, and where the regions after the first start.
  std::pair<double, std::vector<size_t>> divide(double capacity) const {
    std::vector<double> best = widths(capacity);
    std::vector<size_t> previous(load_before_.size());
    std::deque<size_t> window = {0};  // Ascending in position and in `best`.
    for (size_t position = 1; position < load_before_.size(); ++position) {
      while (!window.empty() && load_before_[position] - load_before_[window.front()] > capacity) window.pop_front();
      if (window.empty()) return {std::numeric_limits<double>::infinity(), {}};
      previous[position] = window.front();
      best[position] += best[window.front()];
      while (!window.empty() && best[window.back()] > best[position]) window.pop_back();
      window.push_back(position);
    }
    std::vector<size_t> starts;
    for (size_t start = previous.back(); start > 0; start = previous[start]) starts.push_back(start);
    std::ranges::reverse(starts);
    return {best[previous.size() - 1], starts};
  }

  std::vector<double> load_before_;  // For each op and for the end, the bytes usually saved from earlier ops.
  std::vector<Lifetime> lifetimes_;
  std::vector<size_t> starts_;
};

// Only the ops that matter to a result or to backward.
JointTrace without_dead_code(JointTrace joint) {
  Values outputs = joint.forward.outputs;
  for (const OpRef& op : joint.backward.ops)
    std::ranges::copy(op->args.tensors(), std::back_inserter(joint.forward.outputs));
  std::ranges::copy(joint.backward.outputs, std::back_inserter(joint.forward.outputs));
  joint.forward = eliminate_dead_code(joint.forward);
  joint.forward.outputs = outputs;
  return joint;
}

}  // namespace

Values choose_saved_values_within(const JointTrace& whole, const ValueSet& copied, const ValueSet& kept,
                                  std::optional<double> budget) {
  Values usual = choose_saved_values(whole, copied, kept);
  if (!budget) return usual;
  ValueSet inputs(whole.forward.inputs.begin(), whole.forward.inputs.end());
  auto bytes_of = [&](const Values& saved) {
    int64_t total = 0;
    for (const Value& value : saved)
      total += inputs.contains(value) && !copied.contains(value) ? 0 : likely_bytes(value);
    return static_cast<double>(total);
  };
  double limit = *budget <= 1 ? *budget * bytes_of(usual) : *budget;
  if (bytes_of(usual) <= limit) return usual;

  JointTrace joint = without_dead_code(whole);
  ValueSet cheap = cheap_values(joint.forward);
  Regions regions(joint.forward, usual, cheap);
  ValueSet crossing = regions.crossing_values();
  std::erase_if(cheap, [&](const Value& value) { return crossing.contains(value); });

  // What was computed without a gradient, such as a fused loss's own gradients, is not worth computing twice.
  std::vector<std::pair<const Op*, double>> work;
  for (size_t position = 0; position < joint.forward.ops.size(); ++position) {
    const Op& op = *joint.forward.ops[position];
    bool crosses = std::ranges::any_of(op.results, [&](const Value& result) { return crossing.contains(result); });
    if (op.results.empty() || op.is_effectful() || op.no_grad || crosses || op.is(collectives::kUnshard)) continue;
    work.emplace_back(&op, flops(op) * (1 + kLastRegionSurcharge * regions.place_of(position)));
  }
  auto cut_at = [&](double worth) {
    Prices prices;
    for (auto [op, count] : work) prices[op] = std::llround(count / std::exp2(worth));
    return cheapest_cut(joint, copied, cheap, prices);
  };

  Values best = cut_at(kMostWorth);
  if (bytes_of(best) >= bytes_of(usual)) return usual;
  limit = std::max(limit, bytes_of(best));
  double low = kLeastWorth;
  double high = kMostWorth;
  for (int step = 0; step < kSearchSteps; ++step) {
    double middle = (low + high) / 2;
    Values saved = cut_at(middle);
    bool fits = bytes_of(saved) <= limit;
    (fits ? high : low) = middle;
    if (fits) best = std::move(saved);
  }
  return best;
}

}  // namespace fulmen

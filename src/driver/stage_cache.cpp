#include "driver/stage_cache.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "torch/arguments.h"

namespace fulmen::driver {
namespace {

// A size that was extrapolated wrongly shows once its op has run. That is too late once there has been an effect.
bool may_trust_sizes(const Call& call, const Stage& stage) {
  if (stage.runs_eagerly) return true;
  bool has_effects = call.has_effects || stage.segment.has_effects();
  return !has_effects || stage.segment.compiled->fitted_sizes().hold(call.numbers);
}

// Finds the kind of the guard that fails, and gives how many come before it.
size_t classify(Miss& miss, const Stage& stage, Call& call) {
  using Change = interpreter::Prologue::Change;
  using enum torch::NumberGuards::Failure;
  if (std::optional<Change> change = stage.prologue.first_change(call.slots)) {
    miss.path = std::move(change->path);
    miss.kind = change->kind == Change::kValue    ? Miss::kValue
                : change->kind == Change::kFlag   ? Miss::kFlag
                : change->kind == Change::kTensor ? Miss::kTensor
                                                  : Miss::kOther;
    return change->position;
  }
  auto failure = stage.number_guards.first_failure(call.slots, call.numbers);
  miss.kind = failure == kEquation     ? Miss::kEquation
              : failure == kComparison ? Miss::kComparison
              : failure == kInput      ? Miss::kTensor
                                       : Miss::kOther;
  return SIZE_MAX;
}

std::string outcome_text(const EagerCall::Outcome& outcome) {
  constexpr size_t kMostLetters = 80;
  if (outcome.exception.is_valid() || outcome.key.size() <= kMostLetters) return outcome.key;
  return cat(torch::leaves(outcome.result).size(), " values");
}

}  // namespace

// The stages that may come next, or null after an outcome that was never seen.
std::vector<StageRef>* StageCache::candidates(Call& call) {
  if (call.path.empty()) return &entries_;
  auto& [stage, outcome] = call.path.back();
  auto branch = stage->branches.find(outcome.key);
  if (branch == stage->branches.end()) return nullptr;
  for (size_t i = 0; i < outcome.parts.size(); ++i) {
    call.reserve(branch->second.results[i] + 1);
    call.slots[branch->second.results[i]] = outcome.parts[i];
  }
  return &branch->second.next;
}

StageRef StageCache::match(Call& call) {
  const std::vector<StageRef>* stages = candidates(call);
  // By index, since a guard may let another thread add or drop a stage.
  for (size_t i = stages == nullptr ? 0 : stages->size(); i-- > 0;) {
    if (i >= stages->size()) continue;
    StageRef stage = (*stages)[i];
    if (stage->modes != call.modes) continue;
    call.reserve(stage->slot_count);
    if (!stage->accepts(call.slots, call.numbers) || !may_trust_sizes(call, *stage)) continue;
    rested_in_a_row_ = 0;
    return stage;
  }
  return nullptr;
}

// Of the stages that the call could not use, the one that gets furthest tells most, and of those the newest.
std::optional<Miss> StageCache::explain_miss(Call& call) {
  const std::vector<StageRef>* stages = candidates(call);
  Miss miss{.root = call.path.empty() ? nullptr : call.path.front().stage.get()};
  if (stages == nullptr) {
    const auto& [stage, outcome] = call.path.back();
    const EagerCall& made = *stage->call;  // NOLINT(bugprone-unchecked-optional-access)
    miss.failure = {cat(made.name(), " has a new outcome: ", outcome_text(outcome)), stage->call_line};
    miss.kind = made.is_truth_test() ? Miss::kComparison : Miss::kOutcome;
    return miss;
  }
  if (stages->empty()) return std::nullopt;
  miss.failure.reason = "the gradient, inference or autocast mode, or a default dtype or device, has changed";
  StageRef closest;
  size_t furthest = 0;
  for (const StageRef& stage : std::vector(*stages)) {  // A guard may let another thread change them.
    if (stage->modes != call.modes) continue;
    Miss each{.root = miss.root};
    call.reserve(stage->slot_count);
    size_t passed = classify(each, *stage, call);
    if (passed < furthest) continue;
    std::tie(closest, furthest, miss) = std::tuple(stage, passed, std::move(each));
  }
  if (closest && closest->accepts(call.slots, call.numbers, &miss.failure))
    miss.failure.reason = "a size was mispredicted";
  return miss;
}

void StageCache::stop_compiling(const Call& call) {
  (call.path.empty() ? is_resting_ : call.path.front().stage->runs_eagerly) = true;
}

// Now and then it looks back. If most compilations have come back into use, there is an end to the variants, and the
// rest are worth compiling. Otherwise the idle ones go, since their guards cost time, and one new one is tried.
bool StageCache::rests() {
  constexpr size_t kGrowthOfInterval = 8;
  if (!is_resting_) return false;
  ++rested_in_a_row_;
  if (++calls_rested_ < next_review_) return true;
  rested_in_a_row_ = 0;
  next_review_ *= kGrowthOfInterval;
  auto used = static_cast<size_t>(std::ranges::count_if(entries_, &Stage::was_used));
  if (used > 1 && 4 * used >= 3 * entries_.size() && !is_full()) {
    misses.extend_patience();
    is_resting_ = false;
  } else {
    std::vector<StageRef> all = entries_;  // Their destructors may run Python.
    std::erase_if(entries_, [](const StageRef& entry) { return !entry->was_used; });
  }
  for (const StageRef& entry : entries_) entry->was_used = false;
  return is_full();
}

bool StageCache::skips_lookup() {
  constexpr size_t kLongRest = 128;
  constexpr size_t kCallsForEachLookup = 17;  // A prime, so that calls which come in cycles all get their turn.
  return rested_in_a_row_ >= kLongRest && ++calls_rested_ % kCallsForEachLookup != 0;
}

void StageCache::clear() {
  misses.forget();
  is_resting_ = false;
  rested_in_a_row_ = 0;
  std::exchange(entries_, {});
}

bool StageCache::count_compilation() {
  return options_.uses_cache && compilation_count_++ < options_.compilation_limit;
}

void StageCache::add(Call& call, size_t known_stages, const std::vector<std::vector<Slot>>& outcome_slots,
                     bool to_be_kept) {
  bool is_kept = to_be_kept && count_compilation();
  // From the end, so that other threads never find half a path.
  for (size_t i = call.path.size(); i-- > std::max<size_t>(known_stages, 1);) {
    Branch& branch = call.path[i - 1].stage->branches[call.path[i - 1].outcome.key];
    branch.results = outcome_slots[i - 1];
    if (is_kept) branch.next.push_back(call.path[i].stage);
  }
  if (is_kept && known_stages == 0) entries_.push_back(call.path.front().stage);
}

void StageCache::add_eager(const StageRef& first) {
  first->runs_eagerly = true;
  if (count_compilation() && std::ranges::count(entries_, first) == 0) entries_.push_back(first);
}

}  // namespace fulmen::driver

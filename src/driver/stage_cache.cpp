#include "driver/stage_cache.h"

#include <algorithm>

namespace fulmen::driver {
namespace {

// A size that was extrapolated wrongly shows once its op has run. That is too late once there has been an effect.
bool may_trust_sizes(const Call& call, const Stage& stage) {
  if (stage.runs_eagerly) return true;
  bool has_effects = call.has_effects || stage.segment.has_effects();
  return !has_effects || stage.segment.compiled->fitted_sizes().hold(call.numbers);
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
  // By index, since a guard may let another thread add a stage.
  for (size_t i = stages == nullptr ? 0 : stages->size(); i-- > 0;) {
    StageRef stage = (*stages)[i];
    if (stage->modes != call.modes) continue;
    call.reserve(stage->slot_count);
    if (stage->accepts(call.slots, call.numbers) && may_trust_sizes(call, *stage)) return stage;
  }
  return nullptr;
}

// Of the stages that the call could not use, the newest tells most.
std::optional<GuardFailure> StageCache::explain_miss(Call& call) {
  const std::vector<StageRef>* stages = candidates(call);
  if (stages == nullptr) {
    const auto& [stage, outcome] = call.path.back();
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    return GuardFailure{cat(stage->call->name(), " has a new outcome: ", outcome.key), stage->call_line};
  }
  if (stages->empty()) return std::nullopt;
  auto found = std::ranges::find(stages->rbegin(), stages->rend(), call.modes, &Stage::modes);
  if (found == stages->rend())
    return GuardFailure{"the gradient, inference or autocast mode, or a default dtype or device, has changed"};
  StageRef newest = *found;  // NOLINT(performance-unnecessary-copy-initialization): a guard may let a thread add one.
  GuardFailure failure;
  if (newest->accepts(call.slots, call.numbers, &failure)) failure.reason = "a size was mispredicted";
  if (std::optional<std::string> path = call.is_resumed() ? newest->prologue.changed_path(call.slots) : std::nullopt)
    observations.note_change(*path);
  return failure;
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

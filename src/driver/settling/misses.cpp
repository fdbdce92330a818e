#include "driver/settling/misses.h"

#include <algorithm>

namespace fulmen::driver {
namespace {

// How many misses it takes to split a piece at a guard. A needless split slows every call, so those that ordinary
// programs have a few variants of get more.
constexpr size_t kMissesOnState = 5;
constexpr size_t kMissesOnSizes = 5;
constexpr size_t kMissesOnPins = 3;
constexpr size_t kMissesOnBranches = 3;
constexpr size_t kMissesOnCounts = 2;       // Of things in data.
constexpr size_t kMissesAfterRealCall = 2;  // A number turns symbolic after its first.
constexpr size_t kMissesOfCrowdedTree = 6;  // At any of its lines.
constexpr size_t kMissesOfCrowdedCache = 8;

// And to stop compiling, in `recompile_limit`. Tensors come in many types, but seldom in ever new ones.
constexpr size_t kLeastPatience = 8;
constexpr size_t kShareOfLimit = 16;
constexpr size_t kMorePatienceForTensors = 4;

// A compilation that has served so many calls has paid for itself.
constexpr size_t kCallsToForget = 1000;

std::string tree_key(const Miss& miss) { return cat(reinterpret_cast<uintptr_t>(miss.root), " "); }

}  // namespace

Misses::Misses(const Options& options, Settling& settling, bool is_of_later_piece)
    : options_(options),
      settling_(settling),
      is_of_later_piece_(is_of_later_piece),
      patience_(std::max(kLeastPatience, options.compilation_limit / kShareOfLimit)) {}

Misses::Tally& Misses::add_to(const std::string& key, size_t calls) {
  Tally& tally = tallies_[key];
  if (calls - tally.latest_call > kCallsToForget) tally = {};
  tally.latest_call = calls;
  ++tally.count;
  return tally;
}

void Misses::forget() {
  tallies_.clear();
  changing_.clear();
  suspects_.clear();
}

bool Misses::note(const Miss& miss, size_t calls) {
  using enum Miss::Kind;
  if (settling_.may_split && (miss.kind == kValue || miss.kind == kFlag)) note_state(miss, calls);
  if (miss.kind == kEquation || miss.kind == kComparison || miss.kind == kOutcome) note_decision(miss, calls);

  size_t count =
      add_to(cat("guard ", tree_key(miss), miss.path.empty() ? cat(miss.failure.line) : miss.path), calls).count;
  if (options_.fullgraph || (miss.kind == kTensor && !options_.sizes_vary)) return false;
  // Arguments have no instruction to run for real, and several may change by turns.
  bool is_of_argument = !miss.failure.line.file && (miss.kind == kValue || miss.kind == kFlag);
  if (is_of_argument && add_to("arguments", calls).count >= 2 * patience_) return true;
  // A tree that is given up stays so.
  return count >= patience_ * (miss.kind == kTensor ? kMorePatienceForTensors : miss.root != nullptr ? 2 : 1);
}

void Misses::note_state(const Miss& miss, size_t calls) {
  if (is_of_later_piece_ && miss.kind == Miss::kValue &&
      add_to(cat("path ", miss.path), calls).count >= kMissesAfterRealCall) {
    changing_[miss.path] = miss.as_cause();
  }
  if (!miss.failure.line.file) return;
  std::string line = cat(miss.failure.line);
  Tally& tally = add_to(cat("state ", tree_key(miss), line), calls);
  tally.paths.insert(miss.path);
  if (tally.count < kMissesOnState) return;
  for (const std::string& path : tally.paths) changing_[path] = miss.kind == Miss::kValue ? miss.as_cause() : "";
  // One line that reads many objects is probably in a loop over them.
  if (tally.paths.size() > 1) settling_.suspects[line] = {miss.as_cause(), true};
}

void Misses::note_decision(const Miss& miss, size_t calls) {
  if (!miss.failure.line.file) return;
  std::string line = cat(miss.failure.line);
  bool is_on_data = miss.root != nullptr;
  bool is_branch = is_on_data && miss.kind == Miss::kComparison;
  size_t count = add_to(cat("decision ", tree_key(miss), line), calls).count;
  size_t in_all = add_to(cat("decisions ", tree_key(miss)), calls).count;
  size_t needed = is_branch                      ? kMissesOnBranches
                  : is_on_data                   ? kMissesOnCounts
                  : miss.kind == Miss::kEquation ? kMissesOnPins
                                                 : kMissesOnSizes;
  if (count >= needed) suspects_.insert(line);
  settling_.is_crowded |= count >= needed && is_branch;
  settling_.is_crowded |= in_all >= (is_on_data ? kMissesOfCrowdedTree : kMissesOfCrowdedCache);
  if (count < needed && !(settling_.is_crowded && miss.kind == Miss::kComparison && (is_on_data || in_all > 1))) return;
  bool is_lone = count < needed && in_all == 1;
  if (is_lone && settling_.suspects.contains(line)) return;
  settling_.suspects[line] = {.cause = miss.as_cause(),
                              .is_branch = is_branch,
                              .is_lone = is_lone,
                              .is_noted = !is_on_data && miss.kind == Miss::kEquation};
}

const std::string* Misses::cause_of_changes(const std::string& path) const {
  auto found = changing_.find(path);
  return found == changing_.end() ? nullptr : &found->second;
}

}  // namespace fulmen::driver

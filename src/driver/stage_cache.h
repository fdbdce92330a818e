#pragma once

#include "driver/settling/misses.h"
#include "driver/stages/call.h"
#include "driver/tracer/symbolizer.h"

namespace fulmen::driver {

// The compilations of the pieces that begin at one place: trees of stages, which branch on outcomes and guards.
class StageCache {
 public:
  StageCache(const Options& options, Settling& settling, bool is_of_later_piece)
      : misses(options, settling, is_of_later_piece), options_(options) {}

  // The stage that the call can go on with, or null.
  StageRef match(Call& call);

  // Why there is none, unless nothing has been compiled yet.
  std::optional<Miss> explain_miss(Call& call);

  // Calls that miss as this one has run eagerly from now on. If no first stage has accepted it, the cache *rests*, and
  // `rests` is asked at each such call.
  void stop_compiling(const Call& call);
  bool is_resting() const { return is_resting_; }
  bool rests();
  bool skips_lookup();  // For most calls, once it has long rested with no hit. Failing guards take time too.

  void clear();
  size_t compilation_count() const { return compilation_count_; }
  bool is_full() const { return compilation_count_ >= options_.compilation_limit; }

  // Adds the stages of the call's path after the first `known_stages`. Unless they are `to_be_kept`, only their
  // outcomes.
  void add(Call& call, size_t known_stages, const std::vector<std::vector<Slot>>& outcome_slots, bool to_be_kept);

  // From now on, calls that pass the guards of this first stage run eagerly.
  void add_eager(const StageRef& first);

  Observations observations;
  Misses misses;
  bool has_effects_around_last_save = false;  // On some path.

 private:
  std::vector<StageRef>* candidates(Call& call);
  bool count_compilation();  // Whether it may be kept.

  const Options& options_;
  std::vector<StageRef> entries_;  // The most recently made come last.
  size_t compilation_count_ = 0;
  bool is_resting_ = false;
  size_t calls_rested_ = 0;
  size_t rested_in_a_row_ = 0;
  size_t next_review_ = 256;  // After so many of those.
};

}  // namespace fulmen::driver

#pragma once

#include "driver/tracer/tracing.h"

namespace fulmen::driver {

// Traces a piece until it has found where that can end. Tracing changes no Python object, and the stages that have run
// are only retraced, so it can be repeated.
class PieceSearch {
 public:
  PieceSearch(Call& call, const Options& options, Observations& observations, Misses& misses,
              interpreter::InterpreterLog* log)
      : call_(call),
        options_(options),
        observations_(observations),
        misses_(misses),
        log_(log),
        known_stages_(call.path.size()) {}

  // Nothing if the piece cannot be compiled. Then, or if it ends early, `failure` says why.
  std::optional<Tracing::Success> run();
  std::optional<TracingFailure> failure;

  size_t known_stages() const { return known_stages_; }  // Those of the call's path that came from the cache.

 private:
  bool plan_after(TracingFailure latest);
  bool choose_position();
  void start_again();

  Call& call_;
  const Options& options_;
  Observations& observations_;
  Misses& misses_;
  interpreter::InterpreterLog* log_;
  size_t known_stages_;
  PieceEnd end_;
  bool may_end_at_tickets_ = true;
  int outdated_count_ = 0;
  int refusal_count_ = 0;
};

}  // namespace fulmen::driver

#pragma once

#include "driver/fallback_log.h"
#include "driver/settling/profit.h"
#include "driver/stage_cache.h"

namespace fulmen::driver {

struct TracingFailure;

// The call path of one compiled callable. It does not own the callable, so it is in no cycle with it.
//
// A call runs as *pieces*. Each has its guards, its stages and an epilogue, which gives either the result or suspended
// frames. Those run for real what could not be traced, and the next piece begins where they then stand.
class CompiledFunction {
 public:
  explicit CompiledFunction(Options options) : options_(std::move(options)) {}
  CompiledFunction(const CompiledFunction&) = delete;
  CompiledFunction& operator=(const CompiledFunction&) = delete;

  nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs);

  size_t hits() const { return hits_; }
  size_t misses() const { return misses_; }
  const torch::GraphPool& cuda_graphs() const { return *options_.backends.cuda_graphs; }
  const Timings& timings() const { return *options_.backends.timings; }
  nb::object last_log() const { return last_log_; }

  // The stages of the last call that ran compiled code.
  const std::vector<StageRef>& last_stages() const { return last_stages_; }

  // Why each piece that found compiled code could not use it, and why code ran eagerly.
  const std::vector<GuardFailure>& recompilations() const { return recompilations_; }
  const std::vector<GuardFailure>& fallbacks() const { return fallbacks_.entries(); }

 private:
  struct LaterPiece {
    std::shared_ptr<const interpreter::StackLayout> start;
    StageCache cache;
  };

  // Those that run a piece give the call's result. That is None while `call.rest` has frames.
  nb::object run_later_pieces(Continuation rest, CallSummary& summary, interpreter::FrameStack& stack);
  nb::object run_piece(Call& call, StageCache& cache);
  nb::object run_under_checkpoint(Call& call, StageCache& cache, nb::handle checkpoint);
  nb::object run(Call& call, StageCache& cache);
  nb::object run_cached(Call& call, StageCache& cache);
  nb::object finish(Call& call);
  void note_stages(Call& call);

  nb::object compile(Call& call, StageCache& cache);
  std::optional<GuardFailure> note_miss(Call& call, StageCache& cache);
  void stop_if_at_a_loss();
  void stop_splitting();
  nb::object run_new_stage(Call& call, StageCache& cache, const StageRef& last, const std::function<bool(bool)>& keep);
  nb::object give_up(Call& call, StageCache& cache, TracingFailure& failure);
  nb::object recover(Call& call, StageCache& cache, const SegmentFailed& failure);
  nb::object end_rehearsal(Call& call, const StageRef& last, TracingFailure* failure);
  nb::object fall_back(Call& call, const std::string& cause, const SourceLine& line = {});
  std::function<void()> report(Call& call, StageCache& cache, const TracingFailure& failure, bool stays_eager);

  Options options_;
  Settling settling_{options_};
  Profit profit_;
  bool runs_eagerly_ = false;  // For good, since there is no profit.
  bool has_met_checkpoint_ = false;
  StageCache first_piece_{options_, settling_, false};
  std::unordered_map<std::string, LaterPiece> later_pieces_;  // By the key of the frames that they begin with.
  FallbackLog fallbacks_{options_.fullgraph};
  std::vector<GuardFailure> recompilations_;
  std::vector<StageRef> last_stages_;
  nb::object last_log_ = nb::none();
  size_t hits_ = 0;
  size_t misses_ = 0;
};

}  // namespace fulmen::driver

#pragma once

#include "driver/stages/stage.h"
#include "driver/tracer/symbolizer.h"

namespace fulmen::driver {

struct Options {
  Backends backends;
  nb::dict lookasides;
  bool fullgraph = false;
  bool uses_cache = true;
  size_t compilation_limit = 0;
  bool arguments_vary = false;  // Their sizes and numbers are symbolic from the first call.
  bool keeps_history = false;
  bool shows_progress = false;
  bool only_rehearses = false;     // A call compiles and undoes what it did. It gives None, or why it failed.
  bool writes_to_scratch = false;  // The caller discards all that a failed call has written.
};

// The cache and the call path of one compiled callable. It does not own the callable, so it is in no cycle with it.
class CompiledFunction {
 public:
  explicit CompiledFunction(Options options) : options_(std::move(options)) {}

  nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs);

  size_t hits() const { return hits_; }
  size_t misses() const { return misses_; }
  const torch::GraphPool& cuda_graphs() const { return *options_.backends.cuda_graphs; }
  const Timings& timings() const { return *options_.backends.timings; }
  nb::object last_history() const { return last_history_; }

  // The stages of the last call that ran compiled code to its end.
  const std::vector<StageRef>& last_stages() const { return last_stages_; }

  // Why each call that found compiled code could not use it, and why calls ran eagerly.
  const std::vector<GuardFailure>& recompilations() const { return recompilations_; }
  const std::vector<GuardFailure>& fallbacks() const { return fallbacks_; }

 private:
  nb::object run(Call& call);
  nb::object run_under_checkpoint(Call& call, nb::handle checkpoint);
  std::vector<StageRef>* candidates(Call& call);
  StageRef match(Call& call);
  nb::object run_cached(Call& call);
  nb::object finish(Call& call);

  void note_recompilation(Call& call);
  nb::object trace(Call& call);
  nb::object start_again(Call& call);
  void end_rehearsal(Call& call, const StageRef& last);
  void remember(Call& call, size_t known_stages, const std::vector<std::vector<Slot>>& outcome_slots);
  void remember_fallback(Call& call, Stage guards);

  nb::object fall_back(Call& call, const std::string& cause, const SourceLine& line, bool runs_first = false);
  nb::object rerun_after_error(Call& call, const nb::python_error& error, const SourceLine& line);
  bool note_fallback(const std::string& cause, const SourceLine& line);  // Whether it is new.
  void report(const std::string& cause, const SourceLine& line);

  Options options_;
  std::vector<StageRef> entries_;  // The most recently made come last.
  std::vector<StageRef> last_stages_;
  nb::object last_history_ = nb::none();
  Observations observations_;
  std::vector<GuardFailure> recompilations_;
  std::vector<GuardFailure> fallbacks_;
  bool has_effects_around_last_save_ = false;  // On some path.
  size_t hits_ = 0;
  size_t misses_ = 0;
  size_t compilations_ = 0;
};

}  // namespace fulmen::driver

#include "driver/compiled_function.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/progress.h"
#include "driver/stages/branch_speculation.h"
#include "driver/stages/recorded_call.h"
#include "driver/tracer/tracer.h"
#include "torch/arguments.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using interpreter::kArgsSlot;
using interpreter::kCallableSlot;
using interpreter::kKwargsSlot;

constexpr size_t kMostFallbacks = 256;  // That are remembered.

constexpr const char* kRaced = "other threads may change Python state that it reads and then writes";

thread_local bool is_tracing = false;

constexpr const char* kStoppedMidway =
    "a checkpoint around it would repeat only some of its side effects, which come both before and after the last op "
    "that saves a tensor";

// One thread traces at a time, since tracing changes PyTorch's global settings before it restores them.
class TracingLock {
 public:
  TracingLock() {
    nb::gil_scoped_release unlocked;
    mutex().lock();
    is_tracing = true;
  }
  TracingLock(const TracingLock&) = delete;
  TracingLock& operator=(const TracingLock&) = delete;
  ~TracingLock() {
    is_tracing = false;
    mutex().unlock();
  }

 private:
  static std::mutex& mutex() {
    static std::mutex instance;
    // A forked child does not have the thread that was tracing. Waiting for that thread could deadlock.
    [[maybe_unused]] static int registered = pthread_atfork(nullptr, nullptr, [] {
      if (!is_tracing) new (&instance) std::mutex;
    });
    return instance;
  }
};

nb::object run_eagerly(Call& call) {
  if (nb::handle notify = std::exchange(call.before_eager, {})) notify();
  const Slots& slots = call.slots;
  return checked(PyObject_Call(slots[kCallableSlot].ptr(), slots[kArgsSlot].ptr(), slots[kKwargsSlot].ptr()));
}

// Eager would not repeat such an error.
bool is_from_hook(const nb::python_error& error) { return nb::hasattr(error.value(), "_fulmen_raised_by_hook"); }

// The stages that had run were retraced later, by when other threads may have changed what their guards had found.
void return_to_known_state(Call& call, size_t known_stages, const Slots& known_slots) {
  Slots scratch = call.slots;
  for (size_t i = 0; i < known_stages; ++i) {
    if (!call.path[i].stage->prologue.run(scratch)) throw interpreter::Raced();
  }
  for (size_t slot = 0; slot < known_slots.size(); ++slot) {
    if (known_slots[slot].is_valid() && call.slots[slot].is_valid()) call.slots[slot] = known_slots[slot];
  }
}

// A size that was extrapolated wrongly shows once its op has run. That is too late if the call could not start again.
bool may_trust_sizes(const Call& call, const Stage& stage) {
  if (stage.runs_eagerly) return true;
  const CompiledTrace& compiled = *stage.segment.compiled;
  bool has_effects = !stage.segment.written.empty() || compiled.communicates() || compiled.is_random();
  return (call.journal.can_undo() && !has_effects) || compiled.fitted_sizes().hold(call.numbers);
}

// Enough for a model's running statistics.
constexpr int64_t kMostBytesToRepeat = 1 << 24;

// Lets the last segment run again, should one of its opaque ops turn out to give other strides than predicted.
bool prepare_to_repeat(Stage& stage, Call& call) {
  const Segment& segment = stage.segment;
  if (segment.written.empty()) return true;
  int64_t bytes = 0;
  for (size_t input : segment.written) {
    torch::ByteRange range = torch::byte_range(call.slots[segment.inputs[input].slot]);
    bytes += range.end - range.begin;
  }
  auto is_predicted = [](const OpRef& op) {
    return !op->has(kWrites) && dynamic_cast<const torch::Prediction*>(op->attachment.get()) != nullptr;
  };
  if (bytes > kMostBytesToRepeat || std::ranges::none_of(segment.compiled->forward_traces().back()->ops, is_predicted))
    return false;
  try {
    stage.parts().save(segment.arguments(call.slots), call.numbers, false, call.journal);
  } catch (const nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    return false;  // A bad index, which the segment raises for too.
  }
  if (segment.compiled->is_random()) call.journal.save_generators(segment.generators);
  return true;
}

// How a tracing ended, if not with a stage.
struct Abandoned {
  std::string cause;
  SourceLine line;
  std::optional<nb::python_error> error;
  bool may_be_misuse = false;  // Of a function transform. If eager raises, that is all there is to say.
};

// The unfinished trace, the cause or the exception, the file and the line.
nb::object describe_failure(const Abandoned& abandoned, Trace unfinished) {
  if (abandoned.error && torch::is_interruption(*abandoned.error)) throw *abandoned.error;
  nb::object cause = abandoned.error ? nb::borrow(abandoned.error->value()) : nb::str(abandoned.cause.c_str());
  const SourceLine& line = abandoned.line;
  return nb::make_tuple(std::move(unfinished), cause, line.file ? line.file->c_str() : "", line.line);
}

}  // namespace

nb::object CompiledFunction::call(nb::handle callable, nb::handle args, nb::handle kwargs) {
  Call call{.slots = {nb::borrow(callable), nb::borrow(args), nb::borrow(kwargs)}, .modes = torch::Modes::current()};
  if (is_tracing) return run_eagerly(call);  // From an operator that the tracer is running for real.
  if (std::optional<std::string> obstacle = call.modes.obstacle()) return fall_back(call, *obstacle, {});
  if (!call.modes.grad || torch::bridge().saved_tensor_hooks().is_none()) return run(call);
  nb::object checkpoint = torch::bridge().innermost_checkpoint();
  return checkpoint.is_none() ? run(call) : run_under_checkpoint(call, checkpoint);
}

nb::object CompiledFunction::run_under_checkpoint(Call& call, nb::handle checkpoint) {
  Slots given = call.slots;
  Tensors arguments = torch::leaves(nb::make_tuple(given[kArgsSlot], given[kKwargsSlot]));
  nb::object attempt = nb::cpp_function([&](nb::handle before_eager) {
    call.before_eager = before_eager;
    nb::object result = has_effects_around_last_save_ ? fall_back(call, kStoppedMidway, {}) : run(call);
    return nb::make_tuple(result, call.before_eager.is_valid() ? nb::cast(RecordedCall(call, arguments)) : nb::none());
  });
  return torch::bridge().call_under_checkpoint(checkpoint, attempt, given[kCallableSlot], given[kArgsSlot],
                                               given[kKwargsSlot]);
}

nb::object CompiledFunction::run(Call& call) {
  call.writes_to_scratch = options_.writes_to_scratch;
  try {
    nb::object result = call.is_careful ? nb::object() : run_cached(call);
    return result.is_valid() ? result : trace(call);
  } catch (const interpreter::Raced&) {
    if (!call.journal.can_undo()) return fall_back(call, kRaced, {});
    note_fallback(kRaced, {});
    call.journal.undo();
    torch::restore(call.modes);
    return run_eagerly(call);
  } catch (const SegmentFailed& failure) {
    call.withdraw_claim();
    bool was_mispredicted = failure.error.matches(torch::bridge().misprediction_error);
    failure.stage->is_retired |= was_mispredicted;
    // The error is then raised inside the program, which gets to handle it and keeps its side effects.
    if (!call.journal.can_undo() && !is_from_hook(failure.error) && call.step_back()) return run(call);
    if (!was_mispredicted || !call.journal.can_undo()) return rerun_after_error(call, failure.error, {});
    call.journal.undo();
    call.slots.resize(kKwargsSlot + 1);
    call = {.slots = std::move(call.slots), .modes = call.modes, .before_eager = call.before_eager};
    return run(call);
  }
}

// The stages that may come next, or null after an outcome that was never seen.
std::vector<StageRef>* CompiledFunction::candidates(Call& call) {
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

StageRef CompiledFunction::match(Call& call) {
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

// Null if the cache has no way forward.
nb::object CompiledFunction::run_cached(Call& call) {
  BranchSpeculation speculation(call);
  while (true) {
    StageRef stage = match(call);
    bool is_harmless =
        stage && !stage->runs_eagerly && !stage->is_contested() && stage->segment.compiled->is_harmless();
    if (!is_harmless && !speculation.confirm()) continue;
    if (!stage) return {};
    if (stage->runs_eagerly) return run_eagerly(call);
    if (stage->calls_to_yield > 0 && interpreter::has_other_threads()) {
      --stage->calls_to_yield;
      return run_eagerly(call);
    }
    try {
      call.run_segment(stage, call.modes);
    } catch (const SegmentFailed&) {
      if (speculation.confirm()) throw;
      continue;
    }
    if (speculation.guess(stage) || !speculation.confirm()) continue;
    call.conclude(stage, call.modes);
    if (!stage->epilogue) continue;
    ++hits_;
    return finish(call);
  }
}

nb::object CompiledFunction::finish(Call& call) {
  last_stages_.clear();
  for (const Visit& visit : call.path) last_stages_.push_back(visit.stage);
  Stage& stage = *call.path.back().stage;
  if (stage.final_modes != call.modes) torch::restore(stage.final_modes);
  if (stage.is_contested()) call.check_for_race(stage);
  return stage.epilogue->run(call.slots, call.claim.has_value());  // NOLINT(bugprone-unchecked-optional-access)
}

// Of the stages that the call could not use, the newest tells most.
void CompiledFunction::note_recompilation(Call& call) {
  const std::vector<StageRef>* stages = candidates(call);
  GuardFailure failure;
  if (stages == nullptr) {
    const auto& [stage, outcome] = call.path.back();
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    failure = {cat(stage->call->name(), " has a new outcome: ", outcome.key), stage->call_line};
  } else if (stages->empty()) {
    return;
  } else if (auto stage = std::ranges::find(stages->rbegin(), stages->rend(), call.modes, &Stage::modes);
             stage != stages->rend()) {
    if (StageRef(*stage)->accepts(call.slots, call.numbers, &failure)) failure.reason = "a size was mispredicted";
  } else {
    failure.reason = "the gradient, inference or autocast mode, or a default dtype or device, has changed";
  }
  recompilations_.push_back(std::move(failure));
}

nb::object CompiledFunction::trace(Call& call) {
  size_t compilations_seen = compilations_;
  std::optional<TracingLock> lock(std::in_place);
  if (compilations_ != compilations_seen && !call.is_careful) {
    lock.reset();
    nb::object result = run_cached(call);
    return result.is_valid() ? result : trace(call);
  }
  ++misses_;
  if (compilations_ >= options_.compilation_limit && call.journal.can_undo()) {
    lock.reset();
    if (!call.path.empty() && !options_.fullgraph) call.path.front().stage->runs_eagerly = true;
    return fall_back(call,
                     cat("it has reached the limit of ", options_.compilation_limit,
                         " compilations, which `recompile_limit` raises"),
                     {});
  }

  if (recompilations_.size() < compilations_ && !call.is_careful) note_recompilation(call);
  size_t known_stages = call.path.size();
  Slots known_slots(call.slots.begin(),
                    call.slots.begin() + (known_stages > 0 ? call.path.back().stage->slot_count : 0));
  size_t corrections_seen = torch::layout_corrections();
  call.journal.spare_no_cost();
  torch::Entered autocast(torch::bridge().autocast_settings_kept());
  std::optional<Progress> progress(std::in_place);
  std::optional<Timed> timed(std::in_place, "the interpreter", options_.backends.timings.get());
  interpreter::InterpreterLog history(options_.keeps_history, options_.shows_progress);
  if (options_.keeps_history) last_history_ = history.entries();
  Trace acquired;
  Segmenter segmenter(acquired, call, options_.backends, observations_, options_.arguments_vary);
  Tracer tracer(segmenter);
  interpreter::Capture capture(tracer, options_.lookasides,
                               options_.keeps_history || options_.shows_progress ? &history : nullptr);
  segmenter.attach(capture);
  auto roll_back = [&] {
    capture.roll_back();
    segmenter.settings().restore();
    torch::bridge().leave_indexing_modes();
    torch::restore(call.modes);
  };

  StageRef last;
  Abandoned abandoned;
  std::optional<nb::python_error> raised;  // By a program that cannot start again. Its effects come first.
  try {
    Slots inputs(call.slots.begin(), call.slots.begin() + kKwargsSlot + 1);
    nb::object result = nb::none();
    try {
      result = capture.run(inputs[kCallableSlot], inputs[kArgsSlot], inputs[kKwargsSlot]);
    } catch (nb::python_error& error) {
      if (call.journal.can_undo() || options_.only_rehearses || torch::is_interruption(error)) throw;
      error.value().attr("add_note")(cat("Raised by the compiled code for ", capture.user_line()).c_str());
      raised.emplace(std::move(error));
    }
    EffectOrder effect_order = tracer.effect_order();
    has_effects_around_last_save_ |= effect_order == EffectOrder::kAroundLastSave;
    if (has_effects_around_last_save_ && call.before_eager.is_valid()) throw Unsupported(kStoppedMidway);
    tracer.defer_assignments(capture);
    interpreter::Epilogue epilogue = capture.make_epilogue(result);
    last = segmenter.finish(std::move(epilogue), torch::Modes::current());
    last->effect_order = effect_order;
    capture.fill(call.slots);
    if (interpreter::has_other_threads()) return_to_known_state(call, known_stages, known_slots);
  } catch (const interpreter::Raced&) {
    abandoned.cause = kRaced;
    if (!options_.only_rehearses) {
      roll_back();
      bool is_kept = options_.uses_cache && compilations_++ < options_.compilation_limit;
      if (is_kept && known_stages == 0 && !call.path.empty() && call.path.front().stage->calls_to_yield > 0)
        entries_.push_back(call.path.front().stage);
      throw;
    }
  } catch (const Unsupported& error) {
    abandoned.cause = error.what();
    abandoned.may_be_misuse = segmenter.is_transforming();
    if (tracer.failure) abandoned.error.emplace(std::move(tracer.failure->error));
  } catch (nb::python_error& error) {
    abandoned.error.emplace(std::move(error));
  } catch (...) {
    roll_back();
    call.journal.undo();
    throw;
  }
  abandoned.line = capture.user_line();
  roll_back();
  lock.reset();
  progress.reset();
  timed.reset();
  Assumptions::Scope running(nullptr);
  if (segmenter.should_start_again && call.journal.can_undo()) return start_again(call);
  if (options_.only_rehearses) {
    end_rehearsal(call, last);
    return last ? nb::none() : describe_failure(abandoned, acquired);
  }

  if (tracer.failure && abandoned.error && !call.journal.can_undo())
    throw SegmentFailed{std::move(*abandoned.error), tracer.failure->stage};
  if (raised || (last && call.is_careful)) {
    if (last) call.visit(last, call.modes);
    nb::object result = last ? finish(call) : nb::object();
    if (raised) throw std::move(*raised);
    return result;
  }
  if (last) {
    bool can_repeat = prepare_to_repeat(*last, call);
    try {
      call.visit(last, call.modes);
    } catch (const interpreter::Raced&) {
      call.path.push_back({last});
      remember(call, known_stages, segmenter.outcome_slots);
      throw;
    }
    bool has_wrong_strides = torch::layout_corrections() != corrections_seen;
    if (has_wrong_strides && can_repeat && !call.claim && call.journal.can_undo()) return start_again(call);
    if (!has_wrong_strides) remember(call, known_stages, segmenter.outcome_slots);
    return finish(call);
  }
  if (abandoned.error && torch::is_interruption(*abandoned.error)) {
    call.journal.undo();
    throw std::move(*abandoned.error);
  }
  nb::object result = abandoned.error ? rerun_after_error(call, *abandoned.error, abandoned.line)
                                      : fall_back(call, abandoned.cause, abandoned.line, abandoned.may_be_misuse);
  if (!tracer.failure)
    remember_fallback(call,
                      {call.modes, capture.slot_count(), capture.take_prologue(), segmenter.scalars().take_guards()});
  return result;
}

void CompiledFunction::end_rehearsal(Call& call, const StageRef& last) {
  call.journal.undo();
  last_stages_.clear();
  for (const Visit& visit : call.path) last_stages_.push_back(visit.stage);
  if (last) last_stages_.push_back(last);
}

// The trace assumed strides that PyTorch's kernels did not give, or a copy that is a view. The next one knows better.
nb::object CompiledFunction::start_again(Call& call) {
  call.journal.undo();
  call.path.clear();
  call.slots.resize(kKwargsSlot + 1);
  --misses_;
  return trace(call);
}

void CompiledFunction::remember(Call& call, size_t known_stages, const std::vector<std::vector<Slot>>& outcome_slots) {
  bool is_kept = options_.uses_cache && compilations_++ < options_.compilation_limit;
  // From the end, so that other threads never find half a path.
  for (size_t i = call.path.size(); i-- > std::max<size_t>(known_stages, 1);) {
    Branch& branch = call.path[i - 1].stage->branches[call.path[i - 1].outcome.key];
    branch.results = outcome_slots[i - 1];
    if (is_kept) branch.next.push_back(call.path[i].stage);
  }
  if (is_kept && known_stages == 0) entries_.push_back(call.path.front().stage);
}

void CompiledFunction::remember_fallback(Call& call, Stage guards) {
  if (!options_.uses_cache) return;
  ++compilations_;
  StageRef first = call.path.empty() ? std::make_shared<Stage>(std::move(guards)) : call.path.front().stage;
  first->runs_eagerly = true;
  if (std::ranges::count(entries_, first) == 0) entries_.push_back(first);
}

nb::object CompiledFunction::fall_back(Call& call, const std::string& cause, const SourceLine& line, bool runs_first) {
  if (!call.journal.can_undo()) {
    torch::bridge().raise_capture_error(
        cat(cause, "; it cannot start again in eager either, having already written to its inputs or to other ranks")
            .c_str(),
        line.file ? line.file->c_str() : "", line.line);
  }
  call.journal.undo();
  nb::object result = runs_first ? run_eagerly(call) : nb::object();
  report(cause, line);
  return runs_first ? result : run_eagerly(call);
}

// Eager raises the real exception, with the real traceback, after exactly the effects that come before it.
nb::object CompiledFunction::rerun_after_error(Call& call, const nb::python_error& error, const SourceLine& line) {
  if (!call.journal.can_undo()) throw error;
  call.journal.undo();
  if (is_from_hook(error)) throw error;
  nb::object result = run_eagerly(call);
  report(cat("compiling or running it raised ", torch::text_of(nb::repr(error.value())), ", which eager does not"),
         line);
  return result;
}

bool CompiledFunction::note_fallback(const std::string& cause, const SourceLine& line) {
  auto is_same = [&](const GuardFailure& earlier) { return earlier.reason == cause && cat(earlier.line) == cat(line); };
  if (std::ranges::any_of(fallbacks_, is_same)) return false;
  if (fallbacks_.size() == kMostFallbacks) fallbacks_.erase(fallbacks_.begin());
  fallbacks_.push_back({cause, line});
  return true;
}

void CompiledFunction::report(const std::string& cause, const SourceLine& line) {
  if (!note_fallback(cause, line) && !options_.fullgraph) return;
  (options_.fullgraph ? torch::bridge().raise_capture_error : torch::bridge().warn_of_fallback)(
      cause.c_str(), line.file ? line.file->c_str() : "", line.line);
}

}  // namespace fulmen::driver

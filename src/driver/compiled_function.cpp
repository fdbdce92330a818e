#include "driver/compiled_function.h"

#include <algorithm>

#include "base/progress.h"
#include "driver/stages/branch_speculation.h"
#include "driver/stages/recorded_call.h"
#include "driver/stamps.h"
#include "driver/tracer/piece_search.h"
#include "driver/tracer/tracing_lock.h"
#include "interpreter/direct.h"
#include "torch/arguments.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using interpreter::kArgsSlot;
using interpreter::kCallableSlot;
using interpreter::kKwargsSlot;

constexpr size_t kUsualSlots = 64;
constexpr size_t kMostLaterPieces = 1024;
constexpr size_t kMostStagesShown = 10'000;
constexpr size_t kMostRecompilationsShown = 1024;

constexpr const char* kRaced = "other threads may change Python state that it reads and then writes";

constexpr const char* kStoppedMidway =
    "a checkpoint around it would repeat only some of its side effects, which come both before and after the last op "
    "that saves a tensor";

// All that is left of the call, from where the piece begins. `on_success` follows if that does not raise.
nb::object run_eagerly(Call& call, std::function<void()> on_success = nullptr) {
  call.journal.undo();
  if (call.writes_to_scratch) FallbackLog::raise("it would run eagerly", {});
  if (nb::handle notify = std::exchange(call.before_eager, {})) notify();
  if (call.is_resumed()) {
    call.rest.on_success = std::move(on_success);
    return nb::none();
  }
  const Slots& slots = call.slots;
  nb::object result =
      checked(PyObject_Call(slots[kCallableSlot].ptr(), slots[kArgsSlot].ptr(), slots[kKwargsSlot].ptr()));
  if (on_success) on_success();
  return result;
}

template <class Body>
auto with_piece_runner(const interpreter::PieceRunner* runner, const Body& body) {
  struct Restore {
    const interpreter::PieceRunner* outer;
    ~Restore() { interpreter::piece_runner() = outer; }
  } const restore{std::exchange(interpreter::piece_runner(), runner)};
  return body();
}

// Runs the `finally` blocks of frames that a fault of Fulmen's, a transform's or the machine's leaves behind.
void close_frames(const Continuation& rest) {
  interpreter::FrameStack stack(*rest.layout, interpreter::elements(rest.values));
  try {
    interpreter::DirectInterpreter().run(stack, interpreter::Resumption::kNothing, nb::handle(PyExc_GeneratorExit)());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_GeneratorExit)) throw;
  }
}

// An error is raised in the frames that are left, if there are any: they may be inside `with` or `try`.
template <class Body>
nb::object unwinding_frames(Call& call, const Body& body) {
  try {
    return body();
  } catch (const nb::python_error& error) {
    if (!call.is_resumed()) throw;
    call.rest.thrown = nb::borrow(error.value());
    return nb::none();
  } catch (...) {
    if (call.is_resumed()) close_frames(call.rest);
    throw;
  }
}

// Eager would not repeat such an error.
bool is_from_hook(const nb::python_error& error) { return nb::hasattr(error.value(), "_fulmen_raised_by_hook"); }

std::string not_raised_by_eager(const nb::python_error& error) {
  return cat("compiling or running it raised ", torch::text_of(nb::repr(error.value())), ", which eager does not");
}

// What lets the piece start again, should an opaque op of its last segment give other strides than predicted.
std::optional<Journal> prepare_to_repeat(Stage& stage, const Call& call) {
  constexpr int64_t kMostBytes = 1 << 24;  // Enough for a model's running statistics.
  const Segment& segment = stage.segment;
  auto is_predicted = [](const OpRef& op) {
    return !op->has(kWrites) && dynamic_cast<const torch::Prediction*>(op->attachment.get()) != nullptr;
  };
  if (!call.journal.can_undo() || segment.compiled->communicates()) return std::nullopt;
  Journal journal = call.journal;
  journal.keep_all_tensors();
  if (!segment.written.empty()) {
    const std::vector<OpRef>& ops = segment.compiled->pipeline().forward().last().ops;
    if (segment.written_bytes(call.slots) > kMostBytes || std::ranges::none_of(ops, is_predicted)) return std::nullopt;
    try {
      stage.parts().save(segment.arguments(call.slots), call.numbers, journal);
    } catch (const nb::python_error& error) {
      if (torch::is_interruption(error)) throw;
      return std::nullopt;  // A bad index, which the segment raises for too.
    }
  }
  if (segment.compiled->is_random()) journal.save_generators(segment.generators);
  return journal;
}

}  // namespace

nb::object CompiledFunction::call(nb::handle callable, nb::handle args, nb::handle kwargs) {
  if (profit_.is_lasting_loss(hits_)) stop_if_at_a_loss();
  bool skips_cache = first_piece_.skips_lookup() && torch::bridge().saved_tensor_hooks().is_none();
  if (runs_eagerly_ || skips_cache) return checked(PyObject_Call(callable.ptr(), args.ptr(), kwargs.ptr()));
  std::optional<Call> call(std::in_place);
  call->slots.reserve(kUsualSlots);
  for (nb::handle given : {callable, args, kwargs}) call->slots.push_back(nb::borrow(given));
  if (TracingLock::is_held()) return run_eagerly(*call);  // From an operator that the tracer is running for real.
  nb::object result = unwinding_frames(*call, [&] { return run_piece(*call, first_piece_); });
  CallSummary summary = std::move(call->summary);
  if (call->is_resumed()) {
    Continuation rest = std::move(call->rest);
    call.reset();
    interpreter::FrameStack stack;
    result = run_later_pieces(std::move(rest), summary, stack);
  }
  hits_ += summary.has_run_compiled_code && !summary.has_missed ? 1 : 0;
  return result;
}

void CompiledFunction::stop_if_at_a_loss() {
  profit_ = {};
  if (options_.fullgraph || !settling_.may_split) return;
  runs_eagerly_ = true;
  fallbacks_.report_if_first("it falls into so many small pieces that compiling them does not pay", {});
}

// Nothing but the frames holds on to their values meanwhile, so objects are finalized by the next real call.
nb::object CompiledFunction::run_later_pieces(Continuation rest, CallSummary& summary, interpreter::FrameStack& stack) {
  interpreter::DirectInterpreter direct;
  const interpreter::PieceRunner for_generators = [&](interpreter::FrameStack& own) {
    auto layout = std::make_shared<const interpreter::StackLayout>(own.layout());
    return run_later_pieces({layout, own.take_values(), interpreter::Resumption::kNothing}, summary, own);
  };
  while (true) {
    stack = {*rest.layout, interpreter::elements(rest.values)};
    rest.values.reset();
    uint64_t steps = direct.step_count();
    nb::object result =
        with_piece_runner(&for_generators, [&] { return direct.run(stack, rest.resumption, std::move(rest.thrown)); });
    profit_.add_instructions(direct.step_count() - steps);
    if (result.is_valid()) {
      if (rest.on_success) rest.on_success();
      return result;
    }
    if (rest.resumption == interpreter::Resumption::kOneInstruction) note_stamp(stack.frames.back(), summary.stamps);
    std::erase_if(summary.ragged, [](const nb::object& each) { return Py_REFCNT(each.ptr()) == 1; });
    if (rest.gives_ragged) note_ragged(stack.frames.back(), summary.ragged);
    std::string key = stack.key();
    auto piece = later_pieces_.find(key);
    if (piece == later_pieces_.end() && later_pieces_.size() < kMostLaterPieces) {
      auto start = std::make_shared<const interpreter::StackLayout>(stack.layout());
      piece = later_pieces_.emplace(std::move(key), LaterPiece{std::move(start), StageCache(options_, settling_, true)})
                  .first;
    }
    LaterPiece* next = piece == later_pieces_.end() ? nullptr : &piece->second;
    Call call{.summary = std::move(summary)};
    call.rest.layout = next != nullptr ? next->start : std::make_shared<const interpreter::StackLayout>(stack.layout());
    call.rest.values = stack.take_values();
    call.slots = {nb::none(), call.rest.values, nb::none()};
    result = unwinding_frames(call, [&] {
      if (rest.on_success) rest.on_success();
      return next != nullptr ? with_piece_runner(nullptr, [&] { return run_piece(call, next->cache); })
                             : fall_back(call, cat("it falls back in more than ", kMostLaterPieces, " places"));
    });
    summary = std::move(call.summary);
    if (!call.is_resumed()) return result;
    rest = std::move(call.rest);
  }
}

nb::object CompiledFunction::run_piece(Call& call, StageCache& cache) {
  call.modes = torch::Modes::current();
  call.writes_to_scratch = options_.writes_to_scratch;
  if (std::optional<std::string> obstacle = call.modes.obstacle()) {
    // For all pieces at once, so that the checkpoint's policy sees the same ops when it runs the call again.
    nb::object unwatched = call.is_resumed() ? nb::none() : torch::bridge().without_selective_checkpoint();
    if (unwatched.is_none()) return obstacle->empty() ? run_eagerly(call) : fall_back(call, *obstacle);
    torch::Entered entered(std::move(unwatched));
    return this->call(call.slots[kCallableSlot], call.slots[kArgsSlot], call.slots[kKwargsSlot]);
  }
  if (!call.modes.grad || torch::bridge().saved_tensor_hooks().is_none()) return run(call, cache);
  nb::object checkpoint = torch::bridge().innermost_checkpoint();
  return checkpoint.is_none() ? run(call, cache) : run_under_checkpoint(call, cache, checkpoint);
}

// A checkpoint's rerun is matched with its first run piece by piece, so the pieces must not change in between.
void CompiledFunction::stop_splitting() {
  TracingLock lock;
  settling_.may_split = false;
  if (!std::exchange(settling_.has_split, false) && !first_piece_.is_resting()) return;
  first_piece_.clear();
  for (auto& [key, piece] : later_pieces_) piece.cache.clear();
}

nb::object CompiledFunction::run_under_checkpoint(Call& call, StageCache& cache, nb::handle checkpoint) {
  if (!std::exchange(has_met_checkpoint_, true)) stop_splitting();
  nb::object given = nb::make_tuple(call.slots[kArgsSlot], call.slots[kKwargsSlot]);
  Tensors arguments = torch::leaves(given);
  nb::object attempt = nb::cpp_function([&](nb::handle before_eager) {
    call.before_eager = before_eager;
    nb::object result = cache.has_effects_around_last_save ? fall_back(call, kStoppedMidway) : run(call, cache);
    return nb::make_tuple(result, call.before_eager.is_valid() ? nb::cast(RecordedCall(call, arguments)) : nb::none());
  });
  nb::object eagerly = nb::cpp_function([&] { return run_eagerly(call); });
  return torch::bridge().call_under_checkpoint(checkpoint, attempt, eagerly, given[0], given[1]);
}

nb::object CompiledFunction::run(Call& call, StageCache& cache) {
  try {
    nb::object result = call.is_recovering ? nb::object() : run_cached(call, cache);
    return result.is_valid() ? result : compile(call, cache);
  } catch (const interpreter::Raced&) {
    fallbacks_.note(kRaced, {});
    return run_eagerly(call);
  } catch (const SegmentFailed& failure) {
    return recover(call, cache, failure);
  }
}

// Null if the cache has no way forward.
nb::object CompiledFunction::run_cached(Call& call, StageCache& cache) {
  BranchSpeculation speculation(call);
  while (true) {
    StageRef stage = cache.match(call);
    bool is_harmless =
        stage && !stage->runs_eagerly && !stage->is_contested() && stage->segment.compiled->is_harmless();
    if (!is_harmless && !speculation.confirm()) continue;
    if (!stage) return {};
    stage->was_used = true;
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
    if (stage->epilogue) return finish(call);
  }
}

void CompiledFunction::note_stages(Call& call) {
  if (!std::exchange(call.summary.has_run_compiled_code, true)) last_stages_.clear();
  if (last_stages_.size() > kMostStagesShown) return;
  for (const Visit& visit : call.path) last_stages_.push_back(visit.stage);
}

nb::object CompiledFunction::finish(Call& call) {
  Stage& stage = *call.path.back().stage;
  if (stage.is_contested()) call.check_for_race(stage);
  note_stages(call);
  if (call.path.size() > 1 || call.is_resumed() || stage.suspended_layout) profit_.add_piece(call);
  if (stage.final_modes != call.modes) torch::restore(stage.final_modes);
  nb::object result =
      stage.epilogue->run(call.slots, call.claim.has_value());  // NOLINT(bugprone-unchecked-optional-access)
  if (!stage.suspended_layout) {
    call.rest.layout.reset();
    return result;
  }
  call.rest = {stage.suspended_layout, std::move(result), stage.resumption};
  call.rest.gives_ragged = stage.gives_ragged;
  call.hand_on_varying(stage);
  return nb::none();
}

nb::object CompiledFunction::compile(Call& call, StageCache& cache) {
  if (call.path.empty() && !call.is_recovering && cache.rests()) return run_eagerly(call);
  size_t compilations_seen = cache.compilation_count();
  std::optional<TracingLock> lock(std::in_place);
  if (cache.compilation_count() != compilations_seen && !call.is_recovering) {
    lock.reset();
    return run(call, cache);
  }
  misses_ += std::exchange(call.summary.has_missed, true) ? 0 : 1;
  if (std::optional<GuardFailure> stop = call.is_recovering ? std::nullopt : note_miss(call, cache)) {
    if (!options_.fullgraph) cache.stop_compiling(call);
    if (!call.has_effects) {
      lock.reset();
      return fall_back(call, stop->reason, stop->line);
    }
    if (!options_.fullgraph) fallbacks_.report(stop->reason, stop->line, call.summary.has_warned);
  }

  leave_stamps_unguarded(call, cache.misses);
  cache.observations.likely_to_vary = call.summary.varying;
  call.is_tracing = true;
  call.journal.keep_all_tensors();
  size_t corrections_seen = torch::layout_corrections();
  interpreter::InterpreterLog log(options_.keeps_log, options_.shows_progress);
  if (options_.keeps_log) last_log_ = log.entries();
  PieceSearch search(call, options_, cache.observations, cache.misses,
                     options_.keeps_log || options_.shows_progress ? &log : nullptr);
  std::optional<Tracing::Success> traced = [&] {
    Progress progress;
    Timed timed("the interpreter", options_.backends.timings.get());
    return with_piece_runner(nullptr, [&] { return search.run(); });
  }();
  lock.reset();
  TracingFailure* failure = search.failure ? &*search.failure : nullptr;
  if (options_.only_rehearses) return end_rehearsal(call, traced ? traced->last : nullptr, failure);
  if (!traced) return give_up(call, cache, *failure);

  cache.has_effects_around_last_save |= traced->last->effect_order == EffectOrder::kAroundLastSave;
  if (cache.has_effects_around_last_save && call.before_eager.is_valid() && call.journal.can_undo())
    return fall_back(call, kStoppedMidway);
  traced->last->gives_ragged = failure != nullptr && failure->split && failure->split->gives_ragged;
  std::function<void()> report_later = failure != nullptr ? report(call, cache, *failure, call.is_recovering) : nullptr;
  nb::object result = run_new_stage(call, cache, traced->last, [&](bool may_repeat) {
    bool has_wrong_strides = torch::layout_corrections() != corrections_seen;
    if (has_wrong_strides && may_repeat) return false;
    cache.add(call, search.known_stages(), traced->outcome_slots, !has_wrong_strides && !call.is_recovering);
    return true;
  });
  if (traced->raised) throw std::move(*traced->raised);
  if (report_later && call.is_resumed()) call.rest.on_success = std::move(report_later);
  return result;
}

// Gives the reason not to compile, if there is one.
std::optional<GuardFailure> CompiledFunction::note_miss(Call& call, StageCache& cache) {
  std::optional<Miss> miss = cache.explain_miss(call);
  if (cache.is_full()) {
    return GuardFailure{cat("it has reached the limit of ", options_.compilation_limit,
                            " compilations, which `recompile_limit` raises", miss ? ", and " : "",
                            miss ? miss->failure.reason : "")};
  }
  if (!miss) return std::nullopt;
  bool is_trial = call.path.empty() && cache.is_resting();
  bool must_keep_pieces = has_met_checkpoint_ && !later_pieces_.empty();
  if (!is_trial && cache.misses.note(*miss, hits_ + misses_) && !must_keep_pieces)
    return GuardFailure{miss->as_cause(), miss->failure.line};
  if (recompilations_.size() < kMostRecompilationsShown) recompilations_.push_back(std::move(miss->failure));
  return std::nullopt;
}

// `keep` is told whether the piece could be traced again, and says whether it is to go on as it is.
nb::object CompiledFunction::run_new_stage(Call& call, StageCache& cache, const StageRef& last,
                                           const std::function<bool(bool)>& keep) {
  std::optional<Journal> before = call.is_recovering ? std::nullopt : prepare_to_repeat(*last, call);
  try {
    call.visit(last, call.modes);
  } catch (const interpreter::Raced&) {
    call.path.push_back({last});
    keep(false);
    throw;
  }
  if (before) before->end_draws();
  if (keep(before && before->can_rewind() && !call.claim)) return finish(call);
  call.journal = std::move(*before);  // NOLINT(bugprone-unchecked-optional-access)
  call.start_again();
  call.journal = {};
  return compile(call, cache);
}

nb::object CompiledFunction::give_up(Call& call, StageCache& cache, TracingFailure& failure) {
  if (failure.kind == TracingFailure::kSegment) throw SegmentFailed{std::move(*failure.error), failure.failed_stage};
  bool can_start_again = call.journal.can_undo();
  if (can_start_again) call.journal.undo();
  if (options_.writes_to_scratch && !(failure.error && torch::is_interruption(*failure.error))) {
    std::string cause = failure.error ? torch::text_of(failure.error->value()) : failure.cause;
    fallbacks_.report(cat("it cannot step on fixed buffers: ", cause), failure.line, call.summary.has_warned);
  }
  if (failure.error && (!can_start_again || torch::is_interruption(*failure.error) || is_from_hook(*failure.error)))
    throw std::move(*failure.error);
  if (!can_start_again) {
    if (!options_.fullgraph) cache.add_eager(failure.first_stage);
    FallbackLog::raise(options_.fullgraph ? failure.cause
                                          : cat(failure.cause,
                                                ", and it can neither go on eagerly from there nor start "
                                                "again, having written to its inputs"),
                       failure.line);
  }
  if (failure.kind == TracingFailure::kRaced) throw interpreter::Raced();
  return run_eagerly(call, report(call, cache, failure, true));
}

// If eager raises, there is nothing to say. So an error or a likely misuse is left to the function that this gives.
std::function<void()> CompiledFunction::report(Call& call, StageCache& cache, const TracingFailure& failure,
                                               bool stays_eager) {
  if (failure.kind == TracingFailure::kRaced) return nullptr;
  if (failure.split && failure.split->is_noted && failure.is_quiet && !options_.fullgraph)
    fallbacks_.report_if_first(failure.cause, failure.line);
  auto tell = [this, &cache, cause = failure.error ? not_raised_by_eager(*failure.error) : failure.cause,
               line = failure.line, is_quiet = failure.is_quiet,
               first = stays_eager ? failure.first_stage : nullptr](bool& has_warned) {
    if (!is_quiet) fallbacks_.report(cause, line, has_warned);
    if (first) cache.add_eager(first);
  };
  if (failure.error || failure.may_be_misuse)
    return [tell, has_warned = call.summary.has_warned]() mutable { tell(has_warned); };
  tell(call.summary.has_warned);
  return nullptr;
}

// The error is then raised by eager, inside the program, which gets to handle it and keeps its side effects.
nb::object CompiledFunction::recover(Call& call, StageCache& cache, const SegmentFailed& failure) {
  bool was_mispredicted = failure.error.matches(torch::bridge().misprediction_error);
  if (was_mispredicted) failure.stage->retirement = "a size was mispredicted";
  bool can_run_again = call.step_back() && !is_from_hook(failure.error);
  if (can_run_again && was_mispredicted) return run(call, cache);
  if (options_.writes_to_scratch) throw failure.error;
  if (can_run_again && !call.has_effects) {
    return run_eagerly(call, [this, cause = not_raised_by_eager(failure.error), has_warned = false]() mutable {
      fallbacks_.report(cause, {}, has_warned);
    });
  }
  if (call.claim || !call.has_effects || std::exchange(call.is_recovering, true)) throw failure.error;
  nb::object result = run(call, cache);
  if (!can_run_again) throw failure.error;
  return result;
}

// Gives None, or the unfinished trace, the cause or the exception, the file and the line.
nb::object CompiledFunction::end_rehearsal(Call& call, const StageRef& last, TracingFailure* failure) {
  call.journal.undo();
  if (last) call.path.push_back({last});
  note_stages(call);
  if (last) return nb::none();
  if (failure->error && torch::is_interruption(*failure->error)) throw std::move(*failure->error);
  nb::object cause = failure->error ? nb::borrow(failure->error->value()) : nb::str(failure->cause.c_str());
  const SourceLine& line = failure->line;
  return nb::make_tuple(std::move(failure->unfinished), cause, line.file ? line.file->c_str() : "", line.line);
}

nb::object CompiledFunction::fall_back(Call& call, const std::string& cause, const SourceLine& line) {
  call.journal.undo();
  fallbacks_.report(cause, line, call.summary.has_warned);
  return run_eagerly(call);
}

}  // namespace fulmen::driver

#include "driver/tracer/tracing.h"

#include "interpreter/refusal.h"
#include "torch/bridge.h"

namespace fulmen::driver {

using interpreter::kArgsSlot;
using interpreter::Resumption;

Tracing::Tracing(Call& call, const Options& options, Observations& observations, interpreter::InterpreterLog* log)
    : call_(call),
      options_(options),
      observations_(observations),
      modes_kept_(torch::bridge().modes_kept_while_tracing()),
      segmenter_(acquired_, call, options, observations),
      tracer_(segmenter_, options.fullgraph),
      capture_(tracer_, options.lookasides, log) {
  segmenter_.attach(capture_);
}

// Modes, settings and context variables really change while tracing.
Tracing::~Tracing() {
  nb::error_scope pending;
  try {
    capture_.roll_back();
    segmenter_.settings().restore();

    torch::restore(call_.modes);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("putting back PyTorch's modes after tracing");
  }
}

std::variant<Tracing::Success, TracingFailure> Tracing::run(const PieceEnd& end, bool may_end_at_tickets) {
  using enum TracingFailure::Kind;
  segmenter_.may_end_at_tickets = may_end_at_tickets;
  try {
    return trace(end);
  } catch (const interpreter::Raced&) {
    return describe({kRaced, "other threads change Python state that it reads"});
  } catch (const interpreter::Ticket& ticket) {
    return describe({.kind = kTicket, .ticket = ticket});
  } catch (const Unsupported& error) {
    if (tracer_.failure) return describe({kSegment, "", {}, std::move(tracer_.failure->error), tracer_.failure->stage});
    bool is_whole = dynamic_cast<const interpreter::WhollyUnsupported*>(&error) != nullptr;
    return describe(
        {.kind = segmenter_.is_outdated ? kOutdated : kRefused,
         .cause = changing_path_.empty() ? error.what() : cat("it reads `", changing_path_, "`, which keeps changing"),
         .positions = is_whole ? std::vector<interpreter::Position>() : capture_.positions(),
         .is_quiet = dynamic_cast<const interpreter::QuietlyUnsupported*>(&error) != nullptr,
         .is_of_changing_value = !changing_path_.empty(),
         .was_suspending = is_suspending_,
         .may_be_misuse = segmenter_.is_transforming()});
  } catch (nb::python_error& error) {
    return describe({.kind = kRaised, .error = std::move(error)});
  }
}

TracingFailure Tracing::describe(TracingFailure failure) {
  failure.line = capture_.user_line();
  if (options_.only_rehearses) failure.unfinished = acquired_;
  if (call_.path.empty()) {
    failure.first_stage = std::make_shared<Stage>(
        Stage{call_.modes, capture_.slot_count(), capture_.take_prologue(), segmenter_.scalars().take_guards()});
  } else {
    failure.first_stage = call_.path.front().stage;
    call_.reserve(capture_.slot_count());
    capture_.fill(call_.slots);  // The next tracing recalls them.
  }
  return failure;
}

Tracing::Success Tracing::trace(const PieceEnd& end) {
  // Other threads, and hooks that a real call has run, may have changed what those stages read.
  size_t recalled = interpreter::has_other_threads() || call_.has_effects ? call_.path.size() : 0;
  for (size_t i = 0; i < recalled; ++i) capture_.recall(call_.path[i].stage->prologue, call_.slots);
  set_stop(end);
  Success success;
  nb::object result = nb::none();
  try {
    result = interpret();
  } catch (nb::python_error& error) {
    if (!call_.is_recovering || torch::is_interruption(error)) throw;
    error.value().attr("add_note")(cat("Raised by the compiled code for ", capture_.user_line()).c_str());
    success.raised.emplace(std::move(error));
  }
  for (size_t i = 0; i < recalled; ++i) {
    if (!call_.path[i].stage->prologue.containers_still_hold(call_.slots)) throw interpreter::Raced();
  }
  if (!torch::Modes::current().unusual.is(call_.modes.unusual))
    throw Unsupported("it changes the default device for good");
  EffectOrder effect_order = tracer_.effect_order();
  tracer_.defer_state();
  success.last = segmenter_.finish(capture_.make_epilogue(result), torch::Modes::current());
  success.last->effect_order = effect_order;
  success.last->suspended_layout = capture_.suspended_layout();
  success.last->resumption = std::holds_alternative<interpreter::Position>(end) ? Resumption::kOneInstruction
                             : std::holds_alternative<AtOnce>(end)              ? Resumption::kAllTheRest
                                                                                : Resumption::kNothing;
  success.outcome_slots = std::move(segmenter_.outcome_slots);
  capture_.fill(call_.slots);
  return success;
}

nb::object Tracing::interpret() {
  Slots inputs(call_.slots.begin(), call_.slots.begin() + interpreter::kKwargsSlot + 1);
  if (!call_.is_resumed())
    return capture_.run(inputs[interpreter::kCallableSlot], inputs[kArgsSlot], inputs[interpreter::kKwargsSlot]);
  auto keeps_changing = [this](const std::string& path) {
    if (!segmenter_.stage().is_retracing() && !call_.is_recovering && observations_.keeps_changing(path))
      changing_path_ = path;
    return !changing_path_.empty();
  };
  return capture_.resume(*call_.rest.layout, inputs[kArgsSlot],
                         observations_.has_changes() ? std::function(keeps_changing) : nullptr);
}

// Refuses the last instruction if it needed the exact value of a number, as `str` does, and has seen another before.
void Tracing::refuse_changing_pins() {
  const torch::Scalars& scalars = segmenter_.scalars();
  size_t count = scalars.assumptions.eliminated_count();
  if (std::exchange(eliminated_count_, count) == count) return;
  for (int symbol : scalars.assumptions.pinned_symbols()) {
    auto origin = scalars.origins().find(symbol);
    if (!pinned_.insert(symbol).second || origin == scalars.origins().end() || segmenter_.stage().is_retracing())
      continue;
    const std::string& path = origin->second.text;
    bool is_size = path.find(".size(") != std::string::npos || path.find(".stride(") != std::string::npos;
    if (is_size ||
        observations_.observe(cat(path, " at ", capture_.user_line()), scalars.assumptions.numbers()[symbol]) == 0)
      continue;
    changing_path_ = path;
    throw interpreter::QuietlyUnsupported();
  }
}

void Tracing::set_stop(const PieceEnd& end) {
  if (const auto* position = std::get_if<interpreter::Position>(&end)) {
    auto is_due = [this] {
      is_suspending_ = true;
      if (!segmenter_.can_suspend()) throw Unsupported("its frames cannot be suspended here");
      return true;
    };
    return capture_.set_stop({*position, is_due});
  }
  if (std::holds_alternative<std::monostate>(end)) {
    auto is_never_due = [this] {
      refuse_changing_pins();
      return false;
    };
    if (call_.is_resumed()) capture_.set_stop({std::nullopt, is_never_due});
    return;
  }
  // A ticket goes into the piece after the computation that precedes it, and otherwise into a piece of its own.
  auto ticket = std::holds_alternative<AtOnce>(end) ? interpreter::Ticket{} : std::get<interpreter::Ticket>(end);
  auto is_due = [this, ticket] {
    bool has_come = ticket.operations > 0 ? capture_.operation_count() >= ticket.operations
                                          : capture_.effect_count() >= ticket.effects;
    return is_suspending_ = has_come && !segmenter_.stage().is_retracing() && segmenter_.can_suspend();
  };
  capture_.set_stop({std::nullopt, is_due});
}

}  // namespace fulmen::driver

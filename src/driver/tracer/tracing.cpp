#include "driver/tracer/tracing.h"

#include "interpreter/refusal.h"
#include "torch/bridge.h"

namespace fulmen::driver {

using interpreter::kArgsSlot;
using interpreter::Resumption;

namespace {

std::vector<std::pair<int, Expr>> varying_in(const Stage& stage, Segmenter& segmenter) {
  std::vector<std::pair<int, Expr>> found;
  auto add = [&](int dim, const Expr& expr) {
    if (!simplified(expr).is_constant() && std::ranges::count(found, std::pair(dim, expr)) == 0)
      found.emplace_back(dim, expr);
  };
  for (const ProxyTable::Entry& entry : segmenter.proxies()) {
    const Shape& sizes = segmenter.value_of(entry.proxy).sizes();
    for (int dim = 0; entry.is_realized() && dim < std::ssize(sizes); ++dim) add(dim, sizes[dim]);
  }
  for (const auto& [slot, number] : stage.exported_numbers) {
    if (number.is<Expr>()) add(-1, number.as<Expr>());
  }
  return found;
}

}  // namespace

Tracing::Tracing(Call& call, const Options& options, Observations& observations, Misses& misses,
                 interpreter::InterpreterLog* log)
    : call_(call),
      options_(options),
      modes_kept_(torch::bridge().modes_kept_while_tracing()),
      segmenter_(acquired_, call, options, observations),
      tracer_(segmenter_, options.fullgraph),
      splitter_(call, options, misses, segmenter_),
      capture_(tracer_, options.lookasides, log) {
  segmenter_.attach(capture_);
  capture_.set_overseer(splitter_);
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
    return describe(describe_refusal(error));
  } catch (nb::python_error& error) {
    return describe({.kind = kRaised, .error = std::move(error)});
  }
}

TracingFailure Tracing::describe_refusal(const Unsupported& error) {
  bool is_whole = dynamic_cast<const interpreter::WhollyUnsupported*>(&error) != nullptr;
  // The first tracing of a stage may have changed what the next finds, as an import does.
  bool has_diverged = is_whole && segmenter_.stage().is_retracing() && splitter_.can_start_again();
  TracingFailure failure{
      .kind = segmenter_.is_outdated || has_diverged ? TracingFailure::kOutdated : TracingFailure::kRefused,
      .cause = error.what(),
      .positions = is_whole ? std::vector<interpreter::Position>() : capture_.positions(),
      .is_quiet = dynamic_cast<const interpreter::QuietlyUnsupported*>(&error) != nullptr,
      .split = splitter_.split,
      .was_suspending = is_suspending_,
      .may_be_misuse = segmenter_.is_transforming()};
  if (!failure.split) return failure;
  failure.cause = failure.split->cause.empty() ? "it keeps recompiling" : failure.split->cause;
  std::erase_if(failure.positions, [&](const auto& each) { return each.steps.size() > failure.split->depth; });
  if (!failure.positions.empty()) failure.positions.front().is_inside_library = false;
  return failure;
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
  if (success.last->suspended_layout) success.last->varying = varying_in(*success.last, segmenter_);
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
  return capture_.resume(*call_.rest.layout, inputs[kArgsSlot]);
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
  if (std::holds_alternative<std::monostate>(end)) return;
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

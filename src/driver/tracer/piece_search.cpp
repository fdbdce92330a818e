#include "driver/tracer/piece_search.h"

#include <algorithm>

namespace fulmen::driver {
namespace {

using interpreter::Position;

constexpr int kMostOutdated = 10;  // Each flag of `Observations` may take two.
constexpr int kMostRefusals = 8;   // There is one, unless a tracing has changed what the next finds, as an import does.

}  // namespace

std::optional<Tracing::Success> PieceSearch::run() try {
  if (call_.is_recovering) end_ = AtOnce();
  while (true) {
    auto result = Tracing(call_, options_, observations_, misses_, log_).run(end_, may_end_at_tickets_);
    if (auto* success = std::get_if<Tracing::Success>(&result)) {
      if (!call_.is_recovering && !success->last->suspended_layout) failure.reset();
      return std::move(*success);
    }
    if (!plan_after(std::get<TracingFailure>(std::move(result)))) return std::nullopt;
  }
} catch (...) {
  // A fault of a transform or of the machine, which leaves nothing changed if it can.
  if (call_.journal.can_undo()) call_.journal.undo();
  throw;
}

void PieceSearch::start_again() {
  call_.start_again();
  known_stages_ = 0;
}

// Whether there is anything left to try.
bool PieceSearch::plan_after(TracingFailure latest) {
  using enum TracingFailure::Kind;
  if (latest.kind == kTicket) {
    if (!call_.has_effects) start_again();
    end_ = latest.ticket;
    may_end_at_tickets_ = false;
    failure.reset();
    return true;
  }
  if (latest.kind == kOutdated && outdated_count_ < kMostOutdated) {
    // It may be enough that the stages to come know better.
    bool has_tried_that = outdated_count_++ > 0;
    if (!call_.is_recovering && call_.journal.can_undo() && (!call_.has_effects || has_tried_that)) start_again();
    return true;
  }
  if (latest.was_suspending && options_.fullgraph && std::holds_alternative<interpreter::Ticket>(end_)) {
    end_ = {};
    return true;
  }
  if (latest.was_suspending && failure && failure->split && !call_.is_recovering) {
    if (options_.fullgraph) {
      misses_.settling().may_split = false;
      end_ = {};
      failure.reset();
      return true;
    }
    failure->split->is_noted = true;  // More has to run for real than was meant to.
  }

  bool is_final = latest.kind == kSegment || (latest.error && torch::is_interruption(*latest.error));
  bool is_refusal = latest.kind == kRefused || latest.kind == kOutdated;
  bool was_recovering = call_.is_recovering;
  if (!failure || is_final || !(latest.was_suspending || was_recovering)) {
    if (latest.was_suspending || ++refusal_count_ > kMostRefusals) latest.positions.clear();
    failure.emplace(std::move(latest));
  }
  if (is_final || was_recovering || options_.only_rehearses) return false;
  if (is_refusal && options_.fullgraph && !failure->is_quiet) return false;
  if (choose_position()) return true;
  end_ = AtOnce();
  call_.is_recovering = call_.has_effects;
  return call_.is_recovering;
}

// The innermost outside libraries is best. One that lies before a stage that has run needs the piece to start again.
bool PieceSearch::choose_position() {
  std::vector<Position>& positions = failure->positions;  // NOLINT(bugprone-unchecked-optional-access)
  std::stable_partition(positions.begin(), positions.end(),
                        [](const Position& each) { return !each.is_inside_library; });
  auto is_ahead = [&](const Position& each) { return each.stage == call_.path.size(); };
  auto chosen = call_.has_effects ? std::ranges::find_if(positions, is_ahead) : positions.begin();
  if (chosen == positions.end() && call_.journal.can_undo()) chosen = positions.begin();
  if (chosen == positions.end()) return false;
  if (chosen->stage < call_.path.size()) start_again();
  failure->line = chosen->line;  // NOLINT(bugprone-unchecked-optional-access)
  end_ = std::move(*chosen);
  positions.erase(chosen);
  return true;
}

}  // namespace fulmen::driver

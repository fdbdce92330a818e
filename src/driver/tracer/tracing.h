#pragma once

#include <variant>

#include "base/error.h"
#include "driver/settling/splitter.h"
#include "driver/tracer/tracer.h"

namespace fulmen::driver {

// Where a tracing ends its piece: with the call, before an instruction that then runs for real, around a ticket, or as
// soon as it can after the stages that have run.
struct AtOnce {};
using PieceEnd = std::variant<std::monostate, interpreter::Position, interpreter::Ticket, AtOnce>;

// Why a tracing has no last stage.
struct TracingFailure {
  enum Kind : uint8_t {
    kRefused,   // It met something that cannot be traced.
    kRaised,    // The program did.
    kSegment,   // A stage raised as it ran.
    kRaced,     // Another thread changed what it had read.
    kOutdated,  // It has observed something by which another tracing knows better.
    kTicket,    // It must not draw this ticket in the piece that writes.
  };
  Kind kind = kRefused;
  std::string cause;
  SourceLine line;
  std::optional<nb::python_error> error;
  StageRef failed_stage;
  interpreter::Ticket ticket{};

  std::vector<interpreter::Position> positions;  // Where it could stop short of a refusal.
  bool is_quiet = false;
  std::optional<Splitter::Split> split;  // If the refusal was of a guard that keeps failing.
  bool was_suspending = false;           // The refusal was of the frames, or of something in them.
  bool may_be_misuse = false;            // Of a function transform. If eager raises, that is all there is to say.

  StageRef first_stage;  // With the guards that lead here, at least as far as its first cut.
  Trace unfinished;
};

// One run of the interpreter over a piece. It runs the stages before the last, as they end.
class Tracing {
 public:
  Tracing(Call& call, const Options& options, Observations& observations, Misses& misses,
          interpreter::InterpreterLog* log);
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;
  ~Tracing();

  struct Success {
    StageRef last;
    std::vector<std::vector<Slot>> outcome_slots;
    std::optional<nb::python_error> raised;  // By a program that is recovering. Its effects come first.
  };
  std::variant<Success, TracingFailure> run(const PieceEnd& end, bool may_end_at_tickets);

 private:
  Success trace(const PieceEnd& end);
  nb::object interpret();
  void set_stop(const PieceEnd& end);
  TracingFailure describe_refusal(const Unsupported& error);
  TracingFailure describe(TracingFailure failure);

  Call& call_;
  const Options& options_;
  torch::Entered modes_kept_;
  Trace acquired_;
  Segmenter segmenter_;
  Tracer tracer_;
  Splitter splitter_;
  interpreter::Capture capture_;
  bool is_suspending_ = false;
};

}  // namespace fulmen::driver

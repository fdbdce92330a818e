#pragma once

#include "driver/stages/stage.h"

namespace fulmen::driver {

// A stage that has run.
struct Visit {
  StageRef stage;
  EagerCall::Outcome outcome;
};

// Compiled code raised. The program may have handlers, and effects that should have come first.
struct SegmentFailed {
  nb::python_error error;
  StageRef stage;
};

// The frames that a call has yet to finish, and what they do next.
struct Continuation {
  std::shared_ptr<const interpreter::StackLayout> layout;  // Null if there are none.
  nb::object values;
  interpreter::Resumption resumption = interpreter::Resumption::kAllTheRest;
  nb::object thrown;
  bool gives_ragged = false;         // The real instruction does.
  std::function<void()> on_success;  // Of what they do. May be null.
};

// What the pieces of a call have in common.
struct CallSummary {
  bool has_missed = false;  // The cache.
  bool has_run_compiled_code = false;
  bool has_warned = false;
  std::vector<std::pair<int, int64_t>> varying;  // The latest values of `Stage::varying`.
  std::vector<nb::object> stamps;                // The latest texts, dates and the like that real instructions gave.
  std::vector<nb::object> ragged;  // And their sequences and iterators whose length is likely to differ each time.
};

// A call of a compiled function, on its way through one piece. Most calls are one piece.
struct Call {
  Slots slots;
  torch::Modes modes;
  Continuation rest;  // Where the piece begins, until it has ended.
  CallSummary summary;
  Numbers numbers;
  std::vector<Visit> path;

  // The path has written to a tensor from outside, drawn a number or reached another rank, and so must not run again.
  bool has_effects = false;
  bool is_recovering = false;  // The piece is to end at once. Until it can, PyTorch makes each call that may raise.
  bool is_tracing = false;
  bool writes_to_scratch = false;

  Journal journal;          // For starting again where there is no way forward. It copies tensors only while tracing.
  Journal segment_journal;  // For the last segment to have started, should it fail halfway.
  nb::handle before_eager;  // Under a checkpoint, what to call if the piece turns to eager.
  std::optional<interpreter::Epilogue::Claim> claim;

  bool is_resumed() const { return rest.layout != nullptr; }
  void reserve(Slot count) { slots.resize(std::max<size_t>(slots.size(), count)); }

  // Runs a stage whose guards have passed, up to its epilogue. `current` may differ from `modes` while tracing.
  void visit(const StageRef& stage, const torch::Modes& current) {
    Timed not_compilation("");
    run_segment(stage, current);
    conclude(stage, current);
  }
  void run_segment(const StageRef& stage, const torch::Modes& current);
  void conclude(const StageRef& stage, const torch::Modes& current);
  void release(const Stage& stage);
  void hand_on_varying(const Stage& stage);

  // For the last stage. Throws Raced if another thread has written where its epilogue will, and the piece can start
  // again.
  void check_for_race(Stage& stage);

  // After a segment has failed: whether the call is back where that began.
  bool step_back();

  void start_again();  // If the journal can undo.

 private:
  void protect(Stage& stage);
  void export_numbers(const Stage& stage);
};

}  // namespace fulmen::driver

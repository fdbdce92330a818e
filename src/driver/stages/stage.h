#pragma once

#include "driver/stages/premises.h"
#include "driver/stages/segment.h"
#include "driver/stages/written_parts.h"
#include "interpreter/ledger/epilogue.h"
#include "interpreter/ledger/prologue.h"
#include "interpreter/threads.h"
#include "torch/numbers/number_guards.h"

namespace fulmen::driver {

struct Stage;
using StageRef = std::shared_ptr<Stage>;

// What may follow one outcome of a stage.
struct Branch {
  std::vector<Slot> results;  // For the outcome's parts.
  std::vector<StageRef> next;
};

// Where a call's side effects lie. A checkpoint's rerun stops at the last op that saves a tensor for backward.
enum class EffectOrder : uint8_t { kNoneAfterLastSave, kAroundLastSave, kAllAfterLastSave };

// A node of a cache entry: guards, a segment, and then either the epilogue or a step to further stages.
struct Stage {
  torch::Modes modes;  // Of the call.
  Slot slot_count = 0;
  interpreter::Prologue prologue;
  torch::NumberGuards number_guards;
  bool runs_eagerly = false;  // Calls that pass the guards cannot be compiled.
  size_t calls_to_yield = 0;  // So many more calls run eagerly, since other threads change what they read.
  bool is_retired = false;    // It mispredicted a size.

  Segment segment;
  std::optional<WrittenParts> written_parts;  // Found when the segment first runs.
  nb::object settings;                        // Of PyTorch's back ends, or null for the caller's.
  std::optional<EagerCall> call;
  SourceLine call_line;
  bool last_truth = false;     // If the call is `bool(tensor)`,
  size_t truth_repeats = 0;    // with how many calls in a row it gave that.
  std::vector<Slot> released;  // Tensors that the program can no longer reach.
  std::unordered_map<std::string, Branch> branches;

  std::optional<interpreter::Epilogue> epilogue;
  std::vector<std::pair<Slot, Arg>> exported_numbers;  // For the epilogue.
  torch::Modes final_modes;
  EffectOrder effect_order = EffectOrder::kNoneAfterLastSave;

  // What the tracer found out about the call, so that it can retrace this stage just so in another.
  std::vector<int64_t> answers;
  Numbers first_numbers;
  size_t op_count = 0;
  size_t eliminated_count = 0;  // Of symbols.

  Premises premises;

  bool is_contested() const { return epilogue && epilogue->is_contested() && interpreter::has_other_threads(); }
  bool accepts(Slots& slots, Numbers& numbers, GuardFailure* failure = nullptr) const;
  nb::object using_settings() const;  // A context manager, or null.
  const WrittenParts& parts();
  bool writes_parts() { return !segment.written.empty() && parts().has_parts(); }
  void note_truth(nb::handle truth);
};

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

// One call of a compiled function.
struct Call {
  Slots slots;
  Numbers numbers;
  torch::Modes modes;
  Journal journal;
  Journal segment_journal;  // Once that has given up: for the last segment to have started, should it fail.
  bool is_careful = false;  // That has happened, so PyTorch makes each further call that may raise.
  std::vector<Visit> path;
  nb::handle before_eager;  // Under a checkpoint, what to call if the call turns to eager.
  std::optional<interpreter::Epilogue::Claim> claim;
  bool writes_to_scratch = false;
  bool is_repeatable = true;  // The journal covers the last segment too.

  void reserve(Slot count) { slots.resize(std::max<size_t>(slots.size(), count)); }

  // Runs a stage whose guards have passed, up to its epilogue. `current` may differ from `modes` while tracing.
  void visit(const StageRef& stage, const torch::Modes& current) {
    Timed not_compilation("");
    run_segment(stage, current);
    conclude(stage, current);
  }
  void protect(Stage& stage);  // Lets the journal undo what the stage's segment is about to do.
  void run_segment(const StageRef& stage, const torch::Modes& current);
  void conclude(const StageRef& stage, const torch::Modes& current);
  void release(const Stage& stage);
  void export_numbers(const Stage& stage);

  // For the last stage. Throws Raced if another thread has written where its epilogue will, and the call can start
  // again.
  void check_for_race(Stage& stage);

  // Gives up on undoing if other threads have gone on from the claimed writes.
  void withdraw_claim();

  // After a segment has failed: whether the call is back where that began, and can be traced on from there.
  bool step_back();
};

}  // namespace fulmen::driver

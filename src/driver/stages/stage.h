#pragma once

#include "driver/stages/premises.h"
#include "driver/stages/segment.h"
#include "driver/stages/written_parts.h"
#include "interpreter/frames.h"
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
  bool runs_eagerly = false;         // Calls that pass the guards cannot be compiled.
  size_t calls_to_yield = 0;         // So many more calls run eagerly, since other threads change what they read.
  const char* retirement = nullptr;  // Why it accepts no more calls.
  bool needs_lone_thread = false;    // With others, its piece must end around a ticket.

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
  std::shared_ptr<const interpreter::StackLayout> suspended_layout;        // If the epilogue gives frames,
  interpreter::Resumption resumption = interpreter::Resumption::kNothing;  // what they do next.
  bool gives_ragged = false;
  std::vector<std::pair<int, Expr>> varying;  // The symbolic sizes that it hands on, by dimension, and numbers at -1.

  // What the tracer found out about the call, so that it can retrace this stage just so in another.
  std::vector<int64_t> answers;
  std::vector<std::pair<size_t, int64_t>> first_numbers;  // By symbol, where they differ from the previous stage's.
  size_t op_count = 0;
  size_t eliminated_count = 0;  // Of symbols.

  Premises premises;

  // For estimating eager's time.
  Expr largest_result;             // How many elements it has.
  uint64_t instruction_count = 0;  // Of the whole piece so far.
  bool was_used = false;           // Since its cache last looked.

  bool is_contested() const { return epilogue && epilogue->is_contested() && interpreter::has_other_threads(); }
  bool accepts(Slots& slots, Numbers& numbers, GuardFailure* failure = nullptr) const;
  nb::object using_settings() const;  // A context manager, or null.
  const WrittenParts& parts();
  void note_truth(nb::handle truth);
};

}  // namespace fulmen::driver

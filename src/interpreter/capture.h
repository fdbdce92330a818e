#pragma once

#include <memory>

#include "base/source_line.h"
#include "interpreter/frames.h"
#include "interpreter/interpreter_log.h"
#include "interpreter/ledger/epilogue.h"
#include "interpreter/ledger/prologue.h"
#include "interpreter/overseer.h"
#include "interpreter/tensor_tracer.h"
#include "interpreter/threads.h"

namespace fulmen::interpreter {

// The slots that the caller fills before the first prologue runs.
inline constexpr Slot kCallableSlot = 0;
inline constexpr Slot kArgsSlot = 1;    // A tuple.
inline constexpr Slot kKwargsSlot = 2;  // A dict.

// One interpretation of one piece of a call. Given state that passes the same guards, and the same answers from the
// tracer, it hands out the same slots in the same order, so a second run can extend a cached one.
class Capture {
 public:
  // `lookasides` maps a callable to the Python function that is interpreted in its place.
  Capture(TensorTracer& tracer, nb::dict lookasides, InterpreterLog* log = nullptr);
  ~Capture();

  // Interprets the call. Existing objects stay as they are, except for context variables until `roll_back`.
  // Throws nb::python_error if the program raises, and Unsupported or Raced, which the program cannot catch.
  nb::object run(nb::handle callable, nb::handle args, nb::handle kwargs);

  // The same for frames that an earlier piece has suspended. `values` is in `kArgsSlot`.
  nb::object resume(const StackLayout& layout, nb::handle values);

  void set_overseer(Overseer& overseer);
  std::vector<Site> sites() const;  // Of each frame that is running, innermost first.
  const Frame* frame() const;       // The innermost, or null.
  uint64_t instruction_count() const;

  // If the frames get suspended, those two give the values in them, and `suspended_layout` is not null.
  void set_stop(Stop stop);
  const std::shared_ptr<const StackLayout>& suspended_layout() const;

  // After a refusal: where a tracing could stop short of it, innermost first.
  const std::vector<Position>& positions() const;

  // Whether the program's own code runs in a frame that cannot be suspended, such as a generator's.
  bool is_in_unresumable_program() const;

  // Has the program find, under each name that a prologue of this call has read, what it found then.
  void recall(const Prologue& prologue, const Slots& slots);

  // For a result of a real call that has no stand-in. It is guarded like an object from outside.
  void add_outcome(nb::handle object, Slot slot);

  // The loads and guards found since the last take. They describe the state before the call.
  Prologue take_prologue();

  // Has the epilogue make a call, after the program's own effects.
  void defer(nb::handle callable, nb::handle args);

  // How to repeat the writes and rebuild `result`. Call it before the last `take_prologue`: it may add guards.
  Epilogue make_epilogue(nb::handle result);

  // Puts into `slots` what the prologues would load, for the call that is being traced.
  void fill(Slots& slots) const;

  void roll_back();

  // How many side effects there have been, and whether any between two such counts is still to be repeated.
  size_t effect_count() const;
  bool has_effects(size_t begin, size_t end) const;

  // Whether the innermost frame is outside torch and the standard library.
  bool is_in_user_code() const;

  std::optional<Ticket> first_ticket();
  size_t operation_count() const;

  Slot new_slot();
  Slot slot_count() const;

  // The innermost line outside torch and the standard library, now or when `run` threw.
  SourceLine user_line() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fulmen::interpreter

#pragma once

#include "driver/stages/thread_activity.h"
#include "torch/api.h"

namespace fulmen::driver {

// Copies of tensors and of generators' states, which can be put back.
class Journal {
 public:
  static constexpr size_t kMostSmallBytes = 1 << 20;

  // It gives up when it is asked to save more.
  enum Budget : uint8_t { kNoTensors, kSmallTensors, kAllTensors };
  Journal() = default;
  explicit Journal(Budget budget) : budget_(budget) {}

  // Call these before the change.
  void save_tensors(const std::vector<nb::object>& tensors);
  void save_operands(nb::handle function, nb::handle args, const std::vector<nb::object>& tensors);  // Of that call.
  void save_arrays(nb::handle arguments);
  void save_parts(nb::handle parts);  // As `snapshot_parts` takes them.

  // A generator is not wound back if another thread may have drawn from it since, and would get those numbers again.
  void save_generators(const std::vector<nb::object>& arguments);
  // Call this right after the draws. From then on, other threads may run as long as they leave those generators alone.
  void end_draws();
  bool can_rewind() const { return generators_.empty() || generators_.back().is_undisturbed(); }

  void keep_all_tensors() { budget_ = kAllTensors; }
  bool keeps_all_tensors() const { return budget_ == kAllTensors; }
  void give_up() { can_undo_ = false; }
  bool can_undo() const { return can_undo_; }
  void undo();

 private:
  struct Draws {
    ThreadActivity activity;  // Before them.
    nb::object arguments;
    nb::object before,
        after;  // From `generator_restorers`. `after` is null unless only our draws came between the two.
    bool have_ended = false;

    bool is_undisturbed() const;
  };

  nb::object most_bytes() const;
  void add(nb::object restore);

  std::vector<nb::object> tensors_;  // Functions that restore.
  std::vector<Draws> generators_;
  Budget budget_ = kNoTensors;
  bool can_undo_ = true;
};

}  // namespace fulmen::driver

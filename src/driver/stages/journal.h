#pragma once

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
  void save_parts(nb::handle parts);  // As `snapshot_parts` takes them.

  // A generator is not wound back if another thread may have drawn from it since, and would get those numbers again.
  void save_generators(const std::vector<nb::object>& arguments);
  bool has_skipped_generators() const { return has_skipped_generators_; }

  void keep_all_tensors() { budget_ = kAllTensors; }
  bool keeps_all_tensors() const { return budget_ == kAllTensors; }
  void give_up() { can_undo_ = false; }
  bool can_undo() const { return can_undo_; }
  void undo();

 private:
  nb::object most_bytes() const;
  void add(nb::object restore);

  std::vector<nb::object> tensors_;     // Functions that restore.
  std::vector<nb::object> generators_;  // The sleeping threads, and a list of such functions.
  Budget budget_ = kNoTensors;
  bool can_undo_ = true;
  bool has_skipped_generators_ = false;
};

}  // namespace fulmen::driver

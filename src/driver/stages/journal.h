#pragma once

#include "torch/api.h"

namespace fulmen::driver {

// What a call has done to tensors and generators so far, so that it can start again in eager.
class Journal {
 public:
  static constexpr size_t kMostBytesOnAWarmCall = 1 << 20;

  // Call these before the change. A warm call copies only small tensors, and gives up on undoing otherwise.
  void save_tensors(const std::vector<nb::object>& tensors);
  void save_operands(nb::handle function, nb::handle args, const std::vector<nb::object>& tensors);  // Of that call.
  void save_parts(nb::handle parts, bool of_any_size);  // As `snapshot_parts` takes them.
  void save_generators(const std::vector<nb::object>& arguments = {});

  void spare_no_cost() { is_thorough_ = true; }
  bool spares_no_cost() const { return is_thorough_; }
  void give_up() { can_undo_ = false; }
  bool can_undo() const { return can_undo_; }
  void undo();

 private:
  nb::object most_bytes() const;
  void add(nb::object restore);

  std::vector<nb::object> restorers_;
  bool can_undo_ = true;
  bool is_thorough_ = false;
};

}  // namespace fulmen::driver

#pragma once

#include "driver/stages/call.h"

namespace fulmen::driver {

// The way that a call took through compiled code, with what it read apart from its arguments. A checkpoint's rerun may
// take another way, and must still save the same tensors: see `fulmen._autograd.checkpointed_calls`.
class RecordedCall {
 public:
  // `arguments` are the leaves of the call's, which it does not keep.
  RecordedCall(const Call& call, const Tensors& arguments);

  bool took_same_way(const RecordedCall& other) const;
  bool is_random() const;
  bool has_only_late_effects() const { return stages_.back()->effect_order == EffectOrder::kAllAfterLastSave; }

  // Runs those stages again, with no guards and no lasting effect.
  void repeat(const Tensors& arguments) const;

 private:
  std::vector<StageRef> stages_;
  std::vector<std::string> outcomes_;
  Slots slots_;
  std::vector<std::pair<Slot, size_t>> argument_slots_;
  Numbers numbers_;
  torch::Modes modes_;
};

}  // namespace fulmen::driver

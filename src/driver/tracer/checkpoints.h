#pragma once

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// Follows the regions that the program puts under `torch.utils.checkpoint`. Compiled backward recomputes their values
// by itself. But eager's runs their Python again, with its side effects, up to the last op that saves a tensor.
class Checkpoints {
 public:
  explicit Checkpoints(Segmenter& segmenter) : segmenter_(segmenter) {}

  // Call it after each call of PyTorch.
  void follow(nb::handle result);

  // A request of `fulmen._capture.checkpoints`, or nothing if the name is not one.
  std::optional<nb::object> answer(const std::string& name, nb::handle args);

  bool is_in_reentrant_region() const;

  // Those that backward is to make, as the program has listed them.
  const nb::list& reruns() const { return reruns_; }

  // Of the whole call, for a checkpoint around it.
  EffectOrder effect_order() const;

 private:
  // How far the program has come.
  struct Mark {
    size_t stage = 0, op = 0, proxies = 0;
    size_t effects = 0;  // On Python objects that existed before the call.
    size_t writes = 0;   // To such tensors.
    size_t saves = 0, draws = 0, own_draws = 0;
  };
  struct Region {
    Mark start;
    bool is_reentrant;
  };

  Mark now() const;
  bool writes_state(const Op& op) const;
  nb::object list_operations(nb::handle start);
  void save_operations(nb::handle choices);
  void follow(const Op& op);
  bool is_state(const Value& value) const;
  bool has_effects(const Mark& from, const Mark& to) const;
  void open(bool is_reentrant);
  nb::object close(nb::handle outputs, bool stops_early, bool has_context, bool preserves_draws);
  std::optional<Trace> updates_of_state(const Mark& from, const Mark& to) const;
  nb::object prepare_updates(const Trace& updates);

  Segmenter& segmenter_;
  Mark seen_;
  Mark last_save_;
  std::vector<Region> regions_;
  std::vector<OpRef> listed_;  // For a selective policy,
  Mark listed_at_;             // which has been running since then.
  int count_ = 0;
  ValueSet exempt_;
  nb::list reruns_;
};

}  // namespace fulmen::driver

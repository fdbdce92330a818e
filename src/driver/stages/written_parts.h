#pragma once

#include "driver/stages/journal.h"
#include "ops/partial_write.h"
#include "torch/runner/plan_runner.h"

namespace fulmen::driver {

// Whether some values make it raise an exception.
bool may_raise(const Op& op);

// What a segment writes of its inputs, so that the journal saves and restores no more than that.
class WrittenParts {
 public:
  // `functional` is the segment without mutation, and `final` is the trace that runs.
  WrittenParts(const Trace& functional, const Trace& final);

  // Whether the segment can fail after it has written something.
  bool writes_early() const { return writes_early_; }

  bool has_parts() const { return !parts_.empty(); }

  // Before the segment runs. If it `is_last`, the journal is wanted only should the segment itself fail.
  // Throws what a bad index raises.
  void save(const torch::Tensors& inputs, const Numbers& numbers, bool is_last, Journal& journal) const;

 private:
  struct Part {
    size_t input;
    TensorPart place;
    std::string selecting_op;  // Empty if all of that place is written,
    Arg::List selector;        // and empty if the segment has to run before its indices are known.
  };

  void add_part(const Op& update, const Op* maker, size_t input, const ValueSet& cheap);
  bool is_worth_saving(const torch::Tensors& inputs, bool is_last) const;

  std::vector<size_t> wholes_;  // Inputs.
  std::vector<Part> parts_;
  Trace indices_;  // Computes the tensors of the selectors from the segment's inputs.
  mutable std::shared_ptr<const torch::PlanRunner> index_runner_;
  bool writes_early_ = false;
  bool writes_whole_early_ = false;
  bool may_raise_ = false;
  bool is_on_gpu_ = false;
};

}  // namespace fulmen::driver

#pragma once

#include "driver/compile/compiled_trace.h"
#include "driver/stages/journal.h"
#include "ops/partial_write.h"
#include "torch/runner/plan_runner.h"

namespace fulmen::driver {

// What a segment writes of its inputs, so that the journal saves and restores no more than that.
class WrittenParts {
 public:
  // `functional` is the segment without mutation, and `final` is the trace that runs.
  WrittenParts(const Trace& functional, const Trace& final);

  // Whether the segment can fail after it has written something.
  bool writes_early() const { return writes_early_; }

  // Whether it writes all of an input early, which a warm call saves only if that is small.
  bool writes_whole_early() const { return writes_whole_early_; }

  // Before the segment runs. Both throw what a bad index raises.
  void save(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const;
  void save_for_failure(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const;  // Its own.

 private:
  struct Part {
    size_t input;
    TensorPart place;
    std::string selecting_op;  // Empty if all of that place is written,
    Arg::List selector;        // and empty if the segment has to run before its indices are known.
  };

  void add_part(const Op& update, const Op* maker, size_t input, const ValueSet& cheap);
  void save_wholes(const torch::Tensors& inputs, Journal& journal) const;
  void save_parts(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const;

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

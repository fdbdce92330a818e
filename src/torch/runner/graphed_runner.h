#pragma once

#include "torch/runner/captured_plan.h"

namespace fulmen::torch {

// Runs a plan, and replays it as a CUDA graph once calls have shown which sizes recur and which inputs stay in place.
class GraphedRunner {
 public:
  // `is_temporary` marks the inputs that are made anew for each call. It may be empty.
  // The last `saved_count` results are only for backward, and a graph gives tokens for them: see `Loan`.
  GraphedRunner(const Trace& trace, std::shared_ptr<GraphPool> pool, std::vector<bool> is_temporary = {},
                size_t saved_count = 0);

  // Says whether backward would be a graph too, so that the saved values need no copies.
  std::function<bool(const Numbers&)> has_borrower;
  bool would_capture(const Numbers& numbers) const { return device_ && is_worthwhile(numbers); }

  Tensors run(Tensors inputs, const Numbers& numbers);
  bool calls_pytorch() const { return runner_.calls_pytorch() || stand_in_.is_valid(); }

  // Unless it is None, `stand_in(inputs, packed_numbers)` runs in place of the plan from now on, as a replay would.
  void hand_over(nb::object stand_in) { stand_in_ = stand_in.is_none() ? nb::object() : std::move(stand_in); }

  // The two halves of `run`: a CUDA graph, if there is one for this call, and otherwise the plan. The first takes
  // tokens, and leaves none.
  std::optional<Tensors> replay(Tensors& inputs, const Numbers& numbers);
  const PlanRunner& plain() const { return runner_; }

 private:
  // The calls that have the same sizes and numbers.
  struct Entry {
    bool is_worthwhile = true;
    nb::object settings;                           // Those that choose a library's kernels.
    std::vector<std::optional<TensorSpec>> specs;  // Nothing for an input that is None or unread.
    std::vector<CapturedPlan> graphs;              // For different addresses.
    DrawnTypes drawn;                              // Empty until a rehearsal.
    size_t misses = 0, captures = 0, last_call = 0;
  };

  std::optional<Tensors> replay_graph(Tensors& inputs, const Numbers& numbers);
  bool is_worthwhile(const Numbers& numbers) const;
  bool draws_between_graphs() const;
  Entry& entry_for(const Numbers& numbers);
  bool find_addresses(Entry& entry, const Tensors& inputs);
  bool make_room();
  bool may_have_graph(Entry& entry, const Tensors& inputs);
  const CapturedPlan* capture_if_due(Entry& entry, const Tensors& inputs, const Numbers& numbers, bool is_cut,
                                     Loan* resident);
  void note_failure(const std::string& reason, bool warns);
  std::vector<CapturedPlan::Access> choose_access(const Tensors& inputs) const;

  PlanRunner runner_;
  nb::object stand_in_;
  std::shared_ptr<GraphPool> pool_;
  std::optional<Device> device_;  // Nothing if it is never to be captured.
  std::vector<int> symbols_;      // Those that the plan depends on.
  std::map<Numbers, Entry> entries_;

  struct Movement {
    size_t count = 0, last_call = 0;
  };
  std::vector<void*> addresses_;  // Of the last call's inputs.
  std::vector<Movement> movements_;
  std::vector<bool> is_unread_, is_temporary_;
  size_t saved_count_;
  size_t calls_ = 0;
  size_t failures_ = 0;  // Of captures, in a row.
};

}  // namespace fulmen::torch

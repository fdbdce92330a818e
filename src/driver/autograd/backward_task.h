#pragma once

#include <mutex>

#include "driver/autograd/backward_pass.h"
#include "driver/autograd/node.h"
#include "driver/autograd/replay.h"

namespace fulmen::driver {

// One run of autograd's engine, as far as it concerns one tape. A part's node only notes its cotangents. The parts
// that have arrived run as one compiled pass when a gradient is really needed: for an input, or for a result that
// somebody is looking at.
class BackwardTask {
 public:
  explicit BackwardTask(std::shared_ptr<Tape> tape);

  Tensors visit(const AutogradNode& node, Tensors cotangents);

 private:
  bool has_lost_an_output() const;
  IndexSet find_unwanted() const;
  void arrive(const NodePlan& plan, Tensors cotangents);
  bool is_observed(const AutogradNode& node, size_t result) const;
  void run_arrived(const IndexSet& stops);
  void finish_inputs(const AutogradNode& node);
  nb::object take(size_t port);

  std::shared_ptr<Tape> tape_;
  const AutogradPartition& partition_;
  std::mutex mutex_;  // Each GPU's nodes run on a thread of their own.
  bool keeps_graph_, creates_graph_, is_partial_;
  nb::object asked_;  // The edges to results whose gradients were asked for, or None if any may have been.
  IndexSet stale_;
  IndexSet unwanted_;
  bool replays_;
  std::vector<bool> arrived_;
  std::vector<bool> waiting_;  // Those of them that have not run.
  Tensors gradients_;          // By port.
  Tape::Unpacked unpacked_;
  std::vector<std::unique_ptr<BackwardPass>> passes_;
  std::optional<Replay> replay_;
};

// A callable that does nothing but keep a task alive.
struct TaskOwner {
  std::shared_ptr<BackwardTask> task;
};

}  // namespace fulmen::driver

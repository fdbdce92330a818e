#pragma once

#include "driver/autograd/tape.h"

namespace fulmen::driver {

// Adds to a gradient. Null stands for zero.
void accumulate(nb::object& total, nb::object addend);

// Runs a call's trace again, op by op, so that PyTorch can differentiate it: for `create_graph=True`, for cotangents
// that kernels cannot read, and after a saved output has been overwritten.
class Replay {
 public:
  Replay(Tape& tape, Tape::Unpacked& unpacked, const IndexSet& unwanted);

  // Of an input or a result, so far.
  nb::object& gradient(size_t port) { return gradients_[port]; }

  // Passes on the gradients of the parts whose nodes have `arrived`.
  void advance(const std::vector<bool>& arrived, bool creates_graph);

 private:
  void load_sources(Tape::Unpacked& unpacked);
  void run_steps();
  bool run(const OpRef& op, std::optional<size_t> part, ValueMap<nb::object>& results);
  nb::object operand(const Value& value, std::optional<size_t> part);
  nb::object alias_for_part(size_t port, const nb::object& tensor) const;
  void differentiate(size_t part, bool creates_graph);

  Tape& tape_;
  const Derivative::Replayable& replayable_;
  const AutogradPartition& partition_;
  ValueSet wanted_;
  ValueMap<size_t> port_of_;
  ValueMap<nb::object> tensors_;  // What is missing has lost one of its sources.
  std::vector<ValueMap<nb::object>>
      local_;  // For each part, its own aliases of what it reads, at which autograd stops.
  std::vector<std::vector<std::pair<size_t, nb::object>>> entries_;  // Those aliases, with their ports.
  Tensors gradients_;
};

}  // namespace fulmen::driver

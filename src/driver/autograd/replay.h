#pragma once

#include "driver/autograd/tape.h"

namespace fulmen::driver {

// Adds to a gradient. Null stands for zero.
void accumulate(nb::object& total, nb::object addend);

// Runs a call's trace again, op by op, so that PyTorch can differentiate it: for `create_graph=True`, for cotangents
// that kernels cannot read, and after a saved output has been overwritten.
//
// An op is *skipped* if it would draw, or if an operand is *lost*, as an input is once the caller has overwritten it.
// Its results are then recovered from what backward keeps, or are lost too, and its node runs its derivative's trace.
class Replay {
 public:
  Replay(Tape& tape, Tape::Unpacked& unpacked, const IndexSet& unwanted, bool creates_graph);

  // Of an input or a result, so far.
  nb::object& gradient(size_t port) { return gradients_[port]; }

  // Passes on the gradients of the parts whose nodes have `arrived`.
  void advance(const std::vector<bool>& arrived);

 private:
  void run_from_sources(bool trusts_inputs);
  void run_steps();
  void run(const OpRef& step, std::optional<size_t> part, ValueMap<nb::object>& results);
  Tensors apply(const OpRef& op, const Tensors& operands);
  Tensors skip(const OpRef& op, const Tensors& operands);
  bool fetch(const Value& value);
  nb::object recover(const Value& value);
  nb::object operand(const Value& value, std::optional<size_t> part);
  nb::object history_of(size_t port) const;
  nb::object alias_for_part(size_t port, const nb::object& tensor) const;
  void differentiate(size_t part);

  Tape& tape_;
  Tape::Unpacked& unpacked_;
  const Derivative::Replayable& replayable_;
  const AutogradPartition& partition_;
  bool creates_graph_;
  ValueSet wanted_;
  ValueMap<size_t> port_of_;
  ValueMap<const OutputMaker*> makers_;
  ValueMap<nb::object> tensors_;
  ValueSet lost_;  // Their tensors have a history, but no values.
  ValueMap<nb::object> recovered_;
  std::optional<ValueSet> recoverable_;
  bool reads_lost_ = false;  // Whether the derivative of a skipped op does.
  std::vector<ValueMap<nb::object>>
      local_;  // For each part, its own aliases of what it reads, at which autograd stops.
  std::vector<std::vector<std::pair<size_t, nb::object>>> entries_;  // Those aliases, with their ports.
  Tensors gradients_;
};

}  // namespace fulmen::driver

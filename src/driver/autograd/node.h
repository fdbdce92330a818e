#pragma once

#include "driver/autograd/tape.h"

namespace fulmen::driver {

// The state of one node in PyTorch's autograd, whose `ctx` owns it.
class AutogradNode {
 public:
  AutogradNode(std::shared_ptr<Tape> tape, size_t index);
  AutogradNode(const AutogradNode&) = delete;
  AutogradNode& operator=(const AutogradNode&) = delete;
  ~AutogradNode();

  const NodePlan& plan() const { return tape_->plans()[index_]; }

  // Given a cotangent or null for each output, gives a gradient or null for each edge.
  Tensors backward(Tensors cotangents);

  // The positions of those that eager's formulas may read, to which a second derivative must then find its way.
  nb::list outputs_with_formulas() const;

  // A tensor with the place in autograd's graph of a result that this node gives or reads, or None.
  nb::object history_of(size_t port) const;

  nb::handle context;
  Tensors watches;  // A `Watch` for each of the plan's results.

 private:
  std::shared_ptr<BackwardTask> current_task();

  std::shared_ptr<Tape> tape_;
  size_t index_;
};

// The tensors of a call by port. Views are taken on demand, once their bases have a history.
struct CallTensors {
  Tape::Source at;
  std::function<void(size_t port, nb::object tensor)> replace;
  std::function<bool(size_t port)> is_returned;  // A base may be seen only through its views.
};

// Gives the outputs of a call their history.
void attach_nodes(const std::shared_ptr<Tape>& tape, const CallTensors& tensors);

}  // namespace fulmen::driver

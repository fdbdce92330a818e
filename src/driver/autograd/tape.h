#pragma once

#include "driver/autograd/derivative.h"

namespace fulmen::driver {

class AutogradNode;
class BackwardTask;

// What one call of a graph keeps for backward. Like eager's nodes, it frees an op's values once backward has run that
// op, and refuses to run an op whose values were freed or overwritten.
class Tape {
 public:
  using Source = std::function<nb::object(size_t port)>;

  Tape(std::shared_ptr<Derivative> derivative, const Source& tensor_at, Tensors saved, Numbers numbers);

  Derivative& derivative() const { return *derivative_; }
  const Numbers& numbers() const { return numbers_; }

  // The plans are those of the call's time. A node is null once autograd has dropped it.
  const std::vector<NodePlan>& plans() const { return plans_; }
  AutogradNode* node(size_t index) const { return nodes_[index]; }
  void set_node(size_t index, AutogradNode* node);

  // The kept tensors that have been overwritten.
  IndexSet stale() const;

  // A saved-tensor hook may refuse to unpack a tensor twice in one backward pass, so each pass has such a cache.
  using Unpacked = std::unordered_map<size_t, nb::object>;

  // Null if it has been freed or overwritten.
  nb::object tensor(size_t kept, Unpacked& unpacked) const;

  // Whether it is a copy of an input, which nobody can have overwritten.
  bool is_copy(size_t kept) const { return kept_[kept].is_copy; }

  // A tensor with the place in autograd's graph that an input had. Null if it has none, or no replay needs it.
  const nb::object& history_of(size_t input) const { return histories_[input]; }

  // Raises what eager would if it ran these steps.
  void check(const IndexSet& steps, const IndexSet& stale) const;

  // The saved values that a variant takes, null where it does not read one. Some may be a loan's tokens.
  Tensors arguments(const Derivative::Variant& variant, Unpacked& unpacked) const;

  void spend(const IndexSet& steps, Unpacked& unpacked);

  std::unordered_map<int64_t, std::weak_ptr<BackwardTask>> tasks;  // By autograd's number for each.

 private:
  struct Kept {
    nb::object tensor;  // Or what holds it, if it is packed or lent.
    int64_t version = 0;
    bool is_packed = false;
    nb::object counter;  // Has the version of a packed input that eager's hooks would not have been given.
    bool is_copy = false;
  };

  void keep(const Derivative::Kept& plan, nb::object tensor, bool has_hooks);
  bool is_stale(const Kept& kept) const;
  std::vector<size_t> steps_left() const;
  void free_unneeded();

  std::shared_ptr<Derivative> derivative_;
  const std::vector<NodePlan>& plans_;
  std::vector<AutogradNode*> nodes_;
  Numbers numbers_;
  std::vector<Kept> kept_;
  Tensors histories_;
  IndexSet spent_;
  const std::vector<SavedUse>* uses_ = nullptr;  // Set once some steps are spent while others can still run.
};

}  // namespace fulmen::driver

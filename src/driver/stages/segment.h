#pragma once

#include "driver/compile/compiled_trace.h"
#include "driver/stages/journal.h"

namespace fulmen::driver {

// A compiled trace, connected to the slots of a call. Results that are views are taken outside it, with PyTorch's own
// view ops, so that they alias and take part in autograd as in eager.
struct Segment {
  struct Input {
    Slot slot = 0;
    nb::object literal;  // Used in place of the slot, if not null.
  };
  // A place counts through the inputs, the trace's outputs and the views.
  struct View {
    size_t base_place;
    torch::PreparedCall take;
  };
  struct Result {
    Slot slot;
    size_t place;
  };

  std::shared_ptr<CompiledTrace> compiled;
  std::vector<Input> inputs;
  std::vector<size_t> written;      // Inputs.
  std::vector<size_t> unversioned;  // Those written only through `data`, which autograd does not notice.
  std::vector<size_t> spent;  // The trace's outputs that require a gradient, but whose history backward has freed.
  std::vector<View> views;
  std::vector<size_t> view_ports;  // The places of the views that the trace was told of.
  std::vector<Result> results;
  std::vector<nb::object> generators;
  nb::object hooks;  // As in `Backends`.
  bool in_inference_mode = false;

  // The trace assumes that what it writes overlaps no other input.
  bool accepts(const Slots& slots) const;

  bool has_effects() const { return !written.empty() || compiled->is_random() || compiled->communicates(); }
  int64_t written_bytes(const Slots& slots) const;

  Tensors arguments(const Slots& slots) const;
  void run(Slots& slots, const Numbers& numbers, const torch::Modes& modes) const;
};

// A call that PyTorch makes on real tensors between two segments, because it needs their values or their history.
class EagerCall {
 public:
  struct Effects {
    bool mutates = false;
    bool is_random = false;
    bool runs_backward = false;  // It adds to the gradients that are its first argument, and frees history.
    bool reshapes = false;       // The operand that it returns may have changed its shape or its dtype.
    bool writes_arrays = false;  // NumPy's, which may be from before the call.
  };

  // `slot_of` gives the slot of each tensor in the arguments.
  EagerCall(nb::handle function, nb::handle args, nb::handle kwargs, const std::function<Slot(nb::handle)>& slot_of,
            const torch::Modes& modes, Effects effects);

  // What the call did. Calls with one `key` can share the code that follows.
  struct Outcome {
    nb::object result;
    nb::object exception;
    std::string key;
    std::vector<nb::object> parts;  // The distinct tensors in `result`, and the other objects that `key` leaves open.
    std::vector<int> operands;      // For each of those, which operand it is, or -1.
  };
  Outcome run(const Slots& slots, const Numbers& numbers, const torch::Modes& current, Journal& journal) const;

  static Outcome outcome_of(nb::object result, const Tensors& operands);

  bool has_effects() const { return effects_.mutates || effects_.is_random || effects_.runs_backward; }
  std::string name() const;
  bool is_truth_test() const;
  nb::handle tested_tensor(const Slots& slots) const { return slots[operands_[0]]; }

  std::vector<Slot> referred_slots() const;  // Of the stand-ins among its arguments.

  std::vector<Slot> outside_tensors;  // Those that existed before the compiled call.

 private:
  nb::object function_;
  nb::object arguments_;  // (args, kwargs), with a placeholder for each tensor.
  std::vector<Slot> operands_;
  std::vector<Arg> numbers_;  // For each symbolic number in the arguments.
  torch::Modes modes_;
  Effects effects_;
};

}  // namespace fulmen::driver

#pragma once

#include <span>

#include "ir/builder.h"
#include "symbolic/assumptions.h"
#include "torch/api.h"

namespace fulmen::torch {

// What Python reads and builds traces through. On that side a tensor is a `Value`, or a real one, which is a constant.
class TraceEditor {
 public:
  // For a trace that is no longer being compiled. Its symbols show as their names.
  explicit TraceEditor(const Trace& source) : names_(source.without_ops()) {}

  // Lends an editor to a hook of the compilation in progress. `active` are the values that require a gradient.
  class Loan {
   public:
    Loan(const Trace& source, ValueSet active);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { editor_->assumptions_ = nullptr; }

    TraceEditor* operator->() const { return editor_.get(); }
    nb::object python() const;

   private:
    std::shared_ptr<TraceEditor> editor_;
  };

  nb::object to_python(const Arg& arg) const;
  nb::tuple to_python(const Args& args) const;  // (args, kwargs)
  bool requires_grad(const Value& value) const { return active_.contains(value); }
  Value new_value(nb::handle sizes, nb::handle strides, nb::handle dtype, nb::handle device, bool requires_grad);

  // The ops of a call and what it returned. They take the line and the gradient mode of `origin`, if there is one.
  struct Recording {
    std::vector<OpRef> ops;
    nb::object result;
  };
  Recording record(nb::handle function, nb::handle args, nb::handle kwargs, const Op* origin);

  // One line of an edited trace. If only its tensors differ from `origin`'s, `operands` lists them.
  struct Line {
    OpRef origin;
    nb::object operands;
    nb::object function, args, kwargs;
    std::vector<nb::object> outputs;  // A value or None for each leaf of the result.
  };

  // Ops whose operands have changed in type are recorded again, so later ops follow such a change.
  Trace assemble(Values inputs, std::span<const Line> lines, nb::handle outputs);

  // `value` laid out like `original`, and without a gradient if that was computed under no_grad.
  Value fit(Builder& b, const Value& value, const Value& original);

 private:
  class Assembly;

  bool is_live() const { return assumptions_ != nullptr && assumptions_ == Assumptions::current(); }
  Value operand(Builder& b, nb::handle leaf);
  void note_frozen(const std::vector<OpRef>& ops);

  Trace names_;
  Assumptions* assumptions_ = nullptr;
  ValueSet active_;
  ValueSet frozen_;  // Computed under no_grad.
};

// Whether one may stand for the other, once it has the same layout. Guards that the sizes are equal.
bool is_alike(const Value& a, const Value& b);

}  // namespace fulmen::torch

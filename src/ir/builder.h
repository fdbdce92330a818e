#pragma once

#include "ir/trace.h"

namespace fulmen {

// Appends ops to a trace.
class Builder {
 public:
  explicit Builder(Trace& trace) : trace_(trace), scope_(&trace.ops) {}

  // Applies the record's shape rule or decomposition. Nothing is appended if that throws.
  Values emit(const OpInfo& info, Args args);
  Value emit_one(const OpInfo& info, Args args) { return emit(info, std::move(args))[0]; }

  // Takes on the line, gradient mode and region of the op being replaced.
  Builder& at(const Op& op);

  // An op with the current line and gradient mode, still to be given results and appended.
  Op draft(const OpInfo& info, Args args) const;
  void append(OpRef op) { scope_->push_back(std::move(op)); }
  void append(Op op) { append(std::make_shared<const Op>(std::move(op))); }

  // The ops that `build` appends, kept out of the trace.
  std::vector<OpRef> collect(const std::function<void()>& build);

  Value new_value(TensorType type);

  // An empty trace whose new values can join this one.
  Trace scratch_trace() const { return {.next_name = trace_.next_name}; }

  SourceLine line;
  bool no_grad = false;
  int checkpoint = 0;
  DType default_dtype = DType::kF32;

 private:
  Trace& trace_;
  std::vector<OpRef>* scope_;
};

// Builds one trace from another, op by op.
class Rewriter {
 public:
  explicit Rewriter(const Trace& source) : trace_(source.without_ops()), builder_(trace_) {}

  Builder& at(const Op& op) { return builder_.at(op); }

  // What stands for `value` in the new trace.
  const Value& lookup(const Value& value) const;
  Args lookup(const Args& args) const;

  // Later uses of `value` get `replacement`, which has the same sizes, type and layout.
  void replace(const Value& value, const Value& replacement);

  // Carries an op over with its arguments looked up. Its results stay the same values.
  void keep(const OpRef& op) { builder_.append(rebound(op)); }
  OpRef rebound(const OpRef& op) const;

  Trace finish();

 private:
  Trace trace_;
  Builder builder_;
  ValueMap<Value> replacements_;
};

}  // namespace fulmen

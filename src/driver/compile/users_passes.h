#pragma once

#include "driver/compile/compiled_trace.h"

namespace fulmen::driver {

// Users' transforms and executors see a segment first, while ops such as `matmul` are still whole.
class UsersPasses {
 public:
  static bool is_needed(const Backends& backends);

  // What the hooks are told besides the trace.
  struct Context {
    std::string prologue, epilogue;  // Only the last segment has an epilogue.
    nb::list example_inputs;
    nb::list literals;  // The positions of the inputs that never change.
  };

  UsersPasses(const Trace& acquired, ValueSet inputs_requiring_grad, const Backends& backends, Context context);

  // Takes the place of the acquired trace. Its further inputs are `constants`.
  const Trace& result() const { return log_.last(); }
  const std::vector<PassLog::Entry>& traces() const { return log_.traces(); }
  const Tensors& constants() const { return constants_; }

 private:
  Trace with_constants_as_inputs(const Trace& trace);

  PassLog log_;
  ValueSet active_inputs_;
  Context context_;
  Tensors constants_;
};

}  // namespace fulmen::driver

#pragma once

#include "executors/executor.h"
#include "torch/api.h"

// Ops that call a user's Python object, which is their first argument.
namespace fulmen::torch {

// Gives a tensor that the trace keeps alive.
extern const OpInfo kConstant;
Value emit_constant(Builder& b, nb::handle tensor);

// An operator from `register_operator`. Gives what its meta function returned, with values for the tensors.
nb::object emit_users_operator(Builder& b, nb::handle symbol, const Args& args, const ValueSet& active);

// From a `fulmen.extend.Executor` that a user has given implementations.
Executor users_executor(nb::handle executor);

// A pass written in Python. `hook(editor, trace, *extras)` gives a trace, which must have the same signature.
struct UsersPass {
  static UsersPass from(nb::handle named_hook);  // (name, hook)

  // `saved_count` saved values may change their types: the last outputs of forward, or the first inputs of backward.
  Trace operator()(const Trace& trace, const ValueSet& active, nb::handle extras, bool keeps_types,
                   size_t saved_count = 0) const;

  std::string name;
  Foreign hook;
};

}  // namespace fulmen::torch

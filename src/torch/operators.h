#pragma once

#include "ir/op.h"
#include "torch/api.h"

namespace fulmen::torch {

// What the recorder needs to know about one overload of a PyTorch operator.
struct Operator {
  nb::object facts;  // `fulmen._ops.operators.Facts`, for what is rarely asked.
  std::string target;
  nb::object decomposition;           // Or None.
  nb::object symbolic_decomposition;  // Or None. It comes first if a size is symbolic.
  nb::object settings;                // The getters of the back-end settings that decide how it is recorded.
  bool mutates = false;
  bool may_alias = false;
  bool may_be_random = false;
  bool is_elementwise = false;
  bool changes_metadata = false;
  bool must_run_eagerly = false;
  bool reads_values = false;
  bool has_unknown_sizes = false;  // They may depend on values.
  bool leaves_memory_unset = false;
  bool draws_by_alignment = false;  // On a GPU, its random numbers depend on the address of its operand.
  bool returns_list = false;
  bool returns_tuple = false;

  const OpInfo* known = nullptr;
  const OpInfo* known_out_of_place = nullptr;  // `add` for `add_`.
  const OpInfo* composite = nullptr;           // For when ops are recorded beneath it.

  // The record under which PyTorch runs it. One that mutates is run on copies, which come first in its results.
  const OpInfo& opaque(bool is_random) const { return *opaque_[static_cast<int>(is_random)]; }

  static const Operator& of(nb::handle overload);

 private:
  const OpInfo* opaque_[2] = {};
};

// Whether PyTorch may raise on the values of an opaque op's operands.
bool checks_values(const OpInfo& info);

// The Python function that runs an op other than a fusion.
nb::handle function_of(const OpInfo& info);

// A record for a library op that calls `function`.
const OpInfo& define_call(OpInfo info, nb::handle function);

}  // namespace fulmen::torch

#pragma once

#include "ir/builder.h"

namespace fulmen {

// Something that can run ops. Earlier executors in a list win, and PyTorch runs what none of them claims.
struct Executor {
  std::string name;

  // An operator executor: emits ops that compute the results of `op` and returns them, or gives nothing.
  // `active` holds the values that require a gradient.
  std::function<std::optional<Values>(Builder&, const Op& op, const ValueSet& active)> implement;

  // A fusion executor: generates kernels for the primitives on devices of this kind.
  std::optional<Device::Kind> fuses;
  std::function<bool()> is_available;  // Asked only when there is something to fuse.

  bool is_users = false;

  // A user's pass over the traces that are about to run.
  std::function<Trace(const Trace&, std::optional<size_t> saved_count)> pass;
  bool follows_fusion = false;
};

using Executors = std::vector<Executor>;

bool is_fused(const Executors& executors, Device device);

// Offers each op to the operator executors, and then the ops in its body. Takes a trace without mutation.
Trace claim_operators(const Trace& trace, const Executors& executors, const ValueSet& active);

}  // namespace fulmen

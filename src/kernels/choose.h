#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

struct Choice {
  const Template* winner = nullptr;  // Null for PyTorch.
  Candidate candidate;
  Selection selection;
};

// Asks those of `templates` that handle the op. A forced one wins if it can, and otherwise the fastest does.
Choice choose(Site& site, std::span<const Template* const> templates, const Options& options);

// The same for a pass that must know before there are launches. The op has no neighbours, and nothing can be built.
Selection choose_alone(const OpRef& op, const Options& options);

}  // namespace fulmen::kernels

#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

struct Choice {
  const Template* winner = nullptr;  // Null for PyTorch.
  Candidate candidate;
  Selection selection;
};

// Attached to an op that a pass has given to these templates, and that no library can run any more. They are forced.
struct Settled : Attachment {
  std::vector<std::string> templates;
  std::shared_ptr<const Attachment> earlier;  // What was attached to the op before.
};

// Asks those of `templates` that handle the op. A forced one wins if it can, and otherwise the fastest does.
Choice choose(Site& site, std::span<const Template* const> templates, const Options& options);

// The same for a pass that must know before there are launches. The op has no neighbours, and nothing can be built.
Selection choose_alone(const OpRef& op, const Options& options);

}  // namespace fulmen::kernels

#pragma once

#include "kernels/template.h"

namespace fulmen::fusion {

// Both hand ops to the templates that win them. The first does so only where the winner is made for small steps.
void select_for_small_steps(kernels::Launches& launches, const Trace& trace, const loops::Graph& graph,
                            const kernels::Options& options);
void select_templates(kernels::Launches& launches, const Trace& trace, const loops::Graph& graph,
                      const kernels::Options& options);

}  // namespace fulmen::fusion

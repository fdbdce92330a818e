#pragma once

#include <optional>

#include "passes/memory/remat.h"

namespace fulmen {

// Like `choose_saved_values`, with the bytes of what is saved, inputs aside, held to `budget`: a fraction of the usual
// if it is at most 1, and otherwise a number of bytes. It saves more where saving less would raise the peak.
Values choose_saved_values_within(const JointTrace& joint, const ValueSet& copied, const ValueSet& kept,
                                  std::optional<double> budget);

}  // namespace fulmen

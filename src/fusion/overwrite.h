#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// Has pointwise kernels store the new contents of inputs straight into them, and drops those of the final `writes`.
//
// Such kernels move to the end, and are final: nothing that may fail comes after the first. Only a gradient is
// accumulated where it is computed, since eager too would have done that by then.
void overwrite_inputs(kernels::Launches& launches, kernels::Launches& writes, const Trace& trace);

}  // namespace fulmen::fusion

#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// The kernels of a trace and the ops between them, in an order in which they can run.
kernels::Launches list_launches(const Trace& trace, const loops::Graph& graph);

// Gives a kernel a last argument that no instruction reads, for a result to be written into.
void add_unread_argument(kernels::Launch& launch, const Value& destination);

}  // namespace fulmen::fusion

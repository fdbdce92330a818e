#pragma once

#include "ir/trace.h"

namespace fulmen {

// Joins collectives into buckets, starts each as early as memory allows, and waits for it only where it is needed.
// The order of the starts depends on no activation's size, so it is the same on every rank. Takes a flat trace.
Trace schedule_collectives(const Trace& trace);

}  // namespace fulmen

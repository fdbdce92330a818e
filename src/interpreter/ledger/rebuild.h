#pragma once

#include "interpreter/lazy_fstrings.h"
#include "interpreter/ledger/epilogue.h"

namespace fulmen::interpreter {

// The epilogue that repeats the ledger's effects and gives `result`. Throws Unsupported if an object made during
// the trace outlives it and cannot be made again. If the call `goes_on`, a generator that has started can.
Epilogue build_epilogue(Ledger& ledger, TensorTracer& tracer, const LazyFStrings& fstrings, nb::handle result,
                        bool goes_on);

}  // namespace fulmen::interpreter

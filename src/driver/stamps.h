#pragma once

#include "driver/settling/misses.h"
#include "driver/stages/call.h"

// What a real instruction gives is likely to differ each time. A number can turn symbolic, but a text, a date or a new
// object of a C class cannot. A guard on such a *stamp* would compile the next piece again at each call.
namespace fulmen::driver {

// After a real instruction in that frame.
void note_stamp(const interpreter::Frame& frame, std::vector<nb::object>& stamps);

// Before a piece is traced: whatever reads one of them is to run for real.
void leave_stamps_unguarded(const Call& call, Misses& misses);

// After a real instruction that stands in for a guard which kept failing. If it has given a sequence or an iterator,
// that is *ragged*: whatever depends on its length runs for real too.
void note_ragged(const interpreter::Frame& frame, std::vector<nb::object>& ragged);

}  // namespace fulmen::driver

#pragma once

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// What eager would print as a tensor's `grad_fn`: empty for a leaf, and None if that is not known.
nb::object grad_fn_name(Segmenter& segmenter, nb::handle proxy);

}  // namespace fulmen::driver

#pragma once

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// `proxy.storage_offset()` without a cut, or null. Wrappers ask for that of each tensor that they wrap.
nb::object storage_offset(Segmenter& segmenter, nb::handle proxy);

}  // namespace fulmen::driver

#pragma once

#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

// Carries out a request of `fulmen._capture.function_transforms`, which documents each by its name.
// The function under a transform is recorded as usual, and a pass then replaces its ops.
nb::object transform_function(Segmenter& segmenter, const std::string& request, nb::handle args);

}  // namespace fulmen::driver

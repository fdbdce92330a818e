#pragma once

#include "ir/op.h"

namespace fulmen::ops {

// The record of one of Fulmen's own operators, such as `fulmen::scaled_product`, or null.
// `python/fulmen/_precision/operators.py` declares them, and says what each computes.
const OpInfo* find_precision_op(std::string_view target);

}  // namespace fulmen::ops

#pragma once

#include "ir/op.h"

namespace fulmen::ops {

// The record of an ATen operator, such as `aten::add.Tensor`, or null if the operator is opaque.
const OpInfo* find_known(std::string_view target);

// The record of an operator that is certainly known, such as `mm`.
const OpInfo& aten(std::string_view name);

std::vector<std::string> known_targets();

// For an operator whose kernel in this version of torch gives other values than Fulmen's would.
void leave_to_pytorch(const std::string& target);
bool is_left_to_pytorch(std::string_view target);

// Whether `clamp` passes a gradient to an element that equals a bound. Versions of torch differ.
void set_clamp_gradient_at_bounds(bool passes);

}  // namespace fulmen::ops

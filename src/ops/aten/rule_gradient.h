#pragma once

#include "ops/aten/registry.h"

namespace fulmen::ops {

// The gradient of a known op's first argument, by that op's own derivative rule.
inline Value gradient_by_rule(Builder& b, std::string_view name, const Args& args, const Value& cotangent) {
  Op forward = b.draft(aten(name), args);
  forward.results = b.emit(*forward.info, args);
  Value found;
  Backward step{.builder = b,
                .op = forward,
                .cotangents = {cotangent},
                .wants = [&](const Value& operand) { return operand == args[0].tensor(); },
                .accumulate = [&](const Value& /*operand*/, const Value& gradient) { found = gradient; }};
  forward.info->derivative(step);
  return found;
}

}  // namespace fulmen::ops

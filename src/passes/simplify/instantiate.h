#pragma once

#include "ir/builder.h"

namespace fulmen {

// Appends a copy of a trace that uses nothing but its inputs, on other values, and gives its outputs.
// `numbers` has what stands for each of its symbols, by index. The operands have the sizes that follow from that.
Values instantiate(Builder& b, const Trace& trace, const Values& operands,
                   const std::unordered_map<int, Expr>& numbers);

}  // namespace fulmen

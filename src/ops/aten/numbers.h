#pragma once

#include "ops/tensor.h"

// Questions and arithmetic for the numbers that ops take, which may change from call to call.
// A number is pinned only where it is at or near the edge that a question is about.
namespace fulmen::ops {

bool equals(const Arg& number, double value);
bool is_positive(const Arg& number);

// Whether a number lies strictly between `-bound` and `bound`.
bool is_within(const Arg& number, double bound);

// kSub, kMul or kDiv of two numbers, in double precision. The result is an operand to use with `like`.
Arg arithmetic(const Term& like, const OpInfo& prim, const Arg& left, const Arg& right);

}  // namespace fulmen::ops

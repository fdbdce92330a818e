#pragma once

#include "ir/builder.h"

// The primitives. They do not broadcast or promote, and their dimensions are never negative.
// A result that is not a view is dense, and is stored with the strides of its type.
namespace fulmen::prims {

// Elementwise. Tensor operands have one shape and dtype; all but one may be numbers instead, which are
// converted to the math type. The result is computed in the math type and rounded to its own dtype.
// Integers wrap, and bool results are `value != 0`.
extern const OpInfo kNeg, kAbs, kSign, kBitwiseNot, kFloor, kCeil, kTrunc, kRound;
extern const OpInfo kExp, kExp2, kExpm1, kLog, kLog2, kLog10, kLog1p, kSqrt, kRsqrt, kErf, kErfc;
extern const OpInfo kSin, kCos, kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kTanh, kAsinh, kAcosh, kAtanh;
extern const OpInfo kAdd, kSub, kMul, kDiv, kFmod, kPow, kAtan2, kCopysign, kMaximum, kMinimum;
extern const OpInfo kBitwiseAnd, kBitwiseOr, kBitwiseXor;
extern const OpInfo kEq, kNe, kLt, kLe, kGt, kGe;  // Give bool.
extern const OpInfo kWhere;                        // (condition, a, b); a or b is a tensor.
extern const OpInfo kConvert;                      // (x, dtype)
extern const OpInfo kCopy;                         // (x, strides)

// Elementwise, of float32 on CUDA: forms without branches, whose error is hidden by rounding to a half type.
extern const OpInfo kRoughSigmoid, kRoughErfPlusOne;

// (index, size, error): elementwise, int64. An index outside [0, size) gives 0 and fails the call: on the CPU with
// the Python exception that `error` names, "IndexError" or "RuntimeError", and on CUDA with a device assertion.
extern const OpInfo kCheckIndex;

// Views.
extern const OpInfo kReshape;  // (x, sizes), where the strides allow it.
extern const OpInfo kPermute;  // (x, dims)
extern const OpInfo kExpand;   // (x, sizes), of the same rank.
extern const OpInfo kSlice;    // (x, dim, start, length, step)
extern const OpInfo kDetach;   // (x), or (x, True) for `x.data`, whose writes autograd does not notice.

// Movement.
extern const OpInfo kFull;         // (sizes, number, dtype, device)
extern const OpInfo kIota;         // (length, device): 0, 1, ... as int64.
extern const OpInfo kCat;          // (tensors, dim); a part may be empty only if its size was symbolic.
extern const OpInfo kUpdateSlice;  // (base, source, dim, start, step): base with that slice replaced by source.
extern const OpInfo kGather;       // (x, dim, index): int64 indices, known to be in range; other sizes are equal.

// Reductions: (x, dims), with dims ascending and removed from the result, which is contiguous and of x's dtype.
// That is never a half type. Over no elements they give their identity, such as -inf for kAmax.
extern const OpInfo kSum, kProd, kAmax, kAmin;

// (destination, source), of one shape and dtype, with no result. The only way in which an acquired trace mutates.
extern const OpInfo kWrite;

// (base, source, strides, offset): base, with source in the part of it that `as_strided` selects. Only base gets a
// gradient. kWriteView does the same in place.
extern const OpInfo kUpdateView, kWriteView;

// (x, tensors): x itself, once those tensors are in memory. It orders an in-place update after the readers of x.
extern const OpInfo kAfter;

// (old, new): the value of `new` with the gradient going to `old`, as after a write under no_grad. Elementwise.
extern const OpInfo kOverwrite;

// How many elements after its operand's first one a view starts.
Expr view_offset(const Op& view);

}  // namespace fulmen::prims

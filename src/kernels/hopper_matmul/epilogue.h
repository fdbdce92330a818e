#pragma once

#include <optional>

#include "kernels/hopper_matmul/tiling.h"

// The epilogues of the Hopper matmul: pointwise programs, and those that also reduce the columns of `kSummedRows` rows.
namespace fulmen::kernels {

// An epilogue works on vectors of this many elements.
inline constexpr int64_t kEpilogueLanes = 8;

// A warp finishes this many rows at a time.
inline constexpr int64_t kSummedRows = 16;

// Where such a program finds the current element of a matrix with `n` columns, and that of a vector with one for each.
struct EpilogueIndices {
  Expr element, column;

  EpilogueIndices(const loops::Program& program, const Expr& n);
};

// Besides an element of the result, an epilogue may read one more, its partner.
struct Epilogue {
  enum Partner : uint8_t {
    kNone,
    kOtherResult,  // The same element of a sibling's, as in a gate.
    kOtherHalf,    // The same element in the second half of the columns.
    kMirrored,     // The one whose column differs in the bit `mirror`, as in a rotary embedding.
  };

  loops::Program program;  // The launch's, rewritten so that it reads each of the two from a buffer of its own.
  int own_buffer = loops::kNone, partner_buffer = loops::kNone;
  Partner partner = kNone;
  int64_t mirror = 0;
  EpilogueCost cost;

  bool sums_rows() const { return program.reduced != 1; }
  bool has_two_weights() const { return partner == kOtherResult || partner == kOtherHalf; }
};

// The launch as the epilogue of a result with `n` columns, and of `sibling` if that is given. None if it reads them in
// another way, has accesses that are not vectors, or may fail.
std::optional<Epilogue> fit_epilogue(const Launch& launch, const Value& result, int64_t n, const Value& sibling = {});

}  // namespace fulmen::kernels

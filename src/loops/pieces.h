#pragma once

#include "loops/domain.h"

namespace fulmen::loops {

// `pieces(x, dims, outer, inner, padding)` lays the elements along `dims` end to end, pads them, and cuts them into
// two dimensions of these sizes, which take the place of the last of `dims`. It lets a reduction of any length split.
extern const OpInfo kPieces;

// Sets the index into `x` for one into the result, and gives the position along `dims`, which may be in the padding.
Expr index_behind_pieces(const Op& pieces, const Index& index, Index& source_index);

// The inverse.
Index index_in_pieces(const Op& pieces, const Index& source_index);

}  // namespace fulmen::loops

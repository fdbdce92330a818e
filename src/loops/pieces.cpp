#include "loops/pieces.h"

#include <algorithm>

namespace fulmen::loops {
namespace {

// Sizes or an index, with `dims` replaced.
Shape replaced(const Shape& entries, const Dims& dims, const Expr& outer, const Expr& inner) {
  Shape result;
  for (int dim = 0; dim < std::ssize(entries); ++dim) {
    if (dim == dims.back()) result.insert(result.end(), {outer, inner});
    if (std::ranges::count(dims, dim) == 0) result.push_back(entries[dim]);
  }
  return result;
}

std::vector<TensorType> pieces_type(const Args& args) {
  const Value& x = args[0].tensor();
  return {contiguous_type(x.dtype(), x.device(),
                          replaced(x.sizes(), args[1].dims(), args[2].as<Expr>(), args[3].as<Expr>()))};
}

}  // namespace

const OpInfo kPieces = {.module = "prims", .name = "pieces", .family = Family::kMovement, .shape = pieces_type};

Expr index_behind_pieces(const Op& pieces, const Index& index, Index& source_index) {
  Dims dims = pieces.args[1].dims();
  int outer = dims.back() + 1 - static_cast<int>(dims.size());
  Expr position = index[outer] * pieces.args[3].as<Expr>() + index[outer + 1];
  source_index = index;
  source_index.erase(source_index.begin() + outer, source_index.begin() + outer + 2);
  for (int dim : dims) source_index.insert(source_index.begin() + dim, 0);
  unflatten(position, pieces.args[0].tensor().sizes(), dims, source_index);
  return position;
}

Index index_in_pieces(const Op& pieces, const Index& source_index) {
  Dims dims = pieces.args[1].dims();
  Expr position = flatten(source_index, pieces.args[0].tensor().sizes(), dims);
  const auto& inner = pieces.args[3].as<Expr>();
  return replaced(source_index, dims, floor_div(position, inner), floor_mod(position, inner));
}

}  // namespace fulmen::loops

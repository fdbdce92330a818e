#include "loops/scatters.h"

namespace fulmen::loops {
namespace {

std::vector<TensorType> base_type(const Args& args) { return {args[0].tensor().type()}; }

std::vector<TensorType> segments_type(const Args& args) {
  const Value& source = args[0].tensor();
  Shape sizes = source.sizes();
  sizes[args[1].integer()] = args[2].tensor().size(0);
  return {contiguous_type(source.dtype(), source.device(), sizes)};
}

std::vector<TensorType> sorted_types(const Args& args) {
  const Value& indices = args[0].tensor();
  return {contiguous_type(DType::kI32, indices.device(), indices.sizes()),
          contiguous_type(DType::kI64, indices.device(), indices.sizes()),
          contiguous_type(DType::kI64, indices.device(), {args[1].as<Expr>() + 1})};
}

}  // namespace

const OpInfo kScatterInto = {
    .module = "prims", .name = "scatter_into", .family = Family::kMovement, .shape = base_type};
const OpInfo kReduceSegments = {
    .module = "prims", .name = "reduce_segments", .family = Family::kMovement, .shape = segments_type};
const OpInfo kSortLookups = {.module = "prims", .name = "sort_lookups", .shape = sorted_types};

}  // namespace fulmen::loops

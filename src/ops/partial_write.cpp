#include "ops/partial_write.h"

#include <algorithm>
#include <array>

#include "ops/prims.h"

namespace fulmen {

std::optional<TensorPart> part_shown(const std::vector<OpRef>& path, const Value& view) {
  TensorPart part{view.sizes(), view.strides(), 0};
  for (int dim = 0; dim < view.rank(); ++dim) {
    if (part.sizes[dim] == 1) part.strides[dim] = 0;
  }
  for (const OpRef& op : path) {
    if (!op->is(Family::kView)) return std::nullopt;
    part.offset = part.offset + prims::view_offset(*op);
  }
  return part;
}

TensorPart part_written(const Op& update) {
  return {update.args[1].tensor().sizes(), update.args[2].shape(), update.args[3].as<Expr>()};
}

size_t selector_count(std::string_view target) {
  constexpr std::array kByOne = {"aten::index_put_", "aten::_index_put_impl_", "aten::put_", "aten::masked_fill_",
                                 "aten::masked_scatter_"};
  constexpr std::array kAlongDimension = {"aten::index_add_",     "aten::index_copy_", "aten::index_fill_",
                                          "aten::index_reduce_",  "aten::scatter_",    "aten::scatter_add_",
                                          "aten::scatter_reduce_"};
  std::string_view name = target.substr(0, target.find('.'));
  if (std::ranges::count(kByOne, name) > 0) return 1;
  return std::ranges::count(kAlongDimension, name) > 0 ? 2 : 0;
}

}  // namespace fulmen

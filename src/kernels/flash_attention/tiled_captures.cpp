#include "kernels/flash_attention/tiled_captures.h"

#include <algorithm>

#include "loops/guess.h"
#include "loops/program.h"

namespace fulmen::kernels::flash {
namespace {

constexpr int64_t kGroup = 16;
constexpr int64_t kLeastReuse = 4;

// Where an element is read at the query and the key themselves, and at other indices that follow from neither.
std::optional<std::pair<int, int>> dims_of(const Op& element, const Trace& trace, std::span<const Value> axes) {
  ValueSet varying(axes.begin(), axes.end());
  for (const OpRef& op : trace.ops) {
    if (std::ranges::any_of(op->args.tensors(), [&](const Value& x) { return varying.contains(x); }))
      varying.insert(op->result());
  }
  const auto& indices = element.args[1].children();
  auto dim_of = [&](const Value& axis) {
    return static_cast<int>(std::ranges::find(indices, Arg(axis)) - indices.begin());
  };
  auto varies = [&](const Arg& index) { return index.is_tensor() && varying.contains(index.tensor()); };
  std::pair dims(dim_of(axes[0]), dim_of(axes[1]));
  if (std::max(dims.first, dims.second) == std::ssize(indices) || std::ranges::count_if(indices, varies) != 2)
    return std::nullopt;
  return dims;
}

}  // namespace

Dims TiledCapture::outer_dims() const {
  Dims dims = all_dims(tensor.rank());
  std::erase_if(dims, [&](int dim) { return dim == query_dim || dim == key_dim; });
  return dims;
}

Value TiledCapture::copy(Builder& b, bool is_by_keys) const {
  Dims order = outer_dims();
  auto outer = static_cast<int>(order.size());
  order.insert(order.end(), {is_by_keys ? key_dim : query_dim, is_by_keys ? query_dim : key_dim});
  Value x = ops::permute(b, tensor, order);
  for (int dim : {outer, outer + 1}) x = ops::pad(b, x, dim, 0, loops::divide_up(x.size(dim), kGroup) * kGroup);
  Shape sizes(x.sizes().begin(), x.sizes().begin() + outer);
  Shape digits = sizes;
  digits.insert(digits.end(), {floor_div(x.size(outer), kGroup), 2, 8, floor_div(x.size(outer + 1), kGroup), 2, 4, 2});
  sizes.insert(sizes.end(), {digits[outer], digits[outer + 3], kGroup * kGroup});
  // The groups, then the lane, and then the thread's eight scores.
  order = all_dims(outer);
  for (int digit : {0, 3, 2, 5, 4, 1, 6}) order.push_back(outer + digit);
  x = ops::permute(b, ops::reshape(b, x, digits), order);
  return ops::reshape(b, ops::copy(b, x, contiguous_strides(x.sizes())), sizes);
}

std::vector<TiledCapture> tiled_captures(const Subtrace& function, const Shape& score_sizes) {
  const auto& [trace, parameters, source] = *function.function;
  std::vector<TiledCapture> found;
  for (size_t capture = 0; capture < function.captures.size(); ++capture) {
    Value tensor = function.captures[capture].is_tensor() ? function.captures[capture].tensor() : Value();
    if (!tensor || is_symbolic(tensor.type()) ||
        kLeastReuse * tensor.numel().value() > loops::guess(product(score_sizes)))
      continue;
    std::vector<std::optional<std::pair<int, int>>> reads;
    for (const OpRef& op : trace.ops) {
      if (op->is(ops::kElement) && op->args[0] == Arg(trace.inputs[parameters + capture]))
        reads.push_back(dims_of(*op, trace, std::span(trace.inputs).subspan(parameters - 2, 2)));
    }
    if (reads.empty() || std::ranges::count(reads, reads[0]) != std::ssize(reads)) continue;
    if (const auto& dims = reads[0]; dims && tensor.strides()[dims->first] != 0 && tensor.strides()[dims->second] != 0)
      found.push_back({tensor, dims->first, dims->second});
  }
  return found;
}

}  // namespace fulmen::kernels::flash

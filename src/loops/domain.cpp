#include "loops/domain.h"

#include <algorithm>

#include "loops/guess.h"
#include "loops/program.h"
#include "loops/scatters.h"

namespace fulmen::loops {
namespace {

Dims without(const Dims& dims, const Dims& removed) {
  Dims rest = dims;
  std::erase_if(rest, [&](int dim) { return std::ranges::count(removed, dim) != 0; });
  return rest;
}

}  // namespace

Expr flatten(const Index& index, const Shape& sizes, const Dims& order) {
  Expr position = 0;
  for (int dim : order) position = position * sizes[dim] + index[dim];
  return position;
}

void unflatten(Expr position, const Shape& sizes, const Dims& order, Index& index) {
  auto outermost = std::ranges::find_if(order, [&](int dim) { return sizes[dim] != 1; });
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    const Expr& size = sizes[*dim];
    if (size == 1 || *dim == *outermost) {
      index[*dim] = size == 1 ? Expr(0) : position;
      continue;
    }
    index[*dim] = floor_mod(position, size);
    position = floor_div(position, size);
  }
}

Index reshape_index(const Index& index, const Shape& sizes, const Shape& source_sizes) {
  Index source(source_sizes.size());
  // Runs of dimensions with equal products are independent of each other.
  size_t next_source = 0;
  for (size_t next = 0; next < sizes.size();) {
    Expr count = sizes[next];
    Expr position = count == 1 ? Expr(0) : index[next];
    ++next;
    Dims run;
    // A wrong guess only makes a run longer than it need be.
    for (Expr covered = 1; covered != count && (next < sizes.size() || next_source < source.size());) {
      if (next == sizes.size() || (next_source < source.size() && guess(covered) <= guess(count))) {
        run.push_back(static_cast<int>(next_source));
        covered = covered * source_sizes[next_source++];
        continue;
      }
      if (sizes[next] != 1) position = position * sizes[next] + index[next];
      count = count * sizes[next++];
    }
    unflatten(position, source_sizes, run, source);
  }
  return source;
}

Domain::Domain(const Graph& graph, int leader)
    : graph_(graph), leader_(leader), row_type_(graph[leader].value.type()), element_type_(row_type_), reduced_(1) {
  const Op& op = *graph[leader].op;
  Dims reduced_dims;
  if (graph.reduces(leader)) {
    element_type_ = op.args[0].tensor().type();
    reduced_dims = op.args[1].dims();
    rows_are_contiguous_ = reduces_innermost(op);
  } else if (graph.scans(leader) || op.is(kScatterInto)) {
    auto dim = static_cast<int>(op.args[1].integer());
    if (op.is(kScatterInto)) element_type_.sizes = op.args[3].tensor().sizes();
    // Only the elements of one row of a scatter can collide, so a CPU's threads share out rows and need no atomics.
    if (graph.scans(leader) || (!row_type_.device.is_cuda() && element_type_.sizes[dim] != 1)) {
      reduced_dims = {dim};
      rows_are_contiguous_ = innermost_dim(Value("", element_type_)) == dim;
    }
    Shape sizes = element_type_.sizes;
    if (!reduced_dims.empty()) sizes.erase(sizes.begin() + dim);
    row_type_ = contiguous_type(row_type_.dtype, row_type_.device, sizes);
  }
  const Shape& sizes = element_type_.sizes;
  kept_ = row_type_.numel();
  for (int dim : reduced_dims) reduced_ = reduced_ * sizes[dim];
  Dims order = guess_order(element_type_);
  Dims kept_order = without(order, reduced_dims);
  element_.resize(sizes.size());
  if (kept_ == 0 || reduced_ == 0) return;
  unflatten(axis(kKeptAxis, kept_), sizes, kept_order, element_);
  unflatten(axis(kReducedAxis, reduced_), sizes, without(order, kept_order), element_);
  for (int dim : without(all_dims(element_type_.rank()), reduced_dims)) row_.push_back(element_[dim]);
}

Index Domain::operand_index(int reduction) const {
  if (reduction == leader_) return element_;
  const Node& operand = graph_[graph_[reduction].operands[0]];
  Dims kept_dims = without(all_dims(operand.value.rank()), graph_[reduction].op->args[1].dims());
  Index row = row_index(reduction);
  Index index(operand.sizes.size());
  for (size_t position = 0; position < kept_dims.size(); ++position) index[kept_dims[position]] = row[position];
  unflatten(axis(kReducedAxis, reduced_), operand.sizes, without(guess_order(operand.value.type()), kept_dims), index);
  return index;
}

Index Domain::follow(const TensorType& model, const Index& model_index, int node) const {
  const Node& to = graph_[node];
  if (model.sizes == to.sizes) return model_index;
  Index index(to.sizes.size());
  unflatten(flatten(model_index, model.sizes, guess_order(model)), to.sizes, guess_order(to.value.type()), index);
  return index;
}

}  // namespace fulmen::loops

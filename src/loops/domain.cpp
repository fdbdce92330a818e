#include "loops/domain.h"

#include <algorithm>

#include "loops/guess.h"
#include "loops/program.h"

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
    : graph_(graph),
      row_node_(leader),
      element_node_(graph.reduces(leader) ? graph[leader].operands[0] : leader),
      kept_(graph[leader].numel),
      reduced_(1) {
  const Node& element = graph[element_node_];
  Dims order = guess_order(element.value.type());
  Dims reduced_dims = graph.reduces(leader) ? graph[leader].op->args[1].dims() : Dims();
  for (int dim : reduced_dims) reduced_ = reduced_ * element.sizes[dim];
  Dims kept_order = without(order, reduced_dims);
  element_.resize(element.sizes.size());
  unflatten(axis(kKeptAxis, kept_), element.sizes, kept_order, element_);
  unflatten(axis(kReducedAxis, reduced_), element.sizes, without(order, kept_order), element_);
  for (int dim : without(all_dims(element.value.rank()), reduced_dims)) row_.push_back(element_[dim]);
}

Index Domain::operand_index(int reduction) const {
  if (reduction == row_node_) return element_;
  const Node& operand = graph_[graph_[reduction].operands[0]];
  Dims kept_dims = without(all_dims(operand.value.rank()), graph_[reduction].op->args[1].dims());
  Index row = row_index(reduction);
  Index index(operand.sizes.size());
  for (size_t position = 0; position < kept_dims.size(); ++position) index[kept_dims[position]] = row[position];
  unflatten(axis(kReducedAxis, reduced_), operand.sizes, without(guess_order(operand.value.type()), kept_dims), index);
  return index;
}

Index Domain::follow(int model, const Index& model_index, int node) const {
  const Node& from = graph_[model];
  const Node& to = graph_[node];
  if (from.sizes == to.sizes) return model_index;
  Index index(to.sizes.size());
  unflatten(flatten(model_index, from.sizes, guess_order(from.value.type())), to.sizes, guess_order(to.value.type()),
            index);
  return index;
}

}  // namespace fulmen::loops

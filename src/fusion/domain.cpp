#include "fusion/domain.h"

#include <algorithm>

#include "fusion/program.h"

namespace fulmen::fusion {
namespace {

Dims without(const Dims& dims, const Dims& removed) {
  Dims rest = dims;
  std::erase_if(rest, [&](int dim) { return std::ranges::count(removed, dim) != 0; });
  return rest;
}

}  // namespace

Expr flatten(const Index& index, const Sizes& sizes, const Dims& order) {
  Expr position = 0;
  for (int dim : order) position = position * sizes[dim] + index[dim];
  return position;
}

void unflatten(Expr position, const Sizes& sizes, const Dims& order, Index& index) {
  int64_t remaining = 1;
  for (int dim : order) remaining *= sizes[dim];
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    int64_t size = sizes[*dim];
    remaining /= size;
    if (size == 1 || remaining == 1) {
      index[*dim] = size == 1 ? Expr(0) : position;
      continue;
    }
    index[*dim] = floor_mod(position, size);
    position = floor_div(position, size);
  }
}

Index reshape_index(const Index& index, const Sizes& sizes, const Sizes& source_sizes) {
  Index source(source_sizes.size());
  // Runs of dimensions with equal products are independent of each other.
  size_t next_source = 0;
  for (size_t next = 0; next < sizes.size();) {
    int64_t count = sizes[next];
    Expr position = count == 1 ? Expr(0) : index[next];
    ++next;
    Dims run;
    for (int64_t covered = 1; covered != count;) {
      if (covered < count) {
        run.push_back(static_cast<int>(next_source));
        covered *= source_sizes[next_source++];
        continue;
      }
      if (sizes[next] != 1) position = position * sizes[next] + index[next];
      count *= sizes[next++];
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
      reduced_(graph[element_node_].numel / kept_) {
  const Node& element = graph[element_node_];
  Dims order = memory_order(element.value.type());
  Dims reduced_dims = graph.reduces(leader) ? graph[leader].op->args[1].dims() : Dims();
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
  unflatten(axis(kReducedAxis, reduced_), operand.sizes, without(memory_order(operand.value.type()), kept_dims), index);
  return index;
}

Index Domain::follow(int model, const Index& model_index, int node) const {
  const Node& from = graph_[model];
  const Node& to = graph_[node];
  if (from.sizes == to.sizes) return model_index;
  Index index(to.sizes.size());
  unflatten(flatten(model_index, from.sizes, memory_order(from.value.type())), to.sizes, memory_order(to.value.type()),
            index);
  return index;
}

}  // namespace fulmen::fusion

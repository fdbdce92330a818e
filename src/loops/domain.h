#pragma once

#include "loops/graph.h"

namespace fulmen::loops {

// One expression for each dimension of a value.
using Index = std::vector<Expr>;

// The position of an element when the dimensions in `order` are counted through, the last one fastest.
Expr flatten(const Index& index, const Shape& sizes, const Dims& order);

// The inverse. Sets the entries of `index` that `order` lists.
void unflatten(Expr position, const Shape& sizes, const Dims& order, Index& index);

// The same element of a tensor, before a reshape.
Index reshape_index(const Index& index, const Shape& sizes, const Shape& source_sizes);

// The loops of a kernel, taken from one of its members, and where the elements of other values fall in them.
// Any one-to-one placement is correct. These follow memory, which also lines a value up with its neighbours.
class Domain {
 public:
  // `leader` is a reduction, a scan or a scatter, or else the value whose elements are the kept axis.
  Domain(const Graph& graph, int leader);

  const Expr& kept() const { return kept_; }
  const Expr& reduced() const { return reduced_; }
  bool rows_are_contiguous() const { return rows_are_contiguous_; }

  // For a value with `kept` elements.
  Index row_index(int node) const { return follow(row_type_, row_, node); }

  // For a value with `kept * reduced` elements.
  Index element_index(int node) const { return follow(element_type_, element_, node); }

  // For the operand of a reduction whose result is at its row index.
  Index operand_index(int reduction) const;

  // For a value with as many elements as `model`, whose index is given.
  Index follow(const TensorType& model, const Index& model_index, int node) const;

 private:
  const Graph& graph_;
  int leader_;
  TensorType row_type_, element_type_;
  bool rows_are_contiguous_ = false;
  Expr kept_, reduced_;
  Index row_, element_;
};

}  // namespace fulmen::loops

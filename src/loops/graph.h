#pragma once

#include "ir/trace.h"

namespace fulmen::loops {

// Whether generated code can compute this primitive.
bool is_fusible(const Op& op);

// A value of the trace, with what fusion needs to know about it.
struct Node {
  Value value;
  OpRef op;                   // The fusible op that gives it. Null for inputs and for the results of other ops.
  std::vector<int> operands;  // The op's tensors.
  Shape sizes;
  Expr numel;
  int64_t likely_numel = 0;

  int root = 0;  // What it is a view of, or itself.
  Expr offset;   // From the first element of the root.

  bool is_input = false;
  bool is_pinned = false;  // Needed in memory whatever is fused.
  bool is_anchor = false;  // Computed by one kernel, and stored if another reads it. The rest are recomputed.

  std::vector<int> reads;    // The anchors and foreign values from which it is computed.
  std::vector<int> readers;  // The anchors that read it.

  bool is_stored() const { return op == nullptr || is_anchor; }
  bool is_view() const { return op != nullptr && op->is(Family::kView); }
  // Whether it is a temporary so much larger than this that its memory should not wait for it.
  bool dwarfs(int64_t elements) const;
  int64_t bytes() const { return likely_numel * item_size(value.dtype()); }
};

// The values of a trace in order of definition, with the choice of anchors made.
class Graph {
 public:
  Graph(const Trace& trace, const std::function<bool(Device)>& enabled);

  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  int find(const Value& value) const { return positions_.at(value); }

  // Whether the op is computed by kernels.
  bool owns(const Op& op) const { return op.results.size() == 1 && nodes_[find(op.result())].op != nullptr; }

  // Whether the node may combine two or more elements into each of its own.
  bool reduces(int node) const;

  // Whether it is a scan that may have two or more elements in a row.
  bool scans(int node) const;

 private:
  void add(const Value& value, const OpRef& op);
  void pin_unread_checks();
  void choose_anchors();
  void collect_reads(Node& node) const;
  void collect_readers();
  void anchor_tangled_values();

  std::vector<Node> nodes_;
  ValueMap<int> positions_;
};

// The time that an elementwise op takes, in additions.
int work_of(const OpInfo& op);

// The dimension along which the elements are closest in memory, or -1.
int innermost_dim(const Value& x);

// Whether the dimension along which a reduction's operand is densest is a reduced one.
bool reduces_innermost(const Op& reduction);

}  // namespace fulmen::loops

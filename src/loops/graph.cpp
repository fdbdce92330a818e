#include "loops/graph.h"

#include <algorithm>
#include <set>

#include "base/interruption.h"
#include "loops/guess.h"
#include "loops/lower.h"
#include "loops/scatters.h"
#include "ops/accumulation.h"

namespace fulmen::loops {
namespace {

constexpr int kCostlyWork = 12;

// A value with several users is stored once it takes this much work. That also keeps recomputation from compounding.
constexpr int kMaxRepeatedWork = 48;

// These bound the size of a kernel.
constexpr int kMaxInlinedWork = 256;
constexpr size_t kMaxInlinedReads = 12;

// A `cat` may gather more than that at once. Past this, its parts are stored.
constexpr int kMaxGatheredWork = 4 * kMaxInlinedWork;

constexpr int64_t kLeastLargeElements = 1 << 20;
constexpr int64_t kDwarfingRatio = 16;

constexpr int64_t kLeastElementsForPyTorch = 1 << 12;

// One block takes about as long over this many as PyTorch's scan, which spreads a single row over the whole GPU.
constexpr int64_t kLongestLoneScan = 1 << 15;

struct Usage {
  int users = 0;
  bool is_broadcast = false;
};

// What it takes to compute one element from stored values.
struct Effort {
  int work = 0;
  bool is_costly = false;
  bool transposes = false;
};

void sort_unique(std::vector<int>& items) {
  std::ranges::sort(items);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

// An elementwise op reads all its operands at one index, so one that is repeated is computed once.
std::vector<int> evaluated_operands(const Node& node) {
  std::vector<int> operands = node.operands;
  if (node.op->is(Family::kElementwise)) sort_unique(operands);
  return operands;
}

bool reads_whole_operand(const Op& op, size_t position) {
  if (op.is(prims::kSlice)) return false;
  return position != 0 || !(op.is(prims::kGather) || op.is(prims::kUpdateSlice) || op.is(prims::kOverwrite));
}

bool reads_transposed(const Node& node, const Node& operand, const Node& root) {
  return !node.is_view() && operand.sizes.size() == node.sizes.size() && 2 * root.likely_numel > node.likely_numel &&
         innermost_dim(operand.value) != innermost_dim(node.value);
}

bool is_faster_in_pytorch(const Op& op) {
  const Value& result = op.result();
  if (op.is(prims::kPrefixScan) && result.device().is_cuda()) {
    const Expr& length = result.size(static_cast<int>(op.args[1].integer()));
    return result.numel() == length && guess(length) > kLongestLoneScan;
  }
  // A CPU kernel calls the C library for each of these doubles, where PyTorch has vector code.
  if (result.dtype() != DType::kF64 || result.device().kind != Device::kCpu) return false;
  bool is_scalar =
      op.is(prims::kSin) || op.is(prims::kCos) || op.is(prims::kTan) || op.is(prims::kPow) || op.is(prims::kFmod);
  return is_scalar && guess(result.numel()) >= kLeastElementsForPyTorch;
}

// The uses of a view count for its root.
std::vector<Usage> count_usage(const std::vector<Node>& nodes) {
  std::vector<Usage> usage(nodes.size());
  std::set<std::pair<int, int>> segmented;
  for (const Node& node : nodes) {
    if (node.op == nullptr) continue;
    if (node.op->is(prims::kExpand) || node.op->is(prims::kGather)) {
      const Node& source = nodes[node.operands[0]];
      usage[source.root].is_broadcast |= node.likely_numel > source.likely_numel;
    }
    if (node.is_view()) continue;
    // The reductions of one source in one order share its elements out among them.
    if (node.op->is(kReduceSegments) && !segmented.emplace(node.operands[0], node.operands.back()).second) continue;
    for (int operand : evaluated_operands(node)) ++usage[nodes[operand].root].users;
  }
  return usage;
}

}  // namespace

bool Node::dwarfs(int64_t elements) const {
  return !is_input && likely_numel >= kLeastLargeElements && likely_numel >= kDwarfingRatio * elements;
}

bool is_fusible(const Op& op) {
  if (!op.is(Family::kElementwise) && !op.is(Family::kView) && !op.is(Family::kMovement) &&
      !op.is(Family::kReduction) && !op.is(prims::kPrefixScan)) {
    return false;
  }
  auto is_supported = [&](const Value& value) {
    return is_basic(value.dtype()) && value.device() == op.result().device();
  };
  return is_supported(op.result()) && std::ranges::all_of(op.args.tensors(), is_supported);
}

int work_of(const OpInfo& op) { return op.is_costly ? kCostlyWork : 1; }

int innermost_dim(const Value& x) {
  int innermost = -1;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (x.size(dim) == 1 || x.strides()[dim] == 0) continue;
    if (innermost < 0 || guess(x.strides()[dim]) <= guess(x.strides()[innermost])) innermost = dim;
  }
  return innermost;
}

bool reduces_innermost(const Op& reduction) {
  int innermost = innermost_dim(reduction.args[0].tensor());
  return innermost < 0 || std::ranges::count(reduction.args[1].dims(), innermost) != 0;
}

Graph::Graph(const Trace& trace, const std::function<bool(Device)>& enabled) {
  auto pin = [&](const Value& value) { nodes_[nodes_[find(value)].root].is_pinned = true; };
  nodes_.reserve(trace.inputs.size() + trace.ops.size());
  for (const Value& input : trace.inputs) add(input, nullptr);
  for (Node& node : nodes_) node.is_input = true;
  for (const OpRef& op : trace.ops) {
    if (is_fusible(*op) && enabled(op->result().device()) && !is_faster_in_pytorch(*op)) {
      if (op->is(kScatterInto)) pin(op->args[0].tensor());
      add(op->result(), op);
      continue;
    }
    for (const Value& operand : op->args.tensors()) pin(operand);
    for (const Value& result : op->results) add(result, nullptr);
  }
  for (const Value& output : trace.outputs) pin(output);
  pin_unread_checks();
  choose_anchors();
  collect_readers();
  anchor_tangled_values();
}

bool Graph::reduces(int node) const {
  const Node& found = nodes_[node];
  if (found.op == nullptr || !found.op->is(Family::kReduction)) return false;
  const Expr& elements = nodes_[found.operands[0]].numel;
  return elements != 0 && elements != found.numel;
}

bool Graph::scans(int node) const {
  const Node& found = nodes_[node];
  return found.op != nullptr && found.op->is(prims::kPrefixScan) && found.numel != 0 &&
         found.sizes[found.op->args[1].integer()] != 1;
}

void Graph::add(const Value& value, const OpRef& op) {
  Node node{.value = value, .op = op, .sizes = value.sizes(), .numel = value.numel(), .root = size()};
  node.likely_numel = guess(node.numel);
  if (op != nullptr) {
    for (const Value& operand : op->args.tensors()) node.operands.push_back(find(operand));
  }
  if (node.is_view()) {
    node.root = nodes_[node.operands[0]].root;
    node.offset = nodes_[node.operands[0]].offset + prims::view_offset(*op);
  }
  positions_[value] = size();
  nodes_.push_back(std::move(node));
}

// Every index must be checked, even where only some of what it selects is used.
void Graph::pin_unread_checks() {
  std::vector<bool> is_read_whole(nodes_.size());
  for (int id = size() - 1; id >= 0; --id) {
    Node& node = nodes_[id];
    if (node.op == nullptr || node.numel == 0) continue;
    if (node.op->is(prims::kCheckIndex) && !is_read_whole[id]) node.is_pinned = true;
    if (!node.is_pinned && !is_read_whole[id]) continue;
    for (size_t position = 0; position < node.operands.size(); ++position) {
      if (reads_whole_operand(*node.op, position)) is_read_whole[node.operands[position]] = true;
    }
  }
}

void Graph::choose_anchors() {
  std::vector<Usage> usage = count_usage(nodes_);
  std::vector<Effort> efforts(nodes_.size());
  bool has_stored_parts = false;
  for (int id = 0; id < size(); ++id) {
    Node& node = nodes_[id];
    if (node.op == nullptr) continue;
    Effort effort{node.is_view() ? 0 : work_of(*node.op->info), node.op->info->is_costly};
    if (node.op->is(prims::kCat)) effort.work = 4 * static_cast<int>(node.operands.size());
    for (int operand : evaluated_operands(node)) {
      effort.transposes |= reads_transposed(node, nodes_[operand], nodes_[nodes_[operand].root]);
      if (nodes_[operand].is_stored()) continue;
      effort.work += efforts[operand].work;
      effort.is_costly |= efforts[operand].is_costly;
      effort.transposes |= efforts[operand].transposes;
    }
    collect_reads(node);
    efforts[id] = effort;
    if (node.is_view()) continue;

    int64_t bytes_read = 0;
    for (int read : node.reads) {
      bytes_read += std::min(nodes_[read].likely_numel, node.likely_numel) * item_size(nodes_[read].value.dtype());
    }
    bool is_dear_to_repeat = bytes_read >= 2 * node.bytes() || effort.work > kMaxRepeatedWork || effort.transposes;
    bool picks_few = node.op->is(prims::kGather) &&
                     std::ranges::any_of(node.reads, [&](int read) { return nodes_[read].dwarfs(node.likely_numel); });
    bool has_own_loops = reduces(id) || scans(id) || node.op->is(kScatterInto) || node.op->is(kReduceSegments);
    bool is_worth_storing = has_own_loops || picks_few || (usage[id].users > 1 && is_dear_to_repeat) ||
                            (usage[id].is_broadcast && (effort.is_costly || effort.work > kCostlyWork)) ||
                            effort.work > kMaxInlinedWork || node.reads.size() > kMaxInlinedReads;
    node.is_anchor = node.is_pinned || is_worth_storing;
    if (effort.work <= kMaxGatheredWork) continue;
    has_stored_parts = true;
    for (int operand : node.operands) {
      int part = nodes_[operand].root;
      nodes_[part].is_anchor |= efforts[part].work > kCostlyWork;
    }
  }
  if (!has_stored_parts) return;
  for (Node& node : nodes_) collect_reads(node);
}

void Graph::collect_reads(Node& node) const {
  node.reads.clear();
  for (int operand : node.operands) {
    if (nodes_[operand].is_stored()) {
      node.reads.push_back(operand);
    } else {
      node.reads.insert(node.reads.end(), nodes_[operand].reads.begin(), nodes_[operand].reads.end());
    }
  }
  sort_unique(node.reads);
}

// An anchor that nothing needs is dropped, and so no longer keeps its own inputs.
void Graph::collect_readers() {
  for (Node& node : nodes_) node.readers.clear();
  for (int id = size() - 1; id >= 0; --id) {
    Node& node = nodes_[id];
    node.is_anchor = node.is_anchor && (node.is_pinned || !node.readers.empty());
    if (!node.is_anchor) continue;
    for (int read : node.reads) nodes_[read].readers.push_back(id);
  }
}

// An index is composed from the reader back, so only lowering shows where it gets out of hand. A view of a stored
// value is read by its strides, which ends the chain.
void Graph::anchor_tangled_values() {
  std::vector<int> views(nodes_.size());  // The most that it inlines a value through. A reshape counts as many.
  for (int id = 0; id < size(); ++id) {
    const Node& node = nodes_[id];
    if (node.op == nullptr || (node.is_view() && nodes_[node.root].is_stored())) continue;
    for (int operand : node.operands) views[id] = std::max(views[id], nodes_[operand].is_stored() ? 0 : views[operand]);
    if (node.is_view()) views[id] += node.op->is(prims::kReshape) ? kMaxNestedViews : 1;
  }
  bool has_changed = false;
  for (int id = size() - 1; id >= 0; --id) {
    while (nodes_[id].is_anchor && views[id] >= kMaxNestedViews) {
      check_for_interruption();
      int tangled = lower(*this, {id}).tangled;
      if (tangled == kNone) break;
      nodes_[tangled].is_anchor = has_changed = true;
      nodes_[tangled].readers.push_back(id);
    }
  }
  if (!has_changed) return;
  for (Node& node : nodes_) collect_reads(node);
  collect_readers();
}

}  // namespace fulmen::loops

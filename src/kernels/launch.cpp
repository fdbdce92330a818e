#include "kernels/launch.h"

#include <algorithm>
#include <set>

#include "loops/in_place.h"
#include "loops/runs.h"
#include "loops/scatters.h"
#include "loops/tile.h"

namespace fulmen::kernels {
namespace {

using loops::Instruction;

constexpr int64_t kLongestRowOfHook = 1 << 14;
constexpr int64_t kLongestColumnOfHook = 1 << 9;

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::count(items, item) == 0) items.push_back(item);
}

int position_of(const Values& values, const Value& value) {
  auto found = std::ranges::find(values, value);
  return found == values.end() ? kNone : static_cast<int>(found - values.begin());
}

Values buffers_of(const Launch& launch) {
  Values buffers = launch.arguments;
  buffers.insert(buffers.end(), launch.results.begin(), launch.results.end());
  return buffers;
}

// The ops between a kernel's arguments and its results.
std::vector<OpRef> body_of(const Graph& graph, const std::vector<int>& anchors) {
  std::set<int> computed(anchors.begin(), anchors.end());
  for (std::vector<int> pending = anchors; !pending.empty();) {
    const Node& node = graph[pending.back()];
    pending.pop_back();
    for (int operand : node.operands) {
      if (!graph[operand].is_stored() && computed.insert(operand).second) pending.push_back(operand);
    }
  }
  std::vector<OpRef> body;
  body.reserve(computed.size());
  for (int node : computed) body.push_back(graph[node].op);
  return body;
}

void add_views(const Graph& graph, int id, std::vector<OpRef>& body) {
  if (!graph[id].is_view()) return;
  add_views(graph, graph[id].operands[0], body);
  add_once(body, graph[id].op);
}

}  // namespace

bool Launch::overwrites() const { return is_final || !destinations.empty() || (op != nullptr && op->is_effectful()); }

bool Launch::reads(const Value& value) const { return position_of(arguments, value) != kNone; }

bool Launch::needs(const Launch& earlier) const {
  return std::ranges::any_of(earlier.results, [&](const Value& result) { return reads(result); });
}

int Launch::buffer_of(const Value& value) const { return position_of(buffers_of(*this), value); }

bool Launch::can_be_hook() const {
  if (!is_loops() || results.empty() || !program.device.is_cuda()) return false;
  if (program.scatters() || program.has(Instruction::kScan) || program.has(Instruction::kRange)) return false;
  auto reads_result = [&](const Instruction& load) {
    return load.kind == Instruction::kLoad && program.buffers[load.buffer].is_result;
  };
  if (std::ranges::any_of(program.instructions, reads_result)) return false;
  if (program.kept == 0 || program.folded_rows != 1 || !program.reduced.is_constant()) return false;
  return program.reduced.value() <= (program.rows_are_contiguous ? kLongestRowOfHook : kLongestColumnOfHook);
}

bool Launch::reads_only_at(const Value& tensor, const Expr& index) const {
  int buffer = buffer_of(tensor);
  return reads(tensor) && std::ranges::all_of(program.instructions, [&](const Instruction& load) {
           return load.kind != Instruction::kLoad || load.buffer != buffer ||
                  (load.index == index && load.mask == kNone);
         });
}

bool Launch::follows(const Value& tensor) const {
  return program.reduced == 1 && program.kept == tensor.numel() &&
         reads_only_at(tensor, loops::axis(loops::kKeptAxis, program.kept));
}

Launch op_launch(const Graph& graph, const OpRef& op) {
  Launch launch{.op = op, .results = op->results, .line = op->line};
  for (const Value& operand : op->args.tensors()) {
    add_once(launch.arguments, graph[graph[graph.find(operand)].root].value);
    add_views(graph, graph.find(operand), launch.body);
  }
  launch.body.push_back(op);
  return launch;
}

Launch loops_launch(const Graph& graph, const std::vector<int>& anchors, loops::Lowered lowered) {
  Launch launch{
      .body = body_of(graph, anchors), .line = graph[anchors.back()].op->line, .program = std::move(lowered.program)};
  for (int argument : lowered.arguments) launch.arguments.push_back(graph[argument].value);
  for (int result : lowered.results) launch.results.push_back(graph[result].value);
  if (const Op& op = *graph[anchors[0]].op; op.is(loops::kScatterInto))
    launch.destinations[op.result()] = op.args[0].tensor();
  // Tiles may overlap.
  if (!loops::needs_own_kernel(*graph[anchors[0]].op)) tile_transposed_loads(launch.program);
  if (!launch.program.device.is_cuda()) cut_into_runs(launch.program);
  return launch;
}

Launch join_launches(const std::vector<const Launch*>& members, const ValueSet& hidden) {
  Launch joined{.line = members.back()->line, .program = {.device = members[0]->results[0].device(), .kept = 1}};
  ValueSet made;
  for (const Launch* member : members) {
    for (const Value& argument : member->arguments) {
      if (!made.contains(argument)) add_once(joined.arguments, argument);
    }
    for (const Value& result : member->results) {
      made.insert(result);
      if (!hidden.contains(result)) joined.results.push_back(result);
    }
    for (const OpRef& op : member->body) add_once(joined.body, op);
    joined.destinations.insert(member->destinations.begin(), member->destinations.end());
  }
  for (const Value& value : buffers_of(joined)) {
    joined.program.buffers.push_back({.dtype = value.dtype(),
                                      .is_result = made.contains(value),
                                      .is_in_place = joined.destinations.contains(value)});
  }
  return joined;
}

Window window_of(const Launch& joined, const Graph& graph, const Value& value) {
  if (!value) return {};
  const Node& view = graph[graph.find(value)];
  Window window{joined.buffer_of(graph[view.root].value), value.dtype(), view.offset, view.sizes, value.strides()};
  for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
    if (window.sizes[dim] == 1) window.strides[dim] = 0;
  }
  return window;
}

Hook hook_of(const Launch& joined, const Launch& member, Hook::Scope scope, const ValueMap<std::string>& handed) {
  Hook hook{.scope = scope, .program = member.program};
  Values buffers = buffers_of(joined);
  for (const Value& value : buffers_of(member)) {
    hook.buffers.push_back(position_of(buffers, value));
    hook.handed.push_back(handed.contains(value) ? handed.at(value) : "");
  }
  return hook;
}

ValueMap<size_t> count_readers(const Launches& launches, const Graph& graph, const Values& outputs) {
  ValueMap<size_t> readers;
  for (const Launch& launch : launches) {
    for (const Value& argument : launch.arguments) ++readers[argument];
  }
  for (const Value& output : outputs) ++readers[graph[graph[graph.find(output)].root].value];
  return readers;
}

void drop_joined(Launches& launches) {
  std::erase_if(launches, [](const Launch& launch) { return launch.body.empty(); });
}

}  // namespace fulmen::kernels

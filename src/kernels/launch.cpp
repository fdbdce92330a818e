#include "kernels/launch.h"

#include <algorithm>
#include <set>

#include "fusion/group.h"
#include "loops/in_place.h"
#include "loops/parameters.h"
#include "loops/runs.h"
#include "loops/tile.h"

namespace fulmen::fusion {
namespace {

const OpInfo kFusion = {.module = "fusion", .name = "kernel", .family = Family::kFusion};
const OpInfo kWritingFusion = {.module = "fusion", .name = "kernel", .family = Family::kFusion, .effects = kWrites};

constexpr int64_t kLongestRowOfPart = 1 << 14;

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
std::vector<OpRef> body_of(const Graph& graph, const Step& step) {
  std::set<int> computed(step.members.begin(), step.members.end());
  for (std::vector<int> pending = step.members; !pending.empty();) {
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

Launch kernel_launch(const Graph& graph, Step& step) {
  Launch launch{.body = body_of(graph, step),
                .line = graph[step.members.back()].op->line,
                .program = std::move(step.lowered.program),
                .refusals = std::move(step.refusals)};
  for (int argument : step.lowered.arguments) launch.arguments.push_back(graph[argument].value);
  for (int result : step.lowered.results) launch.results.push_back(graph[result].value);
  // Tiles may overlap.
  if (!needs_own_kernel(*graph[step.members[0]].op)) tile_transposed_loads(launch.program);
  if (!launch.program.device.is_cuda()) cut_into_runs(launch.program);
  return launch;
}

void add_views(const Graph& graph, int id, std::vector<OpRef>& body) {
  if (!graph[id].is_view()) return;
  add_views(graph, graph[id].operands[0], body);
  add_once(body, graph[id].op);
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

void absorb_commit(Launch& launch, const OpRef& commit) {
  const Value& destination = commit->args[0].tensor();
  const Value& placed = commit->args[1].tensor();
  if (!launch.reads(destination)) add_unread_argument(launch, destination);
  // It reads the old elements through its result, so that its buffers never overlap.
  for (Instruction& load : launch.program.instructions) {
    if (load.kind == Instruction::kLoad && load.buffer == position_of(launch.arguments, destination))
      load.buffer = position_of(buffers_of(launch), placed);
  }
  std::ranges::replace(launch.results, placed, commit->result());
  launch.destinations[commit->result()] = destination;
  const auto* replaced = dynamic_cast<const Replaced*>(commit->attachment.get());
  if (replaced != nullptr) std::erase_if(launch.body, [&](const OpRef& op) { return op->result() == placed; });
  launch.body.push_back(replaced != nullptr ? replaced->op : commit);
}

}  // namespace

bool Launch::reads(const Value& value) const { return position_of(arguments, value) != kNone; }

bool Launch::needs(const Launch& earlier) const {
  return std::ranges::any_of(earlier.results, [&](const Value& result) { return reads(result); });
}

bool Launch::can_be_part() const {
  if (op != nullptr || results.empty() || program.form != Program::kLoops || !program.device.is_cuda()) return false;
  auto reads_result = [&](const Instruction& load) {
    return load.kind == Instruction::kLoad && program.buffers[load.buffer].is_result;
  };
  if (std::ranges::any_of(program.instructions, reads_result)) return false;
  if (program.kept == 0 || program.folded_rows != 1 || !program.reduced.is_constant()) return false;
  return program.reduced == 1 || (program.rows_are_contiguous && program.reduced.value() <= kLongestRowOfPart);
}

void add_unread_argument(Launch& launch, const Value& destination) {
  auto position = static_cast<int>(launch.arguments.size());
  for (Instruction& instruction : launch.program.instructions) {
    if (instruction.kind != Instruction::kCheck && instruction.buffer >= position) ++instruction.buffer;
  }
  launch.program.buffers.insert(launch.program.buffers.begin() + position,
                                {.dtype = destination.dtype(), .is_result = false, .is_small = true});
  launch.arguments.push_back(destination);
}

Launches list_launches(const Trace& trace, const Graph& graph) {
  Launches launches;
  ValueMap<size_t> made_by;
  for (Step& step : group(trace, graph)) {
    if (step.op == nullptr) {
      launches.push_back(kernel_launch(graph, step));
      for (const Value& result : launches.back().results) made_by[result] = launches.size() - 1;
    } else if (step.op->is(kCommit)) {
      absorb_commit(launches[made_by.at(step.op->args[1].tensor())], step.op);
    } else {
      launches.push_back(op_launch(graph, step.op));
    }
  }
  return launches;
}

Launch join_launches(Program::Form form, const std::vector<const Launch*>& members, const ValueSet& hidden) {
  Launch joined{.line = members.back()->line,
                .program = {.device = members[0]->results[0].device(), .kept = 1, .form = form}};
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

Part part_of(const Launch& compound, const Launch& member, Part::Role role) {
  Part part{.role = role, .program = member.program};
  Values buffers = buffers_of(compound);
  for (const Value& value : buffers_of(member)) part.buffers.push_back(position_of(buffers, value));
  part.windows.assign(part.buffers.size(), kNone);
  return part;
}

Window window_of(const Launch& compound, const Node& view, const Node& root) {
  Window window{position_of(buffers_of(compound), root.value), view.value.dtype(), view.offset, view.sizes,
                view.value.strides()};
  for (size_t dim = 0; dim < window.sizes.size(); ++dim) {
    if (window.sizes[dim] == 1) window.strides[dim] = 0;
  }
  return window;
}

void add_windows(Launch& compound, const Graph& graph, const Values& values) {
  for (const Value& value : values) {
    const Node* view = value ? &graph[graph.find(value)] : nullptr;
    compound.program.windows.push_back(view != nullptr ? window_of(compound, *view, graph[view->root]) : Window());
  }
}

void drop_joined(Launches& launches) {
  std::erase_if(launches, [](const Launch& launch) { return launch.body.empty(); });
}

OpRef make_fusion(Launch launch, int number) {
  Op op{.info = launch.destinations.empty() ? &kFusion : &kWritingFusion,
        .results = launch.results,
        .body = std::move(launch.body),
        .line = launch.line};
  op.args.positional.assign(launch.arguments.begin(), launch.arguments.end());
  op.label = cat(op.result().device().is_cuda() ? "cuda" : "cpu", "_fusion", number);
  auto fusion = std::make_shared<Fusion>();
  fusion->program = std::move(launch.program);
  fusion->parameter_values = extract_parameters(fusion->program);
  fusion->is_final = launch.is_final;
  fusion->refusals = std::move(launch.refusals);
  for (const Value& result : launch.results) {
    auto found = launch.destinations.find(result);
    fusion->destinations.push_back(found == launch.destinations.end() ? kNone
                                                                      : position_of(launch.arguments, found->second));
  }
  op.attachment = std::move(fusion);
  return std::make_shared<const Op>(std::move(op));
}

}  // namespace fulmen::fusion

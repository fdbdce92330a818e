#include "fusion/fuse.h"

#include <algorithm>
#include <set>

#include "fusion/group.h"
#include "fusion/parameters.h"
#include "fusion/runs.h"
#include "fusion/split.h"
#include "fusion/tile.h"
#include "ops/prims.h"
#include "symbolic/assumptions.h"

namespace fulmen::fusion {
namespace {

const OpInfo kFusion = {.module = "fusion", .name = "kernel", .family = Family::kFusion};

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

OpRef make_fusion(const Graph& graph, Step& step, int number) {
  Op op{.info = &kFusion, .body = body_of(graph, step), .line = graph[step.members.back()].op->line};
  for (int argument : step.lowered.arguments) op.args.positional.emplace_back(graph[argument].value);
  for (int result : step.lowered.results) op.results.push_back(graph[result].value);
  op.label = cat(op.result().device().is_cuda() ? "cuda" : "cpu", "_fusion", number);
  auto fusion = std::make_shared<Fusion>();
  fusion->program = std::move(step.lowered.program);
  tile_transposed_loads(fusion->program);
  if (!fusion->program.device.is_cuda()) cut_into_runs(fusion->program);
  fusion->parameter_values = extract_parameters(fusion->program);
  fusion->refusals = std::move(step.refusals);
  op.attachment = std::move(fusion);
  return std::make_shared<const Op>(std::move(op));
}

}  // namespace

bool is_fusible(const Op& op) {
  if (!op.is(Family::kElementwise) && !op.is(Family::kView) && !op.is(Family::kMovement) &&
      !op.is(Family::kReduction)) {
    return false;
  }
  auto is_supported = [&](const Value& value) {
    return is_basic(value.dtype()) && value.device() == op.result().device();
  };
  return is_supported(op.result()) && std::ranges::all_of(op.args.tensors(), is_supported);
}

Trace fuse(const Trace& trace, const std::function<bool(Device)>& enabled) {
  Assumptions::Scope none(nullptr);
  Trace source = split_large_ops(trace, enabled);
  Graph graph(source, enabled);
  Trace fused = source.without_ops();

  std::vector<bool> is_shown(graph.size());
  std::function<void(int)> show_view = [&](int id) {
    if (!graph[id].is_view() || is_shown[id]) return;
    is_shown[id] = true;
    show_view(graph[id].operands[0]);
    fused.ops.push_back(graph[id].op);
  };
  auto show_views = [&](const Values& values) {
    for (const Value& value : values) show_view(graph.find(value));
  };

  int fusions = 0;
  std::vector<OpRef> writes;
  for (Step& step : group(source, graph)) {
    if (step.op == nullptr) {
      fused.ops.push_back(make_fusion(graph, step, fusions++));
      continue;
    }
    show_views(step.op->args.tensors());
    (step.op->is(prims::kWrite) ? writes : fused.ops).push_back(step.op);
  }
  show_views(source.outputs);
  fused.ops.insert(fused.ops.end(), writes.begin(), writes.end());
  return fused;
}

}  // namespace fulmen::fusion

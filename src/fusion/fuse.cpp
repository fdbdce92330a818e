#include "fusion/fuse.h"

#include <algorithm>

#include "fusion/bundling.h"
#include "fusion/kernel.h"
#include "fusion/launches.h"
#include "fusion/overwrite.h"
#include "fusion/preparations.h"
#include "fusion/select.h"
#include "loops/in_place.h"
#include "ops/prims.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/matmul/canonicalize.h"
#include "symbolic/assumptions.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;
using namespace loops;

// In elements. PyTorch copies a larger tensor as fast as a kernel of ours would.
constexpr int64_t kSmallWrite = 1 << 12;

bool is_final_write(const Launch& launch) { return launch.op != nullptr && launch.op->is(prims::kWrite); }

// Counters and the like are all written by one kernel.
void fuse_small_writes(Launches& writes, const Trace& trace) {
  for (Launch& write : writes) {
    const Value& source = write.op->args[1].tensor();
    bool is_suitable = source.device().is_cuda() && source.device() == write.op->args[0].tensor().device() &&
                       is_basic(source.dtype()) && guess(source.numel()) <= kSmallWrite;
    if (!is_suitable || !write.reads(source)) continue;
    Trace placed = place_write(*write.op, {.next_name = trace.next_name});
    write = std::move(list_launches(placed, Graph(placed, [](Device) { return true; }))[0]);
  }
  bundle_small_kernels(writes);
}

Launches arrange(const Trace& trace, const Graph& graph, const Options& options) {
  Launches launches = list_launches(trace, graph);
  select_for_small_steps(launches, trace, graph, options);
  auto final_writes = std::stable_partition(launches.begin(), launches.end(), std::not_fn(is_final_write));
  Launches writes(std::make_move_iterator(final_writes), std::make_move_iterator(launches.end()));
  launches.erase(final_writes, launches.end());
  if (std::ranges::any_of(launches, [](const Launch& launch) { return launch.instance != nullptr; })) {
    bundle_small_kernels(launches);
    fuse_small_writes(writes, trace);
  } else {
    overwrite_inputs(launches, writes, trace);
  }
  std::erase_if(launches, [](const Launch& launch) { return launch.op != nullptr && is_barrier(*launch.op); });
  std::ranges::move(writes, std::back_inserter(launches));
  select_templates(launches, trace, graph, options);
  bundle_side_kernels(launches);
  return launches;
}

}  // namespace

Trace fuse(const Trace& trace, const Options& options, EarlierTraces earlier) {
  Assumptions::Scope none(nullptr);
  Graph graph(trace, options.enabled);
  Trace fused = trace.without_ops();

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

  // A result is whole as soon as its memory is, which lets a gradient be handed over early.
  ValueMap<Values> outputs_within;
  for (const Value& output : trace.outputs)
    outputs_within[graph[graph[graph.find(output)].root].value].push_back(output);

  int fusions = 0;
  std::vector<OpRef> writes;
  Launches launches = arrange(trace, graph, options);
  std::vector<LiftedNumbers> lifted = generalize_look_alikes(launches, earlier);
  for (size_t position = 0; position < launches.size(); ++position) {
    Launch& launch = launches[position];
    if (launch.op != nullptr) show_views(launch.op->args.tensors());
    bool is_final = launch.is_final;
    OpRef op = launch.op != nullptr ? launch.op
                                    : make_fusion(std::move(launch), lifted[position], fusions++, options.target.gpu);
    if (op->has(kWrites) && !writes_early(*op) && !is_final) {
      writes.push_back(op);
      continue;
    }
    fused.ops.push_back(op);
    for (const Value& result : op->results) show_views(outputs_within[result]);
  }
  show_views(trace.outputs);
  fused.ops.insert(fused.ops.end(), writes.begin(), writes.end());
  return open_matmuls(std::move(fused));
}

Trace prepare_and_fuse(Trace trace, const Options& options) {
  for (const Pass& pass : preparations()) trace = pass.apply(trace, options);
  return fuse(trace, options);
}

// Only the kernels that stand for final writes keep a kCommit in their bodies.
bool writes_early(const Op& op) {
  return op.has(kWrites) && !op.is(prims::kWrite) && !(op.is(Family::kFusion) && fusion_of(op).is_final) &&
         std::ranges::none_of(op.body, [](const OpRef& inner) { return inner->is(kCommit); });
}

}  // namespace fulmen::fusion

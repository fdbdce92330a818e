#include "fusion/fuse.h"

#include <algorithm>

#include "kernels/attention/attention.h"
#include "kernels/matmul/blocked_products.h"
#include "kernels/bundle/bundle.h"
#include "kernels/attention/cpu_attention.h"
#include "kernels/movement/embedding_gradients.h"
#include "loops/guess.h"
#include "loops/in_place.h"
#include "kernels/matmul/library_epilogues.h"
#include "kernels/matmul/hopper_matmul.h"
#include "fusion/overwrite.h"
#include "kernels/matmul/packed_weights.h"
#include "kernels/matmul/products.h"
#include "kernels/matmul/sibling_products.h"
#include "kernels/matmul/small_products.h"
#include "fusion/split.h"
#include "kernels/movement/transpose.h"
#include "ops/prims.h"
#include "passes/autodiff/inline_backward.h"
#include "symbolic/assumptions.h"

namespace fulmen::fusion {
namespace {

// In elements. PyTorch copies a larger tensor as fast as a kernel of ours would.
constexpr int64_t kSmallWrite = 1 << 12;

bool is_final_write(const Launch& launch) { return launch.op != nullptr && launch.op->is(prims::kWrite); }

bool is_compound(const Launch& launch) { return launch.program.form != Program::kLoops; }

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

Launches arrange(const Trace& trace, const Graph& graph, const std::function<bool(Device)>& enabled, bool is_inference,
                 Machine machine) {
  Launches launches = list_launches(trace, graph);
  if (is_inference) {
    fuse_attention(launches, graph);
    fuse_products(launches, graph, trace.outputs, enabled, machine.architecture);
  }
  auto final_writes = std::stable_partition(launches.begin(), launches.end(), std::not_fn(is_final_write));
  Launches writes(std::make_move_iterator(final_writes), std::make_move_iterator(launches.end()));
  launches.erase(final_writes, launches.end());
  // Such kernels are the sign of a step so small that its time goes into launches.
  if (std::ranges::any_of(launches, is_compound)) {
    bundle_small_kernels(launches);
    fuse_small_writes(writes, trace);
  } else {
    overwrite_inputs(launches, writes, trace);
  }
  std::erase_if(launches, [](const Launch& launch) { return launch.op != nullptr && is_barrier(*launch.op); });
  if (is_inference) fuse_tiny_cpu_products(launches, graph, trace.outputs, enabled);
  make_decoding_kernels(launches, graph, trace.outputs, enabled);
  if (machine.product_threads > 0) fuse_blocked_products(launches, graph, enabled, machine.product_threads);
  if (machine.has_cpu_attention) fuse_cpu_attention(launches, graph, enabled, machine.has_faster_cpu_tiles);
  fuse_embedding_gradients(launches, graph);
  fuse_transposes(launches, trace, graph, enabled);
  std::ranges::move(writes, std::back_inserter(launches));
  fuse_matmuls(launches, graph, trace, enabled, machine);
  return launches;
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

Trace fuse(const Trace& trace, const std::function<bool(Device)>& enabled, bool is_inference, Machine machine) {
  Assumptions::Scope none(nullptr);
  is_inference = is_inference && !calls_backward(trace);
  Trace source = place_updates(split_large_ops(trace, enabled), enabled);
  source = take_over_embedding_gradients(source, enabled);
  if (is_inference) source = multiply_packed_weights(source, enabled, machine.architecture);
  if (is_inference) source = take_over_attention(open_outer_products(source, enabled), enabled, machine.architecture);
  if (machine.has_cublaslt) source = merge_sibling_products(source);
  source = fold_into_products(source, enabled, machine);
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

  // A result is whole as soon as its memory is, which lets a gradient be handed over early.
  ValueMap<Values> outputs_within;
  for (const Value& output : source.outputs)
    outputs_within[graph[graph[graph.find(output)].root].value].push_back(output);

  int fusions = 0;
  std::vector<OpRef> writes;
  for (Launch& launch : arrange(source, graph, enabled, is_inference, machine)) {
    if (launch.op != nullptr) show_views(launch.op->args.tensors());
    bool is_final = launch.is_final;
    OpRef op = launch.op != nullptr ? launch.op : make_fusion(std::move(launch), fusions++);
    if (op->has(kWrites) && !writes_early(*op) && !is_final) {
      writes.push_back(op);
      continue;
    }
    fused.ops.push_back(op);
    for (const Value& result : op->results) show_views(outputs_within[result]);
  }
  show_views(source.outputs);
  fused.ops.insert(fused.ops.end(), writes.begin(), writes.end());
  return fused;
}

// Only the kernels that stand for final writes keep a kCommit in their bodies.
bool writes_early(const Op& op) {
  return op.has(kWrites) && !op.is(prims::kWrite) && !(op.is(Family::kFusion) && fusion_of(op).is_final) &&
         std::ranges::none_of(op.body, [](const OpRef& inner) { return inner->is(kCommit); });
}

}  // namespace fulmen::fusion

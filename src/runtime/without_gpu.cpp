#include "runtime/without_gpu.h"

#include <algorithm>
#include <set>

#include "fusion/fuse.h"
#include "fusion/select_attention.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/matmul/canonicalize.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "runtime/kernels/backends.h"
#include "runtime/kernels/bound_kernel.h"
#include "runtime/kernels/nvrtc.h"
#include "runtime/kernels/parallel.h"
#include "runtime/options.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

// The ops that are not fused are never run, so their arguments that name a device can stay.
Trace moved_to_gpu(const Trace& trace) {
  constexpr Device kGpu{Device::kCuda, 0};
  ValueMap<Value> moved;
  auto move = [&](const Value& value) {
    TensorType type = value.type();
    type.device = kGpu;
    return moved.try_emplace(value, value.name(), type).first->second;
  };
  Trace result = trace.without_ops();
  std::ranges::transform(result.inputs, result.inputs.begin(), move);
  std::ranges::transform(result.outputs, result.outputs.begin(), move);
  std::function<OpRef(const OpRef&)> move_op = [&](const OpRef& op) {
    Op copy = *op;
    copy.args = op->args.with_tensors(move);
    std::ranges::transform(copy.body, copy.body.begin(), move_op);
    std::ranges::transform(copy.results, copy.results.begin(), move);
    return std::make_shared<const Op>(std::move(copy));
  };
  std::ranges::transform(trace.ops, std::back_inserter(result.ops), move_op);
  return result;
}

// Those that follow from floating inputs.
ValueSet floating_values(const Trace& trace) {
  ValueSet active;
  for (const Value& input : trace.inputs) {
    if (is_floating(input.dtype())) active.insert(input);
  }
  return values_requiring_grad(trace, std::move(active));
}

Trace with_backward(Trace trace) {
  Values cotangents(trace.outputs.size());
  cotangents[0] = Value("cotangent", trace.outputs[0].type());
  Trace reverse = differentiate(trace, floating_values(trace), cotangents, [](Backward&) { throw Declined(); });
  trace.inputs.push_back(cotangents[0]);
  trace.ops.insert(trace.ops.end(), reverse.ops.begin(), reverse.ops.end());
  std::ranges::copy_if(reverse.outputs, std::back_inserter(trace.outputs), [](const Value& x) { return bool{x}; });
  return trace;
}

}  // namespace

std::vector<std::string> compile_trace_for_cuda(const Trace& cpu_trace, const std::string& arch, bool with_gradients) {
  Assumptions::Scope none(nullptr);
  kernels::Gpu gpu = kernels::named_gpu(arch, "the architecture");
  kernels::Options options = read_options(gpu);
  options.is_inference = !with_gradients && !calls_backward(cpu_trace);
  Trace moved = canonicalize_attention(moved_to_gpu(open_matmuls(cpu_trace)), {}, {}, false);
  moved = fusion::select_attention(moved, with_gradients ? floating_values(moved) : ValueSet(), options, {});
  if (with_gradients) moved = with_backward(std::move(moved));
  moved = eliminate_dead_code(eliminate_common_subexpressions(flatten(moved)));
  Trace fused = fusion::prepare_and_fuse(canonicalize_matmuls(moved), options);
  std::vector<std::string> sources;
  std::vector<codegen::CudaSource> distinct;
  std::set<std::string> seen;
  for (const OpRef& op : fused.ops) {
    if (!op->is(Family::kFusion) || fusion::fusion_of(*op).program.kept == 0) continue;
    const fusion::Fusion& fusion = fusion::fusion_of(*op);
    codegen::CudaSource source = fusion::emit_cuda(fusion, kernels::likely_parameters(fusion), true);
    if (seen.insert(source.kernel).second) distinct.push_back(source);
    sources.push_back(
        cat("// ", print(*op), "\n// ", source.tasks, " blocks of ", source.threads, " threads\n", source.kernel));
  }
  kernels::run_in_parallel(distinct.size(), [&](size_t job) {
    kernels::compile_cubin(distinct[job].prelude + distinct[job].kernel, distinct[job].target(gpu.architecture));
  });
  return sources;
}

}  // namespace fulmen

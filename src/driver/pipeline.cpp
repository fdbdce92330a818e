#include "driver/pipeline.h"

#include <algorithm>

#include "fusion/fuse.h"
#include "torch/expansion.h"
#include "transforms/autodiff.h"
#include "transforms/cse.h"
#include "transforms/dce.h"
#include "transforms/flatten.h"
#include "transforms/functionalize.h"
#include "transforms/own_results.h"
#include "transforms/remat.h"
#include "transforms/restore_mutation.h"

namespace fulmen::driver {
namespace {

ValueSet values_requiring_grad(const Trace& trace, ValueSet active) {
  for (const OpRef& op : trace.ops) propagate_requires_grad(*op, active);
  return active;
}

}  // namespace

Value make_cotangent(size_t output, TensorType type) { return {cat("grad_output", output), std::move(type)}; }

Pipeline::Pipeline(const Trace& acquired, const Values& outputs, ValueSet inputs_requiring_grad, Executors executors)
    : executors_(std::move(executors)) {
  forward_.run("the interpreter", [&] { return acquired; });
  functional_ = &forward_.apply("removal of mutation", [&](Trace trace) {
    trace.outputs = outputs;
    return functionalize(trace);
  });
  claimed_ = &forward_.apply("operator executors", [&](const Trace& trace) {
    return claim_operators(trace, executors_, values_requiring_grad(trace, inputs_requiring_grad));
  });
  active_ = values_requiring_grad(*claimed_, std::move(inputs_requiring_grad));
  is_differentiable_ = std::ranges::any_of(claimed_->outputs, [&](const Value& out) { return active_.contains(out); });

  if (is_differentiable_) {
    forward_.apply("autodiff and the choice of saved values", [&](const Trace& trace) {
      JointTrace joint =
          join_traces(trace, differentiate(trace, active_, default_cotangents(), torch::trace_pytorch_formula));
      saved_ = choose_saved_values(joint);
      joint.forward.outputs.insert(joint.forward.outputs.end(), saved_.begin(), saved_.end());
      return eliminate_dead_code(joint.forward);
    });
  } else {
    forward_.apply("decomposition, CSE and removal of dead code", [&](const Trace& trace) {
      // With no kernels to fuse into, one call of PyTorch beats a call for each primitive.
      auto keep_whole = [&](const Op& op) {
        return op.info->decompose && !op.results.empty() && !is_fused(executors_, op.result().device());
      };
      return eliminate_dead_code(eliminate_common_subexpressions(flatten(trace, keep_whole)));
    });
  }
  forward_.apply("in-place updates of inputs",
                 [&](const Trace& trace) { return restore_mutation(own_results(trace, outputs.size())); });
  fuse(forward_);
}

Values Pipeline::default_cotangents() const {
  Values cotangents;
  for (size_t i = 0; i < claimed_->outputs.size(); ++i) {
    TensorType type = claimed_->outputs[i].type();
    type.strides = preserved_strides(type);
    cotangents.push_back(output_requires_grad(i) ? make_cotangent(i, type) : Value());
  }
  return cotangents;
}

Pipeline::Backward Pipeline::backward(const Values& cotangents) const {
  Backward result;
  result.log.run("autodiff and recomputation", [&] {
    Trace reverse = differentiate(*claimed_, active_, cotangents, torch::trace_pytorch_formula);
    for (size_t i = 0; i < reverse.outputs.size(); ++i) {
      if (reverse.outputs[i]) result.targets.push_back(i);
    }
    return own_results(close_backward(join_traces(*claimed_, reverse), saved_), result.targets.size(), true);
  });
  fuse(result.log);
  return result;
}

void Pipeline::fuse(PassLog& log) const {
  log.apply("fusion", [&](const Trace& trace) {
    return fusion::fuse(trace, [&](Device device) { return is_fused(executors_, device); });
  });
}

}  // namespace fulmen::driver

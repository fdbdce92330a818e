#include "driver/compile/compiled_trace.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "driver/autograd/derivative.h"
#include "ops/collectives.h"
#include "ops/prims.h"
#include "runtime/graph_analysis.h"

namespace fulmen::driver {

using torch::Modes;
using torch::ModeScope;

namespace {

// Backward repeats some of the passes, and must find the same values. So they run until they pin no more sizes.
std::shared_ptr<const Pipeline> settled_pipeline(const Trace& acquired, const Values& outputs, const Values& views,
                                                 const ValueSet& inputs_requiring_grad, const Backends& backends,
                                                 Assumptions& assumptions) {
  while (true) {
    size_t eliminated = assumptions.eliminated_count();
    auto pipeline = under(assumptions, [&] {
      return std::make_shared<const Pipeline>(acquired, outputs, views, inputs_requiring_grad, backends.executors,
                                              backends.memory_budget, backends.pads_caches);
    });
    if (assumptions.eliminated_count() == eliminated) return pipeline;
  }
}

}  // namespace

// On a GPU a bad index ends the process.
bool may_raise(const Op& op) {
  if (op.is(Family::kComposite))
    return std::ranges::any_of(op.body, [](const OpRef& inner) { return may_raise(*inner); });
  if (op.is(prims::kWrite) || op.is(prims::kWriteView) || op.is(prims::kAfter)) return false;
  if (!op.has(kExternal) && !op.results.empty() && op.result().device().is_cuda()) return false;
  if (!op.is(Family::kFusion)) return !accepts_any_values(op);
  return std::ranges::any_of(op.body, [](const OpRef& inner) { return inner->is(prims::kCheckIndex); });
}

CompiledTrace::CompiledTrace(const Trace& acquired, const Values& outputs, const Values& views,
                             const ValueSet& inputs_requiring_grad, const Backends& backends, Assumptions assumptions,
                             std::vector<PassLog::Entry> earlier_traces)
    : pipeline_(settled_pipeline(acquired, outputs, views, inputs_requiring_grad, backends, assumptions)),
      forward_(pipeline_->forward().last(), backends.cuda_graphs, {},
               pipeline_->forward().last().outputs.size() - output_count()),
      earlier_traces_(std::move(earlier_traces)),
      conditions_(assumptions.take_conditions()),
      fitted_sizes_(pipeline_->forward().last().ops, assumptions.numbers()) {
  forward_.hand_over(backends.stand_in_for(forward_traces()));
  if (pipeline_->is_differentiable()) {
    derivative_ = std::make_shared<Derivative>(pipeline_, backends, std::move(assumptions));
    forward_.has_borrower = std::bind_front(&Derivative::would_be_cuda_graph, derivative_);
  }
  is_harmless_ = !derivative_;  // Saving a tensor may call the user's hook.
  for (const OpRef& op : pipeline_->forward().last().ops) {
    may_raise_after_drawing_ |= is_random_ && !op->has(kRandom) && may_raise(*op);
    is_random_ |= op->has(kRandom);
    communicates_ |= collectives::communicates(*op);
    is_harmless_ &= accepts_any_values(*op);
  }
}

Tensors CompiledTrace::run(Tensors inputs, const Numbers& numbers, const Modes& current, bool in_inference_mode) {
  Modes wanted = forward_.calls_pytorch() || derivative_ ? current.without_autocast().with_grad(false) : current;
  wanted.inference = in_inference_mode;
  ModeScope scope(current, wanted);
  return forward_.run(std::move(inputs), numbers);
}

std::vector<PassLog::Entry> CompiledTrace::forward_traces() const {
  std::vector<PassLog::Entry> traces = earlier_traces_;
  const std::vector<PassLog::Entry>& own = pipeline_->forward().traces();
  traces.insert(traces.end(), own.begin() + (earlier_traces_.empty() ? 0 : 1), own.end());
  return traces;
}

std::vector<PassLog::Entry> CompiledTrace::backward_traces() const {
  return derivative_ ? derivative_->traces() : std::vector<PassLog::Entry>();
}

bool CompiledTrace::has_run_backward() const { return derivative_ && derivative_->has_run(); }

}  // namespace fulmen::driver

#include "driver/compile/pipeline.h"

#include <algorithm>

#include "fusion/fuse.h"
#include "fusion/preparations.h"
#include "fusion/select_attention.h"
#include "fusion/selections.h"
#include "kernels/matmul/library_epilogues.h"
#include "ops/collectives.h"
#include "ops/prims.h"
#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/attention/recognize_softmax.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/history.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/autodiff/replay_sources.h"
#include "passes/distributed/schedule_collectives.h"
#include "passes/distributed/sink_gathers.h"
#include "passes/distributed/weight_gathers.h"
#include "passes/layout/channels_last.h"
#include "passes/losses/chunk_losses.h"
#include "passes/losses/recognize_losses.h"
#include "passes/matmul/canonicalize.h"
#include "passes/matmul/pad_matmuls.h"
#include "passes/matmul/thin_matmuls.h"
#include "passes/memory/memory_budget.h"
#include "passes/memory/remat.h"
#include "passes/mutation/functionalize.h"
#include "passes/mutation/gather_updates.h"
#include "passes/mutation/own_results.h"
#include "passes/mutation/restore_mutation.h"
#include "passes/simplify/cse.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "passes/simplify/keep_checks.h"
#include "passes/simplify/substitute_sizes.h"
#include "runtime/kernel.h"
#include "runtime/options.h"
#include "torch/bridge.h"
#include "torch/dropout_executor.h"
#include "torch/operators.h"
#include "torch/recorder/expansion.h"
#include "torch/recorder/trace_editor.h"
#include "torch/users_fault.h"

namespace fulmen::driver {
namespace {

// In elements. A second copy of a language model's logits would cost more than it is worth.
constexpr int64_t kLargestCopiedOutput = 1 << 24;

// Whether some results have ops to themselves beside those of other results. A chain, as of logits and a loss, has
// none.
bool has_branches(const AutogradPartition& partition) {
  auto is_beside = [](const auto& a, const auto& b) { return !includes(a.reach, b.reach); };
  return std::ranges::adjacent_find(partition.parts, is_beside) != partition.parts.end();
}

bool is_small(const Value& value) { return value.numel().estimate() <= kLargestCopiedOutput; }

// Those whose whole gradient can be asked for.
ValueSet watched_values(const Trace& trace, const ValueSet& inputs_requiring_grad) {
  ValueSet watched = gradient_targets(trace);
  ValueSet active = values_requiring_grad(trace, inputs_requiring_grad);
  for (const Value& output : trace.outputs) {
    if (active.contains(output)) watched.insert(output);
  }
  return watched;
}

ValueSet values_eager_saves(const Trace& trace, const Trace& reverse) {
  Aliases aliases(trace);
  ValueSet read;
  for (const OpRef& op : reverse.ops) {
    for (const Value& operand : op->args.tensors()) read.insert(aliases.root(operand));
  }
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    // A shard is never copied, since its size, which differs between ranks, would then decide what they gather.
    if ((*op)->is(collectives::kUnshard) || ((*op)->is(collectives::kReplicated) && read.contains((*op)->result())))
      read.insert(aliases.root((*op)->args[0].tensor()));
  }
  ValueMap<const Op*> made_by = producers(trace);
  for (const OpRef& op : trace.ops) {
    if (op->is(prims::kWrite)) {
      read.erase(op->args[0].tensor());
    } else if (op->checkpoint != 0) {  // A region saves what enters it.
      for (const Value& operand : op->args.tensors()) {
        auto maker = made_by.find(operand);
        if (maker == made_by.end() || maker->second->checkpoint != op->checkpoint) read.insert(aliases.root(operand));
      }
    }
  }
  return read;
}

// Eager also computes a gradient that a step function then drops. Other dead code only repeats forward.
Trace with_dropped_gradients(Trace reverse) {
  ValueSet gradients(reverse.inputs.begin(), reverse.inputs.end());
  auto is_gradient = [&](const Value& value) { return gradients.contains(value); };
  for (const OpRef& op : reverse.ops) {
    if (std::ranges::none_of(op->args.tensors(), is_gradient)) continue;
    gradients.insert(op->results.begin(), op->results.end());
    reverse.outputs.insert(reverse.outputs.end(), op->results.begin(), op->results.end());
  }
  return eliminate_dead_code(reverse);
}

// Has a pass treat these values as outputs, and notes what it replaces them with.
Trace with_extra_outputs(Trace trace, Values& extra, const std::function<Trace(const Trace&)>& pass) {
  auto own = std::ssize(trace.outputs);
  trace.outputs.insert(trace.outputs.end(), extra.begin(), extra.end());
  Trace result = pass(trace);
  extra.assign(result.outputs.begin() + own, result.outputs.end());
  result.outputs.resize(own);
  return result;
}

}  // namespace

Value make_cotangent(size_t output, TensorType type) { return {cat("grad_output", output), std::move(type)}; }

Pipeline::Pipeline(const Trace& acquired, const Values& outputs, const Values& views, ValueSet inputs_requiring_grad,
                   Executors executors, std::optional<double> memory_budget, bool pads_caches)
    : executors_(std::move(executors)), memory_budget_(memory_budget) {
  SizeSubstitution known_sizes;
  forward_.run("the interpreter", [&] { return known_sizes.apply(acquired); });
  for (const Value& input : std::exchange(inputs_requiring_grad, {}))
    inputs_requiring_grad.insert(known_sizes.apply(input));
  functional_ = &forward_.apply("removal of mutation", [&](Trace trace) {
    trace.outputs = known_sizes.apply(outputs);
    views_ = known_sizes.apply(views);
    return with_extra_outputs(
        trace, views_, [](const Trace& whole) { return keep_checks(functionalize(whole), torch::checks_values); });
  });
  functional_views_ = views_;
  functional_active_ = values_requiring_grad(*functional_, inputs_requiring_grad);
  claimed_ = &apply_keeping_views("operator executors", [&](const Trace& trace) {
    Executors built_in = executors_;  // The users' have had their turn.
    std::erase_if(built_in, [](const Executor& executor) { return executor.is_users; });
    auto is_enabled = [&](Device device) { return is_fused(executors_, device); };
    built_in.push_back(torch::dropout_executor(is_enabled));
    return claim_operators(trace, built_in, functional_active_);
  });
  claimed_ = &forward_.apply("canonical matmuls", canonicalize_matmuls);
  if (collectives::has_collectives(*claimed_)) {
    claimed_ = &apply_keeping_views("placement of collectives", [&](const Trace& trace) {
      Trace placed = sink_gathers(merge_weight_gathers(trace), watched_values(trace, inputs_requiring_grad));
      return may_have_cross_entropy(placed, [](Device) { return true; }) ? keep_last_weight(placed) : placed;
    });
  }
  calls_backward_ = calls_backward(*claimed_);
  if (has_attention(*claimed_) || may_have_softmax_attention(*claimed_))
    settle_attention(inputs_requiring_grad, pads_caches);
  claimed_ = &apply_keeping_views("fusion of losses",
                                  [&](const Trace& trace) { return fuse_losses(trace, inputs_requiring_grad); });
  if (has_convolution(*claimed_)) {
    claimed_ = &apply_keeping_views("channels last", [&](const Trace& trace) {
      return move_channels_last(trace, watched_values(trace, inputs_requiring_grad),
                                [&](Device device) { return is_fused(executors_, device); });
    });
  }
  if (calls_backward_) {
    claimed_ = &apply_keeping_views("inlining of backward", [](const Trace& trace) {
      return canonicalize_matmuls(inline_backward(trace, torch::trace_pytorch_formula));
    });
  }
  active_ = values_requiring_grad(*claimed_, std::move(inputs_requiring_grad));
  is_differentiable_ = std::ranges::any_of(claimed_->outputs, [&](const Value& out) { return active_.contains(out); });

  if (is_differentiable_) {
    partition_ = std::make_shared<const AutogradPartition>(*claimed_, views_, active_);
    forward_.apply("autodiff and the choice of saved values", [&](const Trace& trace) { return augment(trace); });
  } else if (calls_backward_) {
    forward_.apply("decomposition, CSE and removal of dead code", [&](const Trace& trace) {
      Trace flat = eliminate_dead_code(eliminate_common_subexpressions(flatten(trace)));
      return recompute_in_backward(flat, sums_to_keep(flat), memory_budget_);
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
  forward_.apply("reshaping of thin matmuls",
                 [&](const Trace& trace) { return tunes_cublas() ? reshape_thin_matmuls(trace) : trace; });
  forward_.apply("copies that keep results apart",
                 [&](const Trace& trace) { return own_results(trace, outputs.size(), saved_as_copies_, false); });
  forward_.apply("in-place updates of inputs", restore_mutation);
  forward_.apply("gathering of updates", gather_updates);
  fuse(forward_);
  fused_saved_ = saved_outputs();
  run_users_passes(forward_, true);
  has_retyped_saved_values_ = !std::ranges::equal(fused_saved_, saved_outputs(), torch::is_alike);
}

// A gradient must pass through a view that the caller gets, so no pass may look through it.
const Trace& Pipeline::apply_keeping_views(std::string_view name, const std::function<Trace(const Trace&)>& pass) {
  return forward_.apply(name, [&](const Trace& trace) { return with_extra_outputs(trace, views_, pass); });
}

// Who runs attention decides what backward needs of it, so this comes before autodiff.
void Pipeline::settle_attention(ValueSet sources, bool pads_caches) {
  ValueSet targets = gradient_targets(*claimed_);
  sources.insert(targets.begin(), targets.end());
  auto active_in = [&](const Trace& trace) {
    ValueSet active = values_requiring_grad(trace, sources);
    auto is_active = [&](const Value& output) { return active.contains(output); };
    return calls_backward_ || std::ranges::any_of(trace.outputs, is_active) ? active : ValueSet();
  };
  auto watched_in = [&](const Trace& trace) {
    ValueSet watched = targets;
    watched.insert(trace.outputs.begin(), trace.outputs.end());
    return watched;
  };
  if (may_have_softmax_attention(*claimed_)) {
    apply_keeping_views("softmax between matmuls", [&](const Trace& given) {
      bool takes_math_kernel = torch::bridge().allows_fused_attention();
      Trace trace = takes_math_kernel ? open_math_kernels(given) : given;
      return recognize_softmax(trace, active_in(trace), watched_in(trace), takes_math_kernel);
    });
  }
  apply_keeping_views("canonical attention", [&](const Trace& trace) {
    return canonicalize_attention(trace, active_in(trace), watched_in(trace), pads_caches);
  });
  auto cudnn = std::ranges::find(executors_, "cudnn", &Executor::name);
  claimed_ = &apply_keeping_views("choice of attention", [&](const Trace& trace) {
    ValueSet active = active_in(trace);
    kernels::Options options = kernel_options(trace);
    options.is_inference = active.empty() && !calls_backward_;
    return fusion::with_selections(options, [&](const kernels::Options& recording) {
      return fusion::select_attention(trace, active, recording, cudnn == executors_.end() ? nullptr : cudnn->implement);
    });
  });
}

Trace Pipeline::fuse_losses(const Trace& trace, ValueSet sources) const {
  auto is_enabled = [&](Device device) { return is_fused(executors_, device); };
  if (!may_have_cross_entropy(trace, is_enabled)) return trace;
  sources.merge(gradient_targets(trace));
  Trace recognized = recognize_losses(trace, values_requiring_grad(trace, sources), is_enabled);
  return chunk_losses(recognized, values_requiring_grad(recognized, sources));
}

// The caller may overwrite an input or an output before backward. Then that must raise if eager saved the tensor, and
// must do no harm otherwise.
Trace Pipeline::augment(const Trace& trace) {
  Trace to_all_ports = trace;  // The gradient of any may be asked for, even one that no input's depends on.
  std::copy_if(partition_->ports.begin() + std::ssize(trace.inputs), partition_->ports.end(),
               std::back_inserter(to_all_ports.inputs), [](const Value& port) { return static_cast<bool>(port); });
  Trace reverse = differentiate(to_all_ports, active_, default_cotangents(), torch::trace_pytorch_formula);
  ValueSet read = values_eager_saves(trace, eliminate_dead_code(reverse));
  JointTrace joint = join_traces(trace, reverse);
  std::vector<std::pair<Value, Value>> watched;  // Before and after CSE.
  auto classify = [&](const Value& original, const Value& value, bool may_copy) {
    if (read.contains(original)) {
      watched.emplace_back(original, value);
    } else if (may_copy) {
      saved_as_copies_.insert(value);
    }
  };
  ValueSet logits = logit_sources(trace);
  for (const Value& input : trace.inputs) classify(input, input, is_small(input) || !logits.contains(input));
  Aliases aliases(trace);
  ValueSet owned(trace.inputs.begin(), trace.inputs.end());
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    const Value& output = joint.forward.outputs[i];
    if (aliases.root(output) != output || !owned.insert(output).second) continue;  // Gets a copy.
    classify(trace.outputs[i], output, is_small(output));
  }
  Values& saved = saved_.values =
      choose_saved_values_within(joint, saved_as_copies_, sums_to_keep(joint.forward), memory_budget_);
  ValueMap<size_t> places;
  for (const Value& value : saved) places.emplace(value, places.size());
  for (const auto& [original, value] : watched) {
    auto [place, is_new] = places.emplace(value, saved.size());
    if (is_new) saved.push_back(value);
    saved_.watched[original] = place->second;
  }
  if (has_branches(*partition_)) {
    for (size_t place : watched_elsewhere(*partition_, find_saved_uses(), saved_)) {
      if (is_small(saved[place])) saved_as_copies_.insert(saved[place]);
    }
  }
  save_for_replay(values_eager_saves(trace, with_dropped_gradients(reverse)));
  planned_backward_ = joint.backward.ops;
  joint.forward.outputs.insert(joint.forward.outputs.end(), saved.begin(), saved.end());
  Trace augmented = eliminate_dead_code(joint.forward);
  return calls_backward_ ? recompute_in_backward(augmented, sums_to_keep(augmented), memory_budget_) : augmented;
}

void Pipeline::save_for_replay(const ValueSet& read) {
  Trace opened = open_for_autodiff(*functional_);
  auto save = [&](const Values& values) {
    for (const Value& value : values) {
      saved_.values.push_back(value);
      if (std::ranges::count(opened.inputs, value) > 0) saved_as_copies_.insert(value);
    }
  };
  if (std::ranges::any_of(opened.ops, [](const OpRef& op) { return op->is(prims::kWrite) || op->has(kRandom); }))
    save(snapshots_for_replay(opened, functional_active_, saved_.values, *claimed_));
  save(operands_for_replay(opened, read, saved_.values, *claimed_));
}

std::vector<SavedUse> Pipeline::find_saved_uses() const {
  return fulmen::find_saved_uses(*claimed_, *partition_, active_, saved_, torch::trace_pytorch_formula);
}

Values Pipeline::default_cotangents() const {
  Values cotangents;
  for (size_t i = 0; i < claimed_->outputs.size(); ++i) {
    TensorType type = claimed_->outputs[i].type();
    type.strides = preserved_strides(type);
    cotangents.push_back(active_.contains(claimed_->outputs[i]) ? make_cotangent(i, type) : Value());
  }
  return cotangents;
}

Pipeline::Backward Pipeline::backward(const BackwardScope& scope, const Values& cotangents) const {
  Backward result;
  result.log.run("autodiff and recomputation", [&] {
    ScopedTrace scoped(*partition_, scope, cotangents);
    Trace reverse = differentiate(scoped.trace, scoped.active, scoped.cotangents, torch::trace_pytorch_formula);
    for (size_t i = 0; i < reverse.outputs.size(); ++i) {
      if (reverse.outputs[i]) result.targets.push_back(scoped.sources[i]);
    }
    result.steps = std::move(scoped.steps);
    return own_results(close_backward(join_traces(*claimed_, reverse), saved_.values), result.targets.size(), {}, true);
  });
  if (std::ranges::any_of(executors_, &Executor::is_users)) {
    result.log.apply("users' executors", [&](const Trace& trace) {
      Trace claimed = canonicalize_matmuls(flatten(claim_operators(open_matmuls(trace), executors_, {})));
      return own_results(eliminate_common_subexpressions(claimed), result.targets.size(), {}, true);
    });
  }
  fuse(result.log);
  finish_backward(result.log);
  return result;
}

bool Pipeline::tunes_cublas() const {
  auto on_gpu = std::ranges::find_if(claimed_->inputs, [](const Value& input) { return input.device().is_cuda(); });
  return on_gpu != claimed_->inputs.end() && is_fused(executors_, on_gpu->device());
}

kernels::Options Pipeline::kernel_options(const Trace& flat) const {
  auto is_enabled = [this](Device device) { return is_fused(executors_, device); };
  auto is_on_gpu = [&](const OpRef& op) {
    return !op->results.empty() && op->result().device().is_cuda() && is_enabled(op->result().device());
  };
  kernels::Options options = read_options(std::ranges::any_of(flat.ops, is_on_gpu) ? query_gpu() : kernels::Gpu());
  options.enabled = is_enabled;
  options.is_inference = !is_differentiable_ && !calls_backward(flat);
  options.is_deterministic = torch::bridge().is_deterministic();
  return options;
}

// Backward would rather add them up again from their terms, which would keep the products from making them.
ValueSet Pipeline::sums_to_keep(const Trace& flat) const {
  return memory_budget_ ? ValueSet() : kernels::foldable_sums(flat, kernel_options(flat).target.gpu);
}

void Pipeline::run_users_passes(PassLog& log, bool follows_fusion) const {
  for (const Executor& executor : executors_) {
    if (!executor.pass || executor.follows_fusion != follows_fusion) continue;
    log.apply(executor.name, [&](const Trace& trace) {
      Trace result =
          executor.pass(open_matmuls(trace), is_differentiable_ ? std::optional(saved_.values.size()) : std::nullopt);
      return follows_fusion ? result : canonicalize_matmuls(std::move(result));
    });
  }
}

Values Pipeline::saved_outputs() const {
  const Values& outputs = forward_.last().outputs;
  return {outputs.end() - std::ssize(saved_.values), outputs.end()};
}

// The users' last passes may keep saved values in another form, as on the CPU. They must know them in both traces.
void Pipeline::finish_backward(PassLog& log) const {
  if (std::ranges::none_of(executors_, &Executor::follows_fusion)) return;
  log.apply("naming of saved values as in forward", [&](const Trace& trace) {
    Rewriter rewriter(trace);
    Values inputs = trace.inputs;
    for (size_t i = 0; i < fused_saved_.size(); ++i) {
      if (inputs[i].type() != fused_saved_[i].type() || std::ranges::count(inputs, fused_saved_[i]) > 0) continue;
      rewriter.replace(inputs[i], fused_saved_[i]);
      inputs[i] = fused_saved_[i];
    }
    for (const OpRef& op : trace.ops) rewriter.keep(op);
    Trace renamed = rewriter.finish();
    renamed.inputs = std::move(inputs);
    return renamed;
  });
  Values before = log.last().inputs;
  run_users_passes(log, true);
  Values saved = saved_outputs();
  for (size_t i = 0; i < saved.size(); ++i) {
    const Value& taken = log.last().inputs[i];
    if ((saved[i] == fused_saved_[i] && taken == before[i]) || torch::is_alike(saved[i], taken)) continue;
    torch::as_users_code([&] {
      torch::reject(cat("a transform has forward save ", saved[i].type(), " where backward takes ", taken.type()));
    });
  }
}

void Pipeline::fuse(PassLog& log) const {
  if (collectives::has_collectives(log.last())) log.apply("scheduling of collectives", schedule_collectives);
  run_users_passes(log, false);
  log.apply("padding of matmuls", [&](const Trace& trace) { return tunes_cublas() ? pad_matmuls(trace) : trace; });
  log.apply("substitution of known sizes", [](const Trace& trace) { return SizeSubstitution().apply(trace); });
  kernels::Options options = kernel_options(log.last());
  for (const fusion::Pass& pass : fusion::preparations())
    log.apply(pass.name, [&](const Trace& trace) { return pass.apply(trace, options); });
  log.apply("fusion", [&](const Trace& trace) {
    return fusion::with_selections(options, [&](const kernels::Options& recording) {
      return fusion::fuse(trace, recording, fusion::EarlierTraces::kCounted);
    });
  });
}

}  // namespace fulmen::driver

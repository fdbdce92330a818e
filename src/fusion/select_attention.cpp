#include "fusion/select_attention.h"

#include <algorithm>
#include <limits>

#include "kernels/attention/library_attention.h"
#include "kernels/choose.h"
#include "ops/backward.h"
#include "passes/aliases.h"
#include "passes/attention/canonicalize_attention.h"
#include "passes/attention/inline_elements.h"
#include "passes/attention/repeated_heads.h"
#include "passes/autodiff/inline_backward.h"
#include "passes/uses.h"

namespace fulmen::fusion {
namespace {

using kernels::Selection;
using kernels::Template;
using kernels::Verdict;
using ops::Attention;

// Beside a score, so low a bias leaves a weight of zero. It is about the lowest number of float16.
constexpr double kHighestFill = -65000;

const OpInfo kPlainAttention = {.module = "prims", .name = "attention", .target = "prims::attention"};

bool swaps_heads(const Op& op) {
  if (op.is(Family::kComposite) && op.body.size() == 1) return swaps_heads(*op.body[0]);
  return op.is(prims::kPermute) && op.args[1].dims() == Dims{0, 2, 1, 3};
}

bool is_computed_by_kernel(const Op& op) {
  if (!op.is(Family::kComposite)) return loops::is_fusible(op) && !op.is(Family::kView);
  return !op.body.empty() && is_computed_by_kernel(*op.body.back());
}

// A result with its heads within its positions needs no copy where the program swaps the two.
Shape swapped_strides(const Value& x) { return dense_strides(x.sizes(), {0, 2, 1, 3}); }

// One way to leave attention to templates: the op that would stay, and what is said of it and of its backward pass.
struct Proposal {
  Attention attention;
  std::vector<Selection> passes;
  double saving = -std::numeric_limits<double>::infinity();  // Over the libraries. Infinite if a choice is forced.
};

class AttentionSelector {
 public:
  AttentionSelector(const Trace& trace, ValueSet active, const kernels::Options& options, const CudnnCall& call_cudnn)
      : trace_(trace),
        result_(trace.without_ops()),
        b_(result_),
        uses_(trace),
        aliases_(trace),
        active_(std::move(active)),
        watched_(gradient_targets(trace)),
        options_(options),
        call_cudnn_(call_cudnn) {
    watched_.insert(trace.outputs.begin(), trace.outputs.end());
    if (!call_cudnn)
      std::erase_if(options_.templates, [](auto* each) { return each->name == kernels::kCudnnAttention; });
    for (const OpRef& op : trace.ops) {
      if (swaps_heads(*op) && uses_.count(op->args[0].tensor()) == 1 && is_contiguous(op->args[0].tensor().type()))
        swapped_.insert(op->args[0].tensor());
    }
    for (const OpRef& op : trace.ops) ops::is_attention(*op) && !op->body.empty() ? settle(*op) : b_.append(op);
  }

  Trace finish() { return std::move(result_); }

 private:
  void settle(const Op& op) {
    b_.at(op);
    Proposal best = propose(op, Attention::of(op));
    if (std::optional<Attention> inlined = with_inlined_mask(op)) {
      Proposal other = propose(op, *inlined, &best);
      if (other.saving >= std::max(best.saving, 0.0)) best = std::move(other);
    }
    bool is_ours = best.saving >= 0;
    for (Selection& pass : best.passes) {
      std::stable_partition(pass.verdicts.begin(), pass.verdicts.end(),
                            [&](auto& each) { return each.refusal.empty() && is_library(each) != is_ours; });
      if (options_.record != nullptr) options_.record->push_back(pass);
    }
    if (is_ours) return keep_whole(op, best);
    if (best.passes[0].verdicts[0].name == kernels::kCudnnAttention && give_to_cudnn(op)) return;
    for (const OpRef& inner : op.body) b_.append(inner);
  }

  bool is_library(const Verdict& verdict) const {
    auto found = std::ranges::find(options_.templates, verdict.name, &Template::name);
    return found == options_.templates.end() || (*found)->kind == Template::kLibrary;
  }

  bool needs_gradient(const Op& op) const { return active_.contains(op.result()); }

  // The libraries always read the mask as the program stores it, so their verdicts are those of `plain`.
  Proposal propose(const Op& op, Attention a, const Proposal* plain = nullptr) {
    a.gives_lse |= needs_gradient(op);
    Proposal proposal{a};
    kernels::Options options = options_;
    if (!options.enabled(op.result().device()))
      std::erase_if(options.templates, [](const Template* each) { return each->kind != Template::kLibrary; });
    for (const OpRef& pass : passes_of(op, a)) {
      std::vector<Verdict>& verdicts = proposal.passes.emplace_back(kernels::choose_alone(pass, options)).verdicts;
      if (plain == nullptr) continue;
      auto of_library = [&](const Verdict& verdict) { return is_library(verdict); };
      std::erase_if(verdicts, of_library);
      std::ranges::copy_if(plain->passes[proposal.passes.size() - 1].verdicts, std::back_inserter(verdicts),
                           of_library);
    }
    proposal.saving = saving_of(proposal.passes);
    return proposal;
  }

  double saving_of(const std::vector<Selection>& passes) const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    double saving = 0;
    for (const Selection& pass : passes) {
      auto best = [&](bool of_library) {
        return std::ranges::find_if(pass.verdicts,
                                    [&](auto& each) { return each.refusal.empty() && is_library(each) == of_library; });
      };
      auto own = best(false);
      auto library = best(true);
      if (own == pass.verdicts.end() || options_.forced.contains(library->name)) return -kInfinity;
      saving += options_.forced.contains(own->name) ? kInfinity : library->time - own->time;
    }
    return saving;
  }

  // The op as it would stay whole, and its backward op if it needs one.
  std::vector<OpRef> passes_of(const Op& op, const Attention& a) {
    std::vector<OpRef> passes = {std::make_shared<const Op>(whole(op, a))};
    if (!needs_gradient(op)) return passes;
    auto derive = [&] {
      Backward d{b_,
                 *passes[0],
                 {b_.new_value(passes[0]->result().type()), Value()},
                 [&](const Value& x) { return active_.contains(x); },
                 [](const Value&, const Value&) {}};
      ops::kAttention.derivative(d);
    };
    std::ranges::copy_if(b_.collect(derive), std::back_inserter(passes),
                         [](const OpRef& part) { return part->is(ops::kAttentionBackward); });
    return passes;
  }

  Op whole(const Op& op, const Attention& a) {
    Op kept = op;
    kept.args = a.args();
    kept.body.clear();
    if (a.is_backward()) return kept;
    TensorType output = op.result().type();
    output.strides = swapped_strides(op.result());
    if (swapped_.contains(op.result()) && !same_layout(output, op.result().type()))
      kept.results[0] = b_.new_value(output);
    if (a.gives_lse && kept.results.size() == 1) kept.results.push_back(b_.new_value(op.info->shape(kept.args)[1]));
    return kept;
  }

  void keep_whole(const Op& op, const Proposal& proposal) {
    Op kept = *proposal.passes[0].op;
    if (needs_gradient(op) && proposal.attention.args().tensors() != op.args.tensors()) {
      // What an inlined mask follows from was no operand of eager's attention.
      Values operands = op.args.tensors();
      kept.args = kept.args.with_tensors(
          [&](const Value& x) { return std::ranges::count(operands, x) > 0 ? x : unsaved(b_, x); });
    }
    if (needs_gradient(op) && proposal.attention.is_written_out) {
      // Eager may have saved only what follows from an input.
      auto is_input = [&](const Value& x) { return uses_.producer(aliases_.root(x)) == nullptr; };
      kept.args = kept.args.with_tensors([&](const Value& x) { return is_input(x) ? unsaved(b_, x) : x; });
    }
    auto settled = std::make_shared<kernels::Settled>();
    for (const Selection& pass : proposal.passes) settled->templates.push_back(pass.verdicts[0].name);
    settled->earlier = op.attachment;
    kept.attachment = std::move(settled);
    Value output = kept.result();
    b_.append(std::move(kept));
    if (output != op.result()) bind(op.result(), output);
  }

  std::optional<Attention> with_inlined_mask(const Op& op) {
    Attention a = Attention::of(op);
    Value mask = a.dense_mask();
    Value bias = a.dense_bias();
    if ((!mask && !bias) || a.is_written_out || !options_.enabled(a.queries.device())) return std::nullopt;
    if (!inliner_) inliner_.emplace(trace_, active_, watched_);
    std::optional<ElementInliner::Filled> filled = bias && !a.mask ? inliner_->as_filled(bias) : std::nullopt;
    if (filled && filled->number <= kHighestFill && (filled->otherwise == Arg(0.0) || filled->otherwise == Arg(0))) {
      mask = filled->condition;
      a.score.reset();
      a.spreads_nans = true;
      if (filled->number > dynamic_cast<const PytorchAttention&>(*op.attachment).hiding_score())
        a.fill = filled->number;
    }
    std::optional<Subtrace> function = mask ? inliner_->mask_function(mask) : inliner_->bias_function(bias);
    std::optional<Subtrace>& place = mask ? a.mask : a.score;
    if (!function || function == place) return std::nullopt;
    place = std::move(function);
    return a;
  }

  // cuDNN lays its result out like the queries, which the kernel that computes them can store in any order.
  bool give_to_cudnn(const Op& op) {
    Attention a = Attention::of(op);
    const auto& library = dynamic_cast<const PytorchAttention&>(*op.attachment);
    const Op* maker = uses_.private_producer(a.queries);
    bool moves_queries = swapped_.contains(op.result()) && maker != nullptr && is_computed_by_kernel(*maker) &&
                         options_.enabled(a.queries.device());
    if (!moves_queries && !library.repeats_keys) return false;
    std::optional<Values> results;
    std::vector<OpRef> calls = b_.collect([&] {
      Value queries = moves_queries ? ops::copy(b_, a.queries, swapped_strides(a.queries)) : a.queries;
      if (active_.contains(a.queries)) active_.insert(queries);
      Op call = b_.draft(kPlainAttention, {queries, a.keys, a.values, a.is_causal(), a.scale});
      call.results = op.results;
      results = call_cudnn_(b_, call, active_);
    });
    if (!results) return false;
    for (const OpRef& call : calls) b_.append(call);
    bind(op.result(), results->front());
    return true;
  }

  void bind(const Value& result, const Value& computed) {
    Op copy = b_.draft(prims::kCopy, {computed, result.strides()});
    copy.results = {result};
    b_.append(std::move(copy));
  }

  const Trace& trace_;
  Trace result_;
  Builder b_;
  SoleUses uses_;
  Aliases aliases_;
  ValueSet active_, watched_;
  kernels::Options options_;
  const CudnnCall& call_cudnn_;
  std::optional<ElementInliner> inliner_;
  ValueSet swapped_;  // Contiguous values whose only use swaps their heads and positions.
};

}  // namespace

Trace select_attention(const Trace& trace, const ValueSet& active, const kernels::Options& options,
                       const CudnnCall& call_cudnn) {
  return AttentionSelector(trace, active, options, call_cudnn).finish();
}

}  // namespace fulmen::fusion

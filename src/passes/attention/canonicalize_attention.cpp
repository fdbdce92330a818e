#include "passes/attention/canonicalize_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "passes/attention/repeated_heads.h"

namespace fulmen {
namespace {

using ops::Attention;
using enum Attention::Dim;

// Where an operator has its arguments. Keys and values follow the queries, and `is_causal` follows the dropout.
struct Signature {
  std::string_view target;
  std::optional<PytorchAttention::Kernel> kernel;
  size_t queries, dropout;
  std::optional<size_t> mask;  // Otherwise a keyword.
};
constexpr std::array<Signature, 6> kSignatures = {{
    {"aten::scaled_dot_product_attention", {}, 0, 4, 3},
    {"aten::_scaled_dot_product_flash_attention", PytorchAttention::kFlash, 0, 3},
    {"aten::_scaled_dot_product_efficient_attention", PytorchAttention::kEfficient, 0, 5, 3},
    {"aten::_scaled_dot_product_cudnn_attention", PytorchAttention::kCudnn, 0, 5, 3},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", PytorchAttention::kCpu, 0, 3},
    {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", PytorchAttention::kCpu, 1, 6},
}};

const Signature* signature_of(const Op& op) {
  const auto* found = std::ranges::find(kSignatures, op.info->target, &Signature::target);
  return found == kSignatures.end() ? nullptr : found;
}

// The op itself, or one beneath it.
const Op* kernel_call(const Op& op) {
  if (const Signature* signature = signature_of(op); signature != nullptr && signature->kernel) return &op;
  if (!op.is(Family::kComposite) || op.info->derivative || op.info->calls_first_argument) return nullptr;
  for (const OpRef& inner : op.body) {
    if (const Op* call = kernel_call(*inner)) return call;
  }
  return nullptr;
}

double number_or(const Arg& option, double usual) {
  require(!option.is_symbolic());
  return option.is_none() ? usual : option.number();
}

void require_heads(const Attention& a) {
  for (const Value& x : {a.queries, a.keys, a.values}) {
    require(x.rank() == 4 && x.dtype() == a.queries.dtype() && x.size(kBatch) == a.queries.size(kBatch));
  }
  require(a.keys.size(kHeads) == a.values.size(kHeads) && a.keys.size(kPositions) == a.values.size(kPositions));
  require(a.keys.size(kFeatures) == a.queries.size(kFeatures) && a.queries.size(kFeatures).is_constant());
  const Expr& groups = a.keys.size(kHeads);
  require(groups == a.queries.size(kHeads) || (groups != 0 && floor_mod(a.queries.size(kHeads), groups) == 0));
}

bool broadcasts_to(const Value& x, const Shape& sizes) {
  auto fits = [](const Expr& own, const Expr& whole) { return own == 1 || own == whole; };
  return x.rank() <= std::ssize(sizes) && std::ranges::equal(x.sizes(), std::span(sizes).last(x.rank()), fits);
}

// What the op makes of the false elements of a boolean mask, or 0.
double fill_in(const Op& op) {
  double lowest = op.is(prims::kFull) && op.args[1].is<double>() ? op.args[1].number() : 0;
  for (const OpRef& inner : op.body) lowest = std::min(lowest, fill_in(*inner));
  return lowest;
}

class Canonicalizer {
 public:
  Canonicalizer(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool has_padding)
      : result_(trace.without_ops()),
        b_(result_),
        repeated_(trace, watched),
        active_(active),
        has_padding_(has_padding),
        read_(trace.outputs.begin(), trace.outputs.end()) {
    note_reads(trace.ops);
    for (const OpRef& op : trace.ops) visit(op);
  }

  Trace finish() { return std::move(result_); }

 private:
  void note_reads(const std::vector<OpRef>& ops) {
    for (const OpRef& op : ops) {
      for (const Value& operand : op->args.tensors()) read_.insert(operand);
      if (!op->body.empty()) read_.insert(op->results.begin(), op->results.end());
      note_reads(op->body);
    }
  }

  void visit(const OpRef& op) {
    const Op* call = kernel_call(*op);
    if (call != nullptr && signature_of(*op) != nullptr) {
      try {
        for (const OpRef& part : b_.at(*call).collect([&] { rewrite(op, *call); })) b_.append(part);
        return;
      } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): PyTorch runs it.
      }
    }
    if (call != nullptr && call != op.get()) {
      for (const OpRef& inner : op->body) visit(inner);
      return;
    }
    b_.append(op);
  }

  void rewrite(const OpRef& op, const Op& call) {
    const Signature& signature = *signature_of(*op);
    auto library = std::make_shared<PytorchAttention>();
    library->kernel = signature_of(call)->kernel.value_or(PytorchAttention::kFlash);
    bool needs_gradient = std::ranges::any_of(op->results, [&](const Value& x) { return active_.contains(x); });
    Attention a = describe(*op, signature, library->kernel);
    require(!needs_gradient || !a.is_backward());
    Values results = a.is_backward() || a.gives_lse ? op->results : Values{op->result()};

    Trace scratch = b_.scratch_trace();
    Rewriter body(scratch);
    // The CPU's backward pass has a task for each head of the keys, and more of them keep more threads busy.
    if (!a.is_backward() && (a.queries.device().is_cuda() || !needs_gradient))
      library->repeats_keys = repeated_.read_originals(a, b_, body, call, needs_gradient);
    if (Value mask = a.dense_mask(); mask && needs_gradient) {
      body.replace(mask, unsaved(b_, mask));
      a.mask = ops::reading_mask(body.lookup(mask));
    }
    body.keep(op);

    Op whole = b_.draft(a.is_backward() ? ops::kAttentionBackward : ops::kAttention, a.args());
    whole.results = std::move(results);
    whole.constant_results = op->constant_results;
    whole.body = body.finish().ops;
    whole.attachment = std::move(library);
    b_.append(std::move(whole));
  }

  Attention describe(const Op& op, const Signature& signature, PytorchAttention::Kernel kernel) {
    const Args& args = op.args;
    size_t first = signature.queries;
    Attention a{args[first].tensor(), args[first + 1].tensor(), args[first + 2].tensor()};
    require_heads(a);
    a.scale = number_or(args.keyword("scale"), 1 / std::sqrt(static_cast<double>(a.queries.size(kFeatures).value())));
    a.dropout = number_or(args[signature.dropout], 0);
    if (number_or(args[signature.dropout + 1], 0) != 0) {
      // With unequal lengths, flash attention's diagonal ends in the last corner. Others' starts in the first.
      require(kernel != PytorchAttention::kFlash || a.queries.size(kPositions) == a.keys.size(kPositions));
      require(static_cast<float>(a.scale) > 0);  // Some kernels scale the infinities that hide later keys.
      a.mask = ops::causal_mask();
    }
    if (Value mask = (signature.mask ? args[*signature.mask] : args.keyword("attn_mask")).tensor_or_none()) {
      require(broadcasts_to(mask, a.score_sizes()) && mask.device() == a.queries.device());
      a.has_padding = has_padding_;
      if (mask.dtype() == DType::kBool) {
        a.fill = fill_in(op);
        require(!a.mask && a.fill < 0);
        a.mask = ops::reading_mask(mask);
        a.spreads_nans = true;
      } else {
        require(math_type(mask.dtype()) == math_type(a.queries.dtype()));
        a.score = ops::adding_bias(mask);
      }
    }
    if (first > 0) {
      a.output_gradient = args[0].tensor();
      a.output = args[4].tensor();
      a.lse = args[5].tensor();
      require(op.results.size() == 3 && a.output.sizes() == a.queries.sizes());
    } else {
      // Only the CPU's second result is a plain log-sum-exp.
      a.gives_lse = std::any_of(op.results.begin() + 1, op.results.end(), [&](auto& x) { return read_.contains(x); });
      require(!a.gives_lse || kernel == PytorchAttention::kCpu);
    }
    std::vector<TensorType> types = ops::kAttention.shape(a.args());
    for (size_t i = 0; i < types.size(); ++i) require(types[i].sizes == op.results[i].sizes());
    return a;
  }

  Trace result_;
  Builder b_;
  RepeatedHeads repeated_;
  const ValueSet& active_;
  bool has_padding_;
  ValueSet read_;
};

}  // namespace

bool has_attention(const Trace& trace) {
  return std::ranges::any_of(trace.ops, [](const OpRef& op) { return kernel_call(*op) != nullptr; });
}

Trace canonicalize_attention(const Trace& trace, const ValueSet& active, const ValueSet& watched, bool has_padding) {
  return Canonicalizer(trace, active, watched, has_padding).finish();
}

}  // namespace fulmen

#include "kernels/attention/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::kernels {
namespace {

// Each query position reads the keys anew.
constexpr int64_t kMaxQueries = 4;

// Where one block must read all the keys of a query, PyTorch's kernels that split them win by estimate with more keys
// than this, unless there are queries for every multiprocessor.
constexpr int64_t kMaxUnsplitKeys = 1024;
constexpr int64_t kBusyQueries = 128;

// A thread holds eight features, and the threads of a key are in one warp.
constexpr int64_t kFeatureUnit = 8;
constexpr int64_t kMaxFeatures = 256;

// With more queries, tiles of them run on tensor cores. PyTorch's kernels take longer to start but read less, and by
// estimate win from this many multiplications on.
constexpr int64_t kMaxTiledWork = 1 << 27;
constexpr int64_t kMaxTiledKeys = 1024;
constexpr int64_t kMaxTiledFeatures = 128;

// (queries, keys, values, additive mask or None, scale, is_causal)
const OpInfo kAttend = {.module = "fusion", .name = "attend"};

// Where an operator has its arguments. `is_causal` follows the dropout.
struct Signature {
  std::string_view target;
  int mask, dropout;
  bool splits_keys = true;
};
constexpr std::array<Signature, 4> kSignatures = {{
    {"aten::_scaled_dot_product_flash_attention", kNone, 3},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", kNone, 3},
    {"aten::_scaled_dot_product_efficient_attention", 3, 5, false},
    {"aten::_scaled_dot_product_cudnn_attention", 3, 5},
}};

bool is_at_most(const Expr& size, int64_t limit) {
  return size.is_constant() && size.value() > 0 && size.value() <= limit;
}

bool is_off(const Arg& option) { return option.is_none() || (!option.is_symbolic() && option.number() == 0); }

bool has_few_queries(const Value& q, bool is_causal) { return !is_causal && is_at_most(q.size(2), kMaxQueries); }

bool needs_split_keys(const Value& q, const Value& k) {
  return !is_at_most(k.size(2), kMaxUnsplitKeys) && (q.size(0) * q.size(1) * q.size(2)).estimate() < kBusyQueries;
}

bool suits_tiles(const Value& q, const Value& k, const Gpu& gpu) {
  return gpu.has_mma && is_half(q.dtype()) && is_at_most(q.size(3), kMaxTiledFeatures) &&
         is_at_most(k.size(2), kMaxTiledKeys) && is_at_most(q.numel() * k.size(2), kMaxTiledWork);
}

void require_supported(const Value& q, const Value& k, const Value& v, const Value& result) {
  require(is_half(q.dtype()) || q.dtype() == DType::kF32);
  for (const Value& x : {q, k, v, result}) {
    require(x.rank() == 4 && x.dtype() == q.dtype() && x.device() == q.device());
    require(x.size(0) == q.size(0) && x.size(1).is_constant() && x.size(1) != 0);
    require(x.size(3) == q.size(3) && x.strides()[3] == 1);
  }
  require(is_at_most(q.size(3), kMaxFeatures));
  require(q.size(3).value() % kFeatureUnit == 0 && k.sizes() == v.sizes() && result.sizes() == q.sizes());
  require(q.size(1).value() % k.size(1).value() == 0);
}

class AttentionRewriter {
 public:
  AttentionRewriter(const Trace& trace, const Options& options)
      : options_(options), made_by_(producers(trace)), read_(trace.outputs.begin(), trace.outputs.end()) {
    for (const OpRef& op : trace.ops) {
      for (const Value& operand : op->args.tensors()) read_.insert(operand);
    }
  }

  void rewrite(Builder& b, const Op& op, const Signature& signature) const {
    const Args& args = op.args;
    const Value& q = args[0].tensor();
    Value k = args[1].tensor();
    Value v = args[2].tensor();
    require_supported(q, k, v, op.result());
    require(is_off(args[signature.dropout]) && !args.keyword("scale").is_symbolic());
    bool is_causal = !is_off(args[signature.dropout + 1]);
    // With unequal lengths, PyTorch's kernels differ in the corner from which the diagonal runs.
    require(has_few_queries(q, is_causal) ||
            (suits_tiles(q, k, options_.target.gpu) && (!is_causal || q.size(2) == k.size(2))));
    require(options_.allows(has_few_queries(q, is_causal) ? "decode_attention" : "tiled_attention"));
    require(options_.target.gpu.has_clusters || !signature.splits_keys || !needs_split_keys(q, k));
    require(std::none_of(op.results.begin() + 1, op.results.end(), [&](const Value& x) { return read_.contains(x); }));
    Value mask = (signature.mask == kNone ? args.keyword("attn_mask") : args[signature.mask]).tensor_or_none();
    if (mask) {
      Shape scores = {q.size(0), q.size(1), q.size(2), k.size(2)};
      require(mask.rank() <= 4 && mask.dtype() == q.dtype() && mask.device() == q.device());
      for (int back = 1; back <= mask.rank(); ++back)
        require(mask.size(-back) == 1 || mask.size(-back) == scores[4 - back]);
      mask = ops::broadcast(b, mask, scores);
    }
    if (Value keys = repeated(k), values = repeated(v); keys && values && keys.sizes() == values.sizes()) {
      k = ops::squeeze(b, ops::slice(b, keys, 2, 0, 1), {2});
      v = ops::squeeze(b, ops::slice(b, values, 2, 0, 1), {2});
    }
    double usual_scale = 1 / std::sqrt(static_cast<double>(q.size(3).value()));
    Op attend = b.draft(
        kAttend,
        {q, k, v, mask, args.keyword("scale").is_none() ? usual_scale : args.keyword("scale").number(), is_causal});
    attend.results = {op.result()};
    b.append(std::move(attend));
  }

 private:
  Value operand(const Value& x, const OpInfo& maker) const {
    auto found = x ? made_by_.find(x) : made_by_.end();
    return found != made_by_.end() && found->second->is(maker) ? found->second->args[0].tensor() : Value();
  }

  // The [batch, groups, repeats, positions, features] that `x` is a copy of, if all its repeats are the same memory.
  Value repeated(const Value& x) const {
    Value grouped = operand(operand(x, prims::kReshape), prims::kCopy);
    if (!grouped || grouped.rank() != 5 || grouped.strides()[2] != 0 || grouped.strides()[4] != 1) return {};
    Shape merged = {grouped.size(0), grouped.size(1) * grouped.size(2), grouped.size(3), grouped.size(4)};
    return merged == x.sizes() ? grouped : Value();
  }

  const Options& options_;
  ValueMap<const Op*> made_by_;
  ValueSet read_;
};

template <class Kernel>
struct AttentionTemplate final : Template {
  AttentionTemplate(std::string_view name, bool takes_few) : Template(name, kSmallStepKernel), takes_few(takes_few) {}

  bool handles(const Op& op) const override { return op.is(kAttend); }

  Answer propose(const Site& site) const override {
    if (has_few_queries(site.op().args[0].tensor(), site.op().args[5].as<bool>()) != takes_few)
      return Refusal{takes_few ? "there are many queries, or they are causal" : "there are few queries"};
    return Candidates{{.time = site.kernel_time(), .build = [&site] { return build(site); }}};
  }

  static Launch build(const Site& site) {
    const Args& args = site.op().args;
    Launch launch = join_launches({&site.launch()});
    auto kernel = std::make_shared<Kernel>();
    size_t argument = 0;
    for (Window* window : {&kernel->q, &kernel->k, &kernel->v, &kernel->mask})
      *window = window_of(launch, site.graph, args[argument++].tensor_or_none());
    kernel->result = window_of(launch, site.graph, site.op().result());
    kernel->scale = args[4].number();
    kernel->is_causal = args[5].as<bool>();
    launch.program.kept = args[0].tensor().size(0);
    launch.instance = kernel;
    return launch;
  }

  bool takes_few;
};

}  // namespace

Trace take_over_attention(const Trace& trace, const Options& options) {
  if (!options.is_inference) return trace;
  AttentionRewriter rewriter(trace, options);
  Trace result = trace.without_ops();
  Builder b(result);
  bool has_changed = false;
  for (const OpRef& op : trace.ops) {
    const auto* signature = std::ranges::find(kSignatures, op->info->target, &Signature::target);
    if (signature == kSignatures.end() || !op->result().device().is_cuda() || !options.enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    try {
      for (const OpRef& part : b.at(*op).collect([&] { rewriter.rewrite(b, *op, *signature); })) b.append(part);
      has_changed = true;
    } catch (const Declined&) {
      b.append(op);
    }
  }
  return has_changed ? eliminate_dead_code(result) : result;
}

const Template& decode_attention_template() {
  static const AttentionTemplate<DecodeAttention> kTemplate("decode_attention", true);
  return kTemplate;
}

const Template& tiled_attention_template() {
  static const AttentionTemplate<TiledAttention> kTemplate("tiled_attention", false);
  return kTemplate;
}

}  // namespace fulmen::kernels

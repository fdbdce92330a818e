#include "fusion/cpu_attention.h"

#include <algorithm>
#include <cmath>

#include "fusion/guess.h"

namespace fulmen::fusion {
namespace {

constexpr std::string_view kForward = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kBackward = "aten::_scaled_dot_product_flash_attention_for_cpu_backward";

// The widest panel of any processor.
constexpr int64_t kFeatureUnit = 32;

// Multiplications for the scores. Less saves too little to be worth compiling for.
constexpr double kLeastWork = 1 << 22;

// With fewer, most lanes of the vectors would idle.
constexpr int64_t kLeastQueries = 16;

// PyTorch multiplies faster, but skips hidden keys only in blocks of 512.
constexpr int64_t kMostKeys = 512;

struct Attention {
  Program::Form form;
  Values tensors;  // By CpuAttentionWindow.
  Arg scale;
};

bool is_set(const Arg& option) { return !option.is_none() && option.number() != 0; }

// PyTorch scales the infinities that hide later keys, so only a positive scale means the same to it.
std::optional<Attention> as_causal_attention(const Op& op) {
  bool is_forward = op.info->target == kForward && op.results.size() == 2;
  if (!is_forward && (op.info->target != kBackward || op.results.size() != 3)) return std::nullopt;
  const Arg& dropout = op.args[is_forward ? 3 : 6];
  const Arg& is_causal = op.args[is_forward ? 4 : 7];
  const Arg& scale = op.args.keyword("scale");
  if (dropout.is_symbolic() || is_causal.is_symbolic() || scale.is_symbolic()) return std::nullopt;
  if (is_set(dropout) || !is_set(is_causal) || !op.args.keyword("attn_mask").is_none()) return std::nullopt;
  if (!scale.is_none() && !(static_cast<float>(scale.number()) > 0)) return std::nullopt;
  Values tensors = op.args.tensors();
  if (!is_forward) std::rotate(tensors.begin(), tensors.begin() + 1, tensors.end());  // The gradient goes last.
  tensors.insert(tensors.end(), op.results.begin(), op.results.end());
  return Attention{is_forward ? Program::kCpuAttention : Program::kCpuAttentionGradients, std::move(tensors), scale};
}

bool is_positive_constant(const Expr& size) { return size.is_constant() && size.value() > 0; }

bool has_supported_tensors(const Values& tensors) {
  const Value& q = tensors[kCpuQueries];
  const Value& k = tensors[kCpuKeys];
  if (q.rank() != 4 || k.rank() != 4 || q.size(0) != k.size(0) || q.size(3) != k.size(3)) return false;
  if (!std::ranges::all_of(Shape{q.size(1), k.size(1), q.size(3)}, is_positive_constant)) return false;
  int64_t features = q.size(3).value();
  if (features % kFeatureUnit != 0 || features > kMostCpuFeatures || q.size(1).value() % k.size(1).value() != 0)
    return false;
  for (size_t window = 0; window < tensors.size(); ++window) {
    const Value& x = tensors[window];
    if (x.dtype() != DType::kF32 || x.device().is_cuda()) return false;
    bool is_like_keys = window == kCpuKeys || window == kCpuValues || window >= kCpuKeyGradient;
    Shape sizes = (is_like_keys ? k : q).sizes();
    if (window == kCpuLogSums) sizes.pop_back();
    if (x.sizes() != sizes) return false;
    if (window != kCpuLogSums && window != kCpuOutputGradient && x.strides()[3] != 1) return false;
  }
  return true;
}

bool is_worthwhile(const Value& q, const Value& k) {
  int64_t queries = guess(q.size(2));
  int64_t keys = guess(k.size(2));
  return queries >= kLeastQueries && queries <= keys && keys <= kMostKeys &&
         static_cast<double>(guess(q.numel())) * static_cast<double>(keys) >= kLeastWork;
}

Launch attention_launch(const Launch& launch, const Graph& graph, const Attention& attention) {
  Launch kernel = join_launches(attention.form, {&launch});
  add_windows(kernel, graph, attention.tensors);
  const Value& q = attention.tensors[kCpuQueries];
  kernel.program.kept = q.size(0);
  kernel.program.scale =
      attention.scale.is_none() ? 1 / std::sqrt(static_cast<double>(q.size(3).value())) : attention.scale.number();
  return kernel;
}

}  // namespace

void fuse_cpu_attention(Launches& launches, const Graph& graph, const std::function<bool(Device)>& enabled) {
  for (Launch& launch : launches) {
    std::optional<Attention> attention = launch.op == nullptr ? std::nullopt : as_causal_attention(*launch.op);
    if (!attention || !has_supported_tensors(attention->tensors)) continue;
    const Value& q = attention->tensors[kCpuQueries];
    if (is_worthwhile(q, attention->tensors[kCpuKeys]) && enabled(q.device()))
      launch = attention_launch(launch, graph, *attention);
  }
}

}  // namespace fulmen::fusion

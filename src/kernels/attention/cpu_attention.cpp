#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/cpu_writer.h"
#include "kernels/template.h"
#include "ops/known.h"

namespace fulmen::kernels {
namespace {

// Forward has the first six. All are [batch, heads, positions, features], except that the log-sum-exp has no features
// and the mask has keys.
enum CpuAttentionWindow : uint8_t {
  kCpuQueries,
  kCpuKeys,
  kCpuValues,
  kCpuMask,
  kCpuOutput,
  kCpuLogSums,
  kCpuOutputGradient,
  kCpuQueryGradient,
  kCpuKeyGradient,
  kCpuValueGradient
};

// A forward task is this many queries of one head. A backward task is one head of the keys.
constexpr int64_t kTaskQueries = 32;
constexpr int64_t kMostCpuFeatures = 256;
constexpr int64_t kScratchBytes = 184 << 10;

constexpr std::string_view kForward = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kBackward = "aten::_scaled_dot_product_flash_attention_for_cpu_backward";

// The widest panel of any processor.
constexpr int64_t kFeatureUnit = 32;

// Multiplications for the scores. Less saves too little to be worth compiling for.
constexpr double kLeastWork = 1 << 22;

// With fewer, most lanes of the vectors would idle.
constexpr int64_t kLeastQueries = 16;

// PyTorch skips hidden keys only in blocks of this many.
constexpr int64_t kLibraryBlock = 512;

// Each panel of queries reads all keys again, which costs more than it gains once they leave the caches.
constexpr int64_t kMostKeys = 4096;

struct Attention {
  bool is_forward;
  Values tensors;  // By CpuAttentionWindow.
  Arg scale;
  bool is_causal;
};

bool is_set(const Arg& option) { return !option.is_none() && option.number() != 0; }

// PyTorch scales the infinities that hide later keys, so only a positive scale means the same to it.
std::optional<Attention> as_attention(const Op& op) {
  if (ops::is_left_to_pytorch(kForward)) return std::nullopt;
  bool is_forward = op.info->target == kForward && op.results.size() == 2;
  if (!is_forward && (op.info->target != kBackward || op.results.size() != 3)) return std::nullopt;
  const Arg& dropout = op.args[is_forward ? 3 : 6];
  const Arg& is_causal = op.args[is_forward ? 4 : 7];
  const Arg& scale = op.args.keyword("scale");
  if (dropout.is_symbolic() || is_causal.is_symbolic() || scale.is_symbolic()) return std::nullopt;
  const Arg& mask = op.args.keyword("attn_mask");
  if (is_set(dropout) || (is_set(is_causal) && !mask.is_none())) return std::nullopt;
  if (!scale.is_none() && !(static_cast<float>(scale.number()) > 0)) return std::nullopt;
  Values tensors = op.args.tensors();
  if (!mask.is_none()) tensors.pop_back();
  if (!is_forward) std::rotate(tensors.begin(), tensors.begin() + 1, tensors.end());  // The gradient goes last.
  tensors.insert(tensors.begin() + kCpuMask, mask.is_none() ? Value() : mask.tensor());
  tensors.insert(tensors.end(), op.results.begin(), op.results.end());
  return Attention{is_forward, std::move(tensors), scale, is_set(is_causal)};
}

bool is_positive_constant(const Expr& size) { return size.is_constant() && size.value() > 0; }

bool is_mask_for(const Value& mask, const Value& q, const Value& k) {
  Shape scores = {q.size(0), q.size(1), q.size(2), k.size(2)};
  if (mask.rank() == 2) scores.erase(scores.begin(), scores.begin() + 2);
  return std::ranges::equal(mask.sizes(), scores,
                            [](const Expr& own, const Expr& whole) { return own == 1 || own == whole; });
}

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
    if (x && (x.dtype() != DType::kF32 || x.device().is_cuda())) return false;
    if (window == kCpuMask) continue;
    bool is_like_keys = window == kCpuKeys || window == kCpuValues || window >= kCpuKeyGradient;
    Shape sizes = (is_like_keys ? k : q).sizes();
    if (window == kCpuLogSums) sizes.pop_back();
    if (x.sizes() != sizes) return false;
    if (window != kCpuLogSums && window != kCpuOutputGradient && x.strides()[3] != 1) return false;
  }
  return !tensors[kCpuMask] || is_mask_for(tensors[kCpuMask], q, k);
}

bool is_worthwhile(const Attention& attention, bool multiplies_faster) {
  const Value& q = attention.tensors[kCpuQueries];
  const Value& k = attention.tensors[kCpuKeys];
  int64_t queries = guess(q.size(2));
  int64_t keys = guess(k.size(2));
  bool skips_more = attention.is_causal && queries <= keys && keys <= kLibraryBlock;
  // The library spreads the products of a lone task over all threads.
  bool is_lone_task = !attention.is_forward && k.size(0) * k.size(1) == 1;
  bool gains_by_products = multiplies_faster && keys <= kMostKeys && !is_lone_task;
  return (skips_more || gains_by_products) && queries >= kLeastQueries &&
         static_cast<double>(guess(q.numel())) * static_cast<double>(keys) >= kLeastWork;
}

struct CpuAttention final : CpuInstance {
  std::vector<Window> windows;  // By CpuAttentionWindow.
  double scale = 1;
  bool is_forward = true, is_causal = false;

  void fields(Fields& f) override { f(windows, scale, is_forward, is_causal); }

  void write(CpuWriter& out) const override {
    const Shape& queries = windows[kCpuQueries].sizes;
    const Shape& keys = windows[kCpuKeys].sizes;
    int64_t scale_bits = std::bit_cast<uint32_t>(static_cast<float>(scale));
    for (const Expr& number : Shape{queries[1], keys[1], queries[2], keys[2], queries[3], scale_bits,
                                    int64_t{is_causal}, int64_t{windows[kCpuMask].is_stored()}})
      out.source.indices.pass(number);
    for (const Window& window : windows) out.pass(window, 4);
    out.source.name = is_forward ? "fulmen_attention" : "fulmen_attention_gradients";
    out.source.tasks = queries[0] * (is_forward ? queries[1] * divide_up(queries[2], kTaskQueries) : keys[1]);
    out.source.work = product(queries) * keys[2];
    out.source.scratch_bytes = kScratchBytes;
    out.source.prelude += cat("constexpr int kTaskQueries = ", kTaskQueries, ", kMostFeatures = ", kMostCpuFeatures,
                              ", kScratchBytes = ", kScratchBytes, ";\n");
    out.include("kernels/attention/cpu_attention.inc");
    out.line(is_forward ? "fm_attend_tasks" : "fm_attention_gradient_tasks",
             "(buffers, numbers, scratch, begin, end);");
  }
};

Launch attention_launch(const Site& site, const Attention& attention) {
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<CpuAttention>();
  for (const Value& tensor : attention.tensors) kernel->windows.push_back(window_of(launch, site.graph, tensor));
  const Value& q = attention.tensors[kCpuQueries];
  Window& mask = kernel->windows[kCpuMask];
  if (mask.sizes.size() == 2) {
    mask.sizes.insert(mask.sizes.begin(), 2, 1);
    mask.strides.insert(mask.strides.begin(), 2, 0);
  }
  kernel->is_forward = attention.is_forward;
  kernel->is_causal = attention.is_causal;
  kernel->scale =
      attention.scale.is_none() ? 1 / std::sqrt(static_cast<double>(q.size(3).value())) : attention.scale.number();
  launch.program.kept = q.size(0);
  launch.instance = kernel;
  return launch;
}

struct CpuAttentionTemplate final : Template {
  CpuAttentionTemplate() : Template("cpu_attention", kKernel) {}

  bool handles(const Op& op) const override {
    return (op.info->target == kForward || op.info->target == kBackward) && !op.result().device().is_cuda();
  }

  Answer propose(const Site& site) const override {
    const Cpu& cpu = site.target.cpu;
    std::optional<Attention> attention = as_attention(site.op());
    if (!attention || !has_supported_tensors(attention->tensors)) return Refusal{"it does not take such arguments"};
    if (cpu.vector_bits < 256) return Refusal{"the processor's vectors are narrow"};
    // A BLAS that is not tuned is still as fast as vectors of 256 bits.
    if (!site.is_forced && !is_worthwhile(*attention, !cpu.has_tuned_blas && cpu.vector_bits > 256))
      return Refusal{"it gains too little at these sizes"};
    return Candidates{
        {.time = site.kernel_time(), .build = [&site, attention] { return attention_launch(site, *attention); }}};
  }
};

}  // namespace

const Template& cpu_attention_template() {
  static const CpuAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

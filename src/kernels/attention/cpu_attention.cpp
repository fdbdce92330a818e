// Float32 attention and its gradients on the CPU.
#include <bit>

#include "kernels/attention/library_attention.h"
#include "kernels/attention/operands.h"
#include "kernels/cpu_writer.h"
#include "ops/known.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

constexpr int64_t kFeatureUnit = 32;  // The widest panel of any processor.
constexpr int64_t kMostFeatures = 256;
constexpr int64_t kScratchBytes = 184 << 10;

// A forward task is this many queries of one head. A backward task is one head of the keys.
constexpr int64_t kTaskQueries = 32;

constexpr int64_t kLeastQueries = 16;
constexpr double kLeastFlops = 1 << 24;  // Of the forward pass.

// The share of a tuned BLAS's speed that it reaches, and what is left of that once the keys leave the caches.
constexpr double kEfficiency = 0.7;
constexpr int64_t kMostCachedKeys = 4096;
constexpr double kUncachedEfficiency = kEfficiency / 2;

struct CpuAttention final : CpuInstance {
  AttentionOperands a;
  std::vector<Window> more;  // The log-sum-exp, and in backward the gradients of the output, queries, keys and values.
  bool is_forward = true;

  void fields(Fields& f) override { f(a, more, is_forward); }

  void write(CpuWriter& out) const override {
    const Shape& q = a.q.sizes;
    const Shape& k = a.k.sizes;
    auto bits = [](double number) -> int64_t { return std::bit_cast<uint32_t>(static_cast<float>(number)); };
    int64_t mask_kind = !a.mask.is_stored() ? 0 : a.mask.dtype == DType::kBool ? 2 : 1;
    for (const Expr& number : Shape{q[kHeads], k[kHeads], q[kPositions], k[kPositions], q[kFeatures], bits(a.scale),
                                    int64_t{a.is_causal}, mask_kind, bits(a.fill)})
      out.source.indices.pass(number);
    for (const Window* window : {&a.q, &a.k, &a.v, &a.mask, &a.output}) out.pass(*window, 4);
    for (const Window& window : more) out.pass(window, 4);
    out.source.name = is_forward ? "fulmen_attention" : "fulmen_attention_gradients";
    out.source.tasks = q[kBatch] * (is_forward ? q[kHeads] * divide_up(q[kPositions], kTaskQueries) : k[kHeads]);
    out.source.work = product(q) * k[kPositions];
    out.source.scratch_bytes = kScratchBytes;
    out.source.prelude += cat("constexpr int kTaskQueries = ", kTaskQueries, ", kMostFeatures = ", kMostFeatures,
                              ", kLibraryBlock = ", kCpuLibraryBlock, ", kScratchBytes = ", kScratchBytes, ";\n");
    out.include("kernels/attention/cpu_attention.inc");
    out.line(is_forward ? "fm_attend_tasks" : "fm_attention_gradient_tasks",
             "(buffers, numbers, scratch, begin, end);");
  }
};

Launch build(const Site& site) {
  Launch launch = join_launches({&site.launch()});
  const Values& results = site.op().results;
  Attention a = Attention::of(site.op());
  auto kernel = std::make_shared<CpuAttention>();
  kernel->a = AttentionOperands(launch, site);
  kernel->is_forward = !a.is_backward();
  Values more = {a.gives_lse ? results[1] : a.lse};
  if (a.is_backward()) more.insert(more.end(), {a.output_gradient, results[0], results[1], results[2]});
  for (const Value& x : more) kernel->more.push_back(window_of(launch, site.graph, x));
  launch.program.kept = a.queries.size(kBatch);
  launch.instance = kernel;
  return launch;
}

double arithmetic_time(const Attention& a, const Cpu& cpu) {
  int64_t keys = guess(a.keys.size(kPositions));
  bool skips_half = a.is_causal() && guess(a.queries.size(kPositions)) <= keys;
  double rate = cpu.flops() * (keys <= kMostCachedKeys ? kEfficiency : kUncachedEfficiency);
  // The library spreads the large products of a lone task over all cores.
  bool is_lone_task = a.is_backward() && a.keys.size(kBatch) * a.keys.size(kHeads) == 1;
  if (is_lone_task && !(skips_half && keys <= kCpuLibraryBlock)) rate /= cpu.cores;
  return a.flops() * (skips_half ? 0.5 : 1) / rate;
}

struct CpuAttentionTemplate final : Template {
  CpuAttentionTemplate() : Template("cpu_attention", kKernel) {}

  bool handles(const Op& op) const override { return ops::is_attention(op) && !op.result().device().is_cuda(); }

  Answer propose(const Site& site) const override {
    Attention a = Attention::of(site.op());
    if (ops::is_left_to_pytorch("aten::_scaled_dot_product_flash_attention_for_cpu"))
      return Refusal{"this version of PyTorch gives other values for a query that sees no key"};
    if (a.queries.dtype() != DType::kF32 || (a.dense_bias() && a.dense_bias().dtype() != DType::kF32))
      return Refusal{"it takes only float32"};
    if (auto refusal = refuse_operands(site.op(), kFeatureUnit, kMostFeatures)) return *refusal;
    if (a.score && a.mask) return Refusal{"the mask is both causal and a tensor"};
    if (a.lse_gradient) return Refusal{"the log-sum-exp has a gradient"};
    if (!site.is_forced) {
      Attention forward = a;
      forward.output = {};
      if (site.target.cpu.vector_bits < 256) return Refusal{"the processor's vectors are narrow"};
      if (guess(a.queries.size(kPositions)) < kLeastQueries)
        return Refusal{"so few queries would leave its vectors empty"};
      if (forward.flops() < kLeastFlops) return Refusal{"so little work does not repay compiling it"};
    }
    return Candidates{
        {.time = site.kernel_time() + arithmetic_time(a, site.target.cpu), .build = [&site] { return build(site); }}};
  }
};

}  // namespace

const Template& cpu_attention_template() {
  static const CpuAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

// Short attention on tensor cores. It starts sooner than a library's kernel, and then reads more.
#include <algorithm>

#include "kernels/attention/operands.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

constexpr int64_t kTileRows = 16;
constexpr int64_t kWarps = 4;
constexpr int64_t kMostFeatures = 128;  // The registers hold no more.
constexpr int64_t kMostKeys = 1024;

// Each tile loads its operands straight from memory, which bounds it long before the tensor cores do.
constexpr double kFlopsOfMultiprocessor = 4.7e5;
constexpr double kMostShareOfPeak = 1.0 / 8;

struct TiledAttention final : CudaInstance {
  AttentionOperands a;

  void fields(Fields& f) override { f(a); }

  void write(CudaWriter& out) const override {
    int64_t heads = a.q.sizes[kHeads].value();
    int64_t tiles = divide_up(a.q.sizes[kPositions].value(), kTileRows);

    out.include("kernels/attention/cuda_tiled_attention.inc");
    out.source.tasks = a.q.sizes[kBatch] * (heads * tiles);
    out.begin("fulmen_tiled_attention", kWarps * 32);
    out.line("const u32 batch = blockIdx.x / ", tiles * heads, ", head = blockIdx.x / ", tiles, " % ", heads,
             ", group = head / ", heads / a.k.sizes[kHeads].value(), ";");
    bool is_aligned = out.use_alignment(a.q) && out.use_alignment(a.k) && out.use_alignment(a.v);
    out.line("fm_tiled_attention<", element_type(a.q.dtype), ", ", a.mask_type(), ", ", a.q.sizes[kPositions], ", ",
             a.k.sizes[kPositions], ", ", a.q.sizes[kFeatures], ", ", kWarps, ", ", int{a.is_causal}, ", ",
             int{is_aligned}, ">::run(");
    for (const Window* window : {&a.q, &a.k, &a.v}) out.line("    ", a.strided(out, *window, false, kPositions), ",");
    out.line("    ", a.bias(out, false, kPositions), ",");
    out.line("    ", a.strided(out, a.output, false, kPositions), ",");
    out.line("    ", out.number(a.mask.strides[kFeatures]), ", blockIdx.x % ", tiles, " * ", kTileRows, ", ",
             a.scale_text(), ");");
    out.finish();
  }
};

Launch build(const Site& site) {
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<TiledAttention>();
  kernel->a = AttentionOperands(launch, site);
  launch.program.kept = kernel->a.q.sizes[kBatch];
  launch.instance = kernel;
  return launch;
}

struct TiledAttentionTemplate final : Template {
  TiledAttentionTemplate() : Template("tiled_attention", kSmallStepKernel) {}

  bool handles(const Op& op) const override { return op.is(ops::kAttention) && op.result().device().is_cuda(); }

  Answer propose(const Site& site) const override {
    Attention a = Attention::of(site.op());
    const Gpu& gpu = site.target.gpu;
    if (!gpu.has_mma) return Refusal{"the GPU lacks its tensor-core instructions"};
    if (!is_half(a.queries.dtype())) return Refusal{"it takes only the half types"};
    if (auto refusal = refuse_for_inference(site, kMostFeatures)) return *refusal;
    const Expr& keys = a.keys.size(kPositions);
    if (!is_at_most(keys, INT32_MAX)) return Refusal{"the number of keys is symbolic or zero"};
    if (!site.is_forced && !a.queries.size(kBatch).is_constant()) return Refusal{"the batch is symbolic, and may grow"};
    if (!site.is_forced && keys.value() > kMostKeys)
      return Refusal{cat("one block goes through all the keys, and there are more than ", kMostKeys)};
    double rate = std::min(kFlopsOfMultiprocessor * gpu.multiprocessors, kMostShareOfPeak * gpu.flops);
    double time = site.kernel_time() + a.flops() / rate;
    if (!gpu.has_clusters) time += unsplit_keys_time(a, gpu);
    return Candidates{{.time = time, .build = [&site] { return build(site); }}};
  }
};

}  // namespace

const Template& tiled_attention_template() {
  static const TiledAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

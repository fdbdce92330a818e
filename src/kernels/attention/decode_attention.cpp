// Attention for a few query positions, as in a step of decoding. Its time goes into reading the keys and values.
#include <bit>

#include "kernels/attention/gathered_rows.h"
#include "kernels/attention/operands.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

// A thread holds eight features, and the threads of a key are in one warp.
constexpr int64_t kFeaturesOfThread = 8;
constexpr int64_t kMostFeatures = 32 * kFeaturesOfThread;

constexpr int64_t kThreads = 256;
constexpr int64_t kKeysOfThread = 4;
constexpr int64_t kMostHeads = 4;
constexpr int64_t kMostQueries = 4;

// More queries, such as a tree of drafts, are bound by arithmetic. They gain only by skipping the empty end of a cache,
// which is taken to be half of it.
constexpr double kFlopsOfMultiprocessor = 2.1e5;  // In a microsecond.
constexpr double kFilledShare = 0.5;

// The blocks that share a long context form a cluster, which merges their parts in shared memory.
constexpr int64_t kMostSplits = 8;
constexpr int64_t kRoundsWithoutSplit = 2;

constexpr int64_t kMmaQueries = 8;
constexpr int64_t kMostMmaFeatures = 128;
constexpr double kSpeedOfTensorCores = 6;

bool suits_tensor_cores(DType dtype, int64_t features, const Gpu& gpu) {
  return gpu.has_mma && is_half(dtype) && features % 16 == 0 && features <= kMostMmaFeatures;
}

int64_t largest_divisor(int64_t number, int64_t most) {
  while (number % most != 0) --most;
  return most;
}

struct DecodeAttention final : CudaInstance {
  AttentionOperands a;
  Window rows;
  bool has_padding = false;

  void fields(Fields& f) override { f(a, rows, has_padding); }

  std::string rows_text(CudaWriter& out) const {
    if (!rows.is_stored()) return "fm_own_row{}";
    return cat("fm_gathered_rows{{", out.pointer(rows), " + batch * ", out.number(rows.strides[0]), ", ",
               out.number(rows.strides[1]), "}, batch, ", out.number(a.k.strides[kBatch]), ", ",
               out.number(a.v.strides[kBatch]), "}");
  }

  struct Division {
    int64_t splits = 1;     // Blocks that share the keys.
    int64_t heads = 1;      // Of one group, for which a block reads them once.
    int64_t positions = 1;  // Likewise.
  };

  static int64_t busy_blocks(const Gpu& gpu) {
    // Numbers of heads are mostly powers of two, so the one just below the multiprocessors counts as all of them.
    return std::bit_floor(static_cast<uint32_t>(gpu.multiprocessors + gpu.multiprocessors / 4));
  }

  void declare_task(CudaWriter& out, const Division& division, int64_t threads) const {
    int64_t heads = a.q.sizes[kHeads].value();
    int64_t teams = heads / division.heads;
    int64_t spans = a.q.sizes[kPositions].value() / division.positions;
    out.source.tasks = a.q.sizes[kBatch] * (teams * spans * division.splits);
    out.begin("fulmen_attention", threads);
    out.line("const u32 task = blockIdx.x / ", division.splits, ";");
    out.line("const u32 position = task % ", spans, " * ", division.positions, ", batch = task / ", spans * teams, ";");
    out.line("const u32 head = task / ", spans, " % ", teams, " * ", division.heads, ", group = head / ",
             heads / a.k.sizes[kHeads].value(), ";");
  }

  bool use_alignment(CudaWriter& out) const {
    return out.use_alignment(a.q) && out.use_alignment(a.k) && out.use_alignment(a.v);
  }

  void write_on_tensor_cores(CudaWriter& out) const {
    codegen::SizeClass& sizes = out.source.sizes;
    int64_t heads = a.q.sizes[kHeads].value();
    int64_t positions = a.q.sizes[kPositions].value();
    int64_t features = a.q.sizes[kFeatures].value();
    Division division;
    if (a.mask.strides[kHeads] == 0) division.heads = largest_divisor(heads / a.k.sizes[kHeads].value(), kMmaQueries);
    division.positions = largest_divisor(positions, std::min(kMmaQueries / division.heads, kMostQueries));
    Expr tasks = a.q.sizes[kBatch] * (heads / division.heads * positions / division.positions);
    bool are_few = sizes.at_most(tasks, 2 * busy_blocks(out.gpu) - 1);
    int64_t threads = are_few ? kThreads : kThreads / 2;
    int64_t groups = features <= kMostMmaFeatures / 2 ? 2 : 1;
    if (out.gpu.has_clusters && are_few && !sizes.at_most(a.k.sizes[kPositions], threads * groups))
      division.splits = sizes.at_most(tasks, busy_blocks(out.gpu) / 4)   ? kMostSplits
                        : sizes.at_most(tasks, busy_blocks(out.gpu) / 2) ? 4
                                                                         : 2;

    out.include("kernels/attention/cuda_decode_mma.inc");
    declare_task(out, division, threads);
    auto query_rows = [&](const Window& window) {
      return cat("{", a.strided(out, window, true, kHeads), ", ", out.number(window.strides[kPositions]), "}");
    };
    out.line("fm_decode_mma<", element_type(a.q.dtype), ", ", a.mask_type(), ", ", features, ", ", division.heads, ", ",
             division.positions, ", ", division.splits, ", ", threads, ", ", groups, ", ", int{has_padding}, ", ",
             int{use_alignment(out)}, ">::run(");
    out.line("    ", query_rows(a.q), ",");
    write_keys(out);
    out.line("    ", out.number(a.mask.strides[kPositions]), ", ", query_rows(a.output), ",");
    out.line("    ", out.number(a.k.sizes[kPositions]), ", ", a.scale_text(), ", ", int{are_few}, ");");
    out.finish(division.splits, /*resident_blocks=*/are_few ? 1 : groups > 1 ? 4 : 3);
  }

  void write_keys(CudaWriter& out) const {
    out.line("    ", a.strided(out, a.k, false, kPositions), ",");
    out.line("    ", a.strided(out, a.v, false, kPositions), ",");
    out.line("    ", rows_text(out), ",");
    out.line("    ", a.bias(out, true, kFeatures), ",");
  }

  Division divide(CudaWriter& out, const Expr& queries, int64_t group) const {
    codegen::SizeClass& sizes = out.source.sizes;
    auto threads_of_key = std::bit_ceil(static_cast<uint32_t>(a.k.sizes[kFeatures].value() / kFeaturesOfThread));
    int64_t keys_at_once = kThreads / threads_of_key * kKeysOfThread;
    Division division;
    if (out.gpu.has_clusters && !sizes.at_most(a.k.sizes[kPositions], kRoundsWithoutSplit * keys_at_once) &&
        sizes.at_most(queries, kMostHeads * busy_blocks(out.gpu))) {
      division.splits = kMostSplits;
    }
    if (a.mask.strides[kHeads] != 0) return division;
    for (int64_t heads = 2; heads <= kMostHeads; ++heads) {
      if (group % heads == 0 && !sizes.at_most(queries * division.splits, heads * busy_blocks(out.gpu) - 1))
        division.heads = heads;
    }
    return division;
  }

  void write(CudaWriter& out) const override {
    int64_t heads = a.q.sizes[kHeads].value();
    int64_t positions = a.q.sizes[kPositions].value();
    int64_t group = heads / a.k.sizes[kHeads].value();
    Expr queries = a.q.sizes[kBatch] * heads * positions;
    // Tensor cores gain only on many queries that share their keys.
    if (suits_tensor_cores(a.q.dtype, a.q.sizes[kFeatures].value(), out.gpu) && group * positions > 1 &&
        !out.source.sizes.at_most(queries, busy_blocks(out.gpu) - 1))
      return write_on_tensor_cores(out);
    Division division = divide(out, queries, group);
    out.include("kernels/attention/cuda_decode_attention.inc");
    declare_task(out, division, kThreads);
    out.line("fm_decode_attention<", element_type(a.q.dtype), ", ", a.mask_type(), ", ", a.q.sizes[kFeatures], ", ",
             division.heads, ", ", division.splits, ", ", kThreads, ", ", kKeysOfThread, ", ", int{has_padding}, ", ",
             int{use_alignment(out)}, ">::run(");
    out.line("    ", a.strided(out, a.q, true, kHeads), ",");
    write_keys(out);
    out.line("    ", a.strided(out, a.output, true, kHeads), ",");
    out.line("    ", out.number(a.k.sizes[kPositions]), ", ", a.scale_text(), ");");
    out.finish(division.splits);
  }
};

Launch build(const Site& site) {
  Launch launch = join_launches({&site.launch()});
  auto kernel = std::make_shared<DecodeAttention>();
  kernel->a = AttentionOperands(launch, site);
  kernel->rows = window_of(launch, site.graph, Attention::of(site.op()).rows);
  kernel->has_padding = Attention::of(site.op()).has_padding;
  launch.program.kept = kernel->a.q.sizes[kBatch];
  launch.instance = kernel;
  return launch;
}

struct DecodeAttentionTemplate final : Template {
  DecodeAttentionTemplate() : Template(kDecodeAttention, kSmallStepKernel) {}

  bool handles(const Op& op) const override { return op.is(ops::kAttention) && op.result().device().is_cuda(); }

  Answer propose(const Site& site) const override {
    Attention a = Attention::of(site.op());
    if (math_type(a.queries.dtype()) != DType::kF32) return Refusal{"it takes only float32 and the half types"};
    if (a.is_causal()) return Refusal{"the mask is causal"};
    if (auto refusal = refuse_for_inference(site, kMostFeatures)) return *refusal;
    bool has_many_queries = a.queries.size(kPositions).value() > kMostQueries;
    if (has_many_queries && !a.has_padding && !site.is_forced)
      return Refusal{cat("it reads the keys anew for each query, and there are more than ", kMostQueries)};
    const Gpu& gpu = site.target.gpu;
    double time = site.kernel_time() + (gpu.has_clusters ? 0 : unsplit_keys_time(a, gpu));
    double speed =
        suits_tensor_cores(a.queries.dtype(), a.queries.size(kFeatures).value(), gpu) ? kSpeedOfTensorCores : 1;
    if (has_many_queries) time += kFilledShare * a.flops() / (kFlopsOfMultiprocessor * speed * gpu.multiprocessors);
    return Candidates{{.time = time, .build = [&site] { return build(site); }}};
  }
};

}  // namespace

const Template& decode_attention_template() {
  static const DecodeAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

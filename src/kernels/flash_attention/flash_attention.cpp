// Attention on Hopper with any score and mask functions, forward and backward. It skips the tiles that are masked.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/flash_attention/element_function.h"
#include "kernels/flash_attention/stages.h"
#include "loops/graph.h"
#include "symbolic/bounds.h"

namespace fulmen::kernels {
namespace {

using namespace flash;
using ops::Attention;
using enum Attention::Dim;

constexpr int64_t kMostFeatures = 256;

// What a multiprocessor of an H100 takes, for heads of one, two and four panels.
struct Times {
  std::array<double, 3> tile, task;
};
constexpr Times kForwardTimes = {.tile = {1.4, 1.8, 3.6}, .task = {1.0, 1.4, 3.0}};
constexpr Times kBackwardTimes = {.tile = {2.3, 4.4, 8.0}, .task = {3.0, 4.5, 5.0}};
constexpr double kTimeOfLoad = 2.6;   // More for a tile, if the score function reads an element for each score,
constexpr double kTimeOfWork = 0.08;  // and for each of its additions.
constexpr double kForwardStagesTime = 16;
constexpr double kBackwardStagesTime = 22;

// The libraries compile nothing. For the attention that they are tuned for, that is worth this much of its time.
constexpr double kHandicap = 1.2;

// Beside a score, so low a fill leaves a weight of zero.
constexpr double kHighestFill = -3e4;

bool has_derivative(const Subtrace& score) {
  try {
    return can_generate(derivative_of(score));
  } catch (const Declined&) {
    return false;
  }
}

std::optional<Refusal> refusal_of(const Attention& a, const Site& site) {
  const Gpu& gpu = site.target.gpu;
  if (!gpu.has_wgmma || !gpu.has_tma) return Refusal{"the GPU lacks wgmma or TMA"};
  if (!is_half(a.queries.dtype())) return Refusal{"it takes only bfloat16 and float16"};
  if (a.dropout != 0) return Refusal{"it has no dropout"};
  for (const Expr& features : {a.queries.size(kFeatures), a.values.size(kFeatures)}) {
    if (!features.is_constant() || features.value() % kVectorFeatures != 0 || features.value() > kMostFeatures)
      return Refusal{"a head's size is not a fixed multiple of 8, up to 256"};
  }
  for (const Value& x : {a.queries, a.values}) {
    if (!std::ranges::all_of(x.sizes(), [](const Expr& size) { return is_never_negative(size - 1); }))
      return Refusal{"an operand may be empty"};
  }
  if (!std::isnormal(static_cast<float>(a.scale)) || a.scale < 0) return Refusal{"the scale is not positive"};
  if (a.mask && a.fill > kHighestFill) return Refusal{"its mask lowers scores too little to hide them"};
  if ((a.mask && !can_generate(*a.mask)) || (a.score && !can_generate(*a.score)))
    return Refusal{"its score or mask function has an op that kernels do not compute"};
  if (a.is_backward() && site.is_deterministic) return Refusal{"it adds up the queries' gradients in no fixed order"};
  if (a.is_backward() && a.score && !has_derivative(*a.score))
    return Refusal{"its score function has no derivative that kernels compute"};
  return std::nullopt;
}

double score_time(const Attention& a) {
  if (!a.score || masking_bias(a)) return 0;
  double time = 0;
  for (const OpRef& op : a.score->function->trace.ops) {
    bool is_load = op->is(ops::kElement) && op->args.tensors().size() > 2;
    time += is_load ? kTimeOfLoad : kTimeOfWork * loops::work_of(*op->info);
  }
  return time;
}

// What a mask hides is known only to the GPU, so unless it is the causal one, every tile counts.
double estimate(const Attention& a, const Site& site) {
  const Gpu& gpu = site.target.gpu;
  TileGrid grid = TileGrid::of(a);
  auto likely = [](const Expr& size) { return static_cast<double>(guess(size)); };
  int64_t panels = panels_of(a.queries.size(kFeatures), a.values.size(kFeatures));
  size_t column = std::bit_width(static_cast<uint64_t>(panels)) - 1;
  const Times& times = a.is_backward() ? kBackwardTimes : kForwardTimes;

  double length = likely(a.is_backward() ? grid.query_tiles() : grid.key_tiles());
  double group = a.is_backward() ? likely(grid.heads) / likely(grid.key_heads) : 1;
  double tile = (times.tile[column] + score_time(a)) * group;
  double longest = times.task[column] + length * tile;
  double rounds = likely(grid.tasks()) / gpu.multiprocessors;
  double time = a.is_causal() ? std::max(longest, rounds * (times.task[column] + (length + 1) / 2 * tile))
                              : std::ceil(rounds) * longest;
  time = std::max(time, site.kernel_time());  // With few queries, it waits for memory.

  // The backward pass reads the output and its gradient, and clears, reads and narrows the sums.
  double bytes = a.is_backward() ? 14 * likely(a.queries.numel()) : 0;
  if (a.spreads_nans && !a.is_backward()) bytes += 2 * likely(a.keys.numel() + a.values.numel());
  time += bytes / gpu.bandwidth + (a.is_backward() ? kBackwardStagesTime : kForwardStagesTime);
  return !a.score && (!a.mask || a.is_causal()) ? kHandicap * time : time;
}

struct FlashAttentionTemplate final : Template {
  FlashAttentionTemplate() : Template(kName, kKernel) {}

  bool handles(const Op& op) const override {
    return is_stage(op) || (ops::is_attention(op) && op.result().device().is_cuda());
  }

  Answer propose(const Site& site) const override {
    if (is_stage(site.op()))
      return Candidates{{.time = site.kernel_time(), .build = [&site] { return stage_launch(site); }}};
    Attention attention = Attention::of(site.op());
    if (std::optional<Refusal> refusal = refusal_of(attention, site)) return *refusal;
    return Candidates{{.time = estimate(attention, site)}};
  }
};

}  // namespace

const Template& flash_attention_template() {
  static const FlashAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

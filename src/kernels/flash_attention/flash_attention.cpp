// Attention with any score and mask functions, forward and backward. It skips the tiles that are masked.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/flash_attention/element_function.h"
#include "kernels/flash_attention/masking.h"
#include "kernels/flash_attention/portable.h"
#include "loops/graph.h"
#include "symbolic/bounds.h"

namespace fulmen::kernels {
namespace {

using namespace flash;
using ops::Attention;
using enum Attention::Dim;

constexpr std::string_view kOnWgmma = "wgmma";
constexpr int64_t kMostFeatures = 256;

// What a multiprocessor of an H100 takes, for heads of one, two and four panels.
struct Times {
  std::array<double, 3> tile, task;
};
constexpr Times kForwardTimes = {.tile = {1.4, 1.8, 3.6}, .task = {1.0, 1.4, 3.0}};
constexpr Times kBackwardTimes = {.tile = {2.3, 4.4, 8.0}, .task = {3.0, 4.5, 5.0}};

// More for a tile, if the score function reads an element for each score, and for each of its additions.
constexpr double kTimeOfLoad = 2.6;
constexpr double kTimeOfTiledLoad = 0.2;
constexpr double kTimeOfWork = 0.08;
constexpr double kTimeOfAtomic = 2.5;

// The portable kernels, for a step and for a block. They reach less of the tensor cores' peak where that takes wgmma.
constexpr double kPortableStep = 0.2;
constexpr double kPortableBlock = 0.35;
constexpr double kPortableShareOfPeak = 0.8;
constexpr double kPortableShareOfWgmma = 0.5;
constexpr double kSlownessOfLoneBlock = 2.5;

// Wider heads leave room for fewer blocks, which hide less of each other's waits.
constexpr double kGrowthWithWidth = 0.55;

constexpr double kTimeOfStage = 4;

// The libraries compile nothing. For the attention that they are tuned for, that is worth this much of its time.
constexpr double kHandicap = 1.2;

// Beside a score, so low a fill leaves a weight of zero.
constexpr double kHighestFill = -3e4;

bool has_derivative(const Attention& a) {
  ValueMap<Value> totals;
  for (int capture : a.differentiated) {
    const Value& tensor = a.score.value().captures[capture].tensor();
    totals[tensor] = Value("total", contiguous_type(DType::kF32, tensor.device(), tensor.sizes()));
  }
  try {
    return can_generate(derivative_of(a.score.value(), totals));
  } catch (const Declined&) {
    return false;
  }
}

std::optional<Refusal> refusal_of(const Attention& a, const Site& site) {
  const Gpu& gpu = site.target.gpu;
  if (!gpu.has_mma) return Refusal{"the GPU lacks its tensor-core instructions"};
  if (!is_half(a.queries.dtype())) return Refusal{"it takes only bfloat16 and float16"};
  if (a.dropout != 0) return Refusal{"it cannot draw the numbers that PyTorch's kernel would for dropout"};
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
  if (a.is_backward() && a.score && !has_derivative(a))
    return Refusal{"its score function has no derivative that kernels compute"};
  return std::nullopt;
}

double likely(const Expr& size) { return static_cast<double>(guess(size)); }

// For a tile. Most tiles of a mask are taken to be full or empty.
double score_time(const Attention& a) {
  std::optional<Masking> masking = find_masking(a);
  const std::optional<Subtrace>& function = masking ? masking->rest : a.score;
  if (!function) return 0;
  double time =
      kTimeOfAtomic * static_cast<double>(a.differentiated.size()) +
      (kTimeOfTiledLoad - kTimeOfLoad) * static_cast<double>(tiled_captures(*function, a.score_sizes()).size());
  ValueSet varying = {function->function->trace.inputs[0]};  // From one score of a head to the next.
  for (size_t axis : {kPositions, kFeatures}) varying.insert(function->function->trace.inputs[1 + axis]);
  for (const OpRef& op : function->function->trace.ops) {
    auto count = std::ranges::count_if(op->args.tensors(), [&](const Value& x) { return varying.contains(x); });
    if (count > 0) varying.insert(op->result());
    time += op->is(ops::kElement) && count > 1 ? kTimeOfLoad : count > 0 ? kTimeOfWork * loops::work_of(*op->info) : 0;
  }
  return time;
}

// What a mask hides is known only to the GPU, so unless it is the causal one, every tile counts.
// `steps` is the length of a task, and the other times are those of a multiprocessor.
double time_of_tasks(const Attention& a, double rounds, double steps, double step, double task, double slowness) {
  double longest = task + steps * step;
  return std::max(slowness * longest, rounds * (a.is_causal() ? task + (steps + 1) / 2 * step : longest));
}

double hopper_time(const Attention& a, const TileGrid& grid, const Gpu& gpu) {
  int64_t panels = panels_of(a.queries.size(kFeatures), a.values.size(kFeatures));
  size_t column = std::bit_width(static_cast<uint64_t>(panels)) - 1;
  const Times& times = a.is_backward() ? kBackwardTimes : kForwardTimes;
  double group = a.is_backward() ? likely(grid.heads) / likely(grid.key_heads) : 1;
  double rounds = likely(grid.tasks()) / gpu.multiprocessors;
  return time_of_tasks(a, a.is_causal() ? rounds : std::ceil(rounds),
                       likely(a.is_backward() ? grid.query_tiles() : grid.key_tiles()),
                       (times.tile[column] + score_time(a)) * group, times.task[column], 1);
}

double portable_time(const Attention& a, const TileGrid& grid, const PortableLayout& layout, const Gpu& gpu) {
  const Expr& own = a.is_backward() ? grid.keys : grid.queries;
  double group = a.is_backward() ? likely(grid.heads) / likely(grid.key_heads) : 1;
  double blocks = likely(grid.batches * grid.heads * divide_up(own, kStepSide) * grid.parts) / group;
  int64_t depth = layout.width + layout.value_width;
  if (a.is_backward()) depth += (depth + layout.width) / grid.parts;
  double rate = gpu.flops / gpu.multiprocessors * (gpu.has_wgmma ? kPortableShareOfWgmma : kPortableShareOfPeak);
  double step = static_cast<double>(2 * kStepSide * kStepSide * depth) / rate +
                (a.is_backward() ? 2 : 1) * kPortableStep + score_time(a) / 4;
  step *= std::pow(std::max(1.0, static_cast<double>(layout.width + layout.value_width) / 2 / kPanelSide),
                   kGrowthWithWidth);
  return time_of_tasks(a, blocks / gpu.multiprocessors,
                       likely(divide_up(a.is_backward() ? grid.queries : grid.keys, kStepSide)), step * group,
                       (a.is_backward() ? 2 : 1) * kPortableBlock, kSlownessOfLoneBlock);
}

// With what the other stages take.
double whole_time(const Attention& a, const Site& site, double time, bool has_sums) {
  bool has_mask = a.mask || find_masking(a);
  double stages = 1 + (has_mask ? 2 : 0) + (a.is_backward() ? 1 : 0) + (has_sums ? 1 : 0);
  // The backward pass reads the output and its gradient, and clears, reads and narrows the sums.
  double bytes = a.is_backward() ? (has_sums ? 14 : 4) * likely(a.queries.numel()) : 0;
  if (has_mask && !a.is_causal() && !a.is_backward()) bytes += 2 * likely(a.keys.numel() + a.values.numel());
  // With few queries, it waits for memory.
  time = std::max(time, site.kernel_time()) + bytes / site.target.gpu.bandwidth + stages * kTimeOfStage;
  return !a.is_written_out && !a.score && (!a.mask || a.is_causal()) ? kHandicap * time : time;
}

struct FlashAttentionTemplate final : Template {
  FlashAttentionTemplate() : Template(kName, kKernel) {}

  bool handles(const Op& op) const override {
    return is_stage(op) || (ops::is_attention(op) && op.result().device().is_cuda());
  }

  Answer propose(const Site& site) const override {
    if (is_stage(site.op())) {
      Candidates all(site.is_forced ? 2 : 1,
                     {"", site.kernel_time(), {}, 0, {}, [&site] { return stage_launch(site); }});
      // Whichever was forced, the op has been opened already.
      if (site.is_forced) std::tie(all[0].configuration, all[1].configuration) = std::pair(kOnWgmma, kPortable);
      return all;
    }
    Attention attention = Attention::of(site.op());
    if (std::optional<Refusal> refusal = refusal_of(attention, site)) return *refusal;
    const Gpu& gpu = site.target.gpu;
    TileGrid grid = TileGrid::of(attention);
    Candidates all;
    if (gpu.has_wgmma && gpu.has_tma)
      all.push_back(
          {cat(kOnWgmma), whole_time(attention, site, hopper_time(attention, grid, gpu), attention.is_backward())});
    PortableLayout layout(grid, attention.keys.size(kFeatures).value(), attention.values.size(kFeatures).value(), false,
                          gpu);
    if (layout.shared_bytes <= gpu.shared_bytes) {
      bool has_sums = attention.is_backward() && !has_one_block_of_keys(attention);
      all.push_back(
          {cat(kPortable), whole_time(attention, site, portable_time(attention, grid, layout, gpu), has_sums)});
    }
    if (all.empty()) return Refusal{"its heads are too large for this GPU's shared memory"};
    return all;
  }
};

}  // namespace

const Template& flash_attention_template() {
  static const FlashAttentionTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels

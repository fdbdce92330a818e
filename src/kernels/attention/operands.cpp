#include "kernels/attention/operands.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "codegen/scalar.h"
#include "loops/program_builder.h"

namespace fulmen::kernels {
namespace {

using ops::Attention;
using enum Attention::Dim;

// Over 1,024 keys, that is what a library takes to start.
constexpr double kTimeOfUnsplitKey = 0.0085;

// A symbolic length is likely to grow.
constexpr int64_t kLeastSymbolicKeys = 2048;

Value dense_operand(const Attention& a) { return a.score ? a.dense_bias() : a.dense_mask(); }

std::string float_text(double number) { return codegen::constant_text(loops::make_constant(number, DType::kF32)); }

}  // namespace

AttentionOperands::AttentionOperands(const Launch& kernel, const Site& site) {
  Attention a = Attention::of(site.op());
  auto window = [&](const Value& x) { return window_of(kernel, site.graph, x); };
  q = window(a.queries);
  k = window(a.keys);
  v = window(a.values);
  output = window(a.is_backward() ? a.output : site.op().result());
  mask = window(dense_operand(a));
  mask.sizes.insert(mask.sizes.begin(), 4 - mask.sizes.size(), 1);
  mask.strides.insert(mask.strides.begin(), 4 - mask.strides.size(), 0);
  scale = a.scale;
  fill = a.fill;
  is_causal = a.is_causal();
}

std::string AttentionOperands::strided(CudaWriter& out, const Window& window, bool has_position, int dim) const {
  std::string text = cat("{", out.pointer(window));
  bool is_shared = &window == &k || &window == &v;
  std::array<std::string_view, 3> places = {"batch", is_shared ? "group" : "head", has_position ? "position" : ""};
  for (size_t outer = 0; outer < places.size(); ++outer) {
    if (!places[outer].empty() && window.strides[outer] != 0)
      text += cat(" + ", places[outer], " * ", out.number(window.strides[outer]));
  }
  return cat(text, ", ", out.number(window.strides[dim]), "}");
}

std::string AttentionOperands::mask_type() const {
  return !mask.is_stored() ? "fm_no_mask" : mask.dtype == DType::kBool ? "fm_bool" : element_type(mask.dtype);
}

std::string AttentionOperands::bias(CudaWriter& out, bool has_position, int dim) const {
  if (!mask.is_stored()) return "{}";
  return cat("{", strided(out, mask, has_position, dim), ", ", float_text(fill), "}");
}

std::string AttentionOperands::scale_text() const { return float_text(scale); }

std::optional<Refusal> refuse_operands(const Op& op, int64_t unit, int64_t most) {
  Attention a = Attention::of(op);
  if (a.dropout != 0) return Refusal{"it has no dropout"};
  if (a.is_written_out) return Refusal{"it takes only what PyTorch's own kernels would"};
  if (!a.differentiated.empty()) return Refusal{"the bias needs a gradient"};
  if (a.score && !a.dense_bias()) return Refusal{"the score function does more than add a tensor"};
  if (a.mask && !a.is_causal() && (a.score || !a.dense_mask() || !a.spreads_nans))
    return Refusal{"the mask is neither causal nor a tensor that is added"};
  if (!is_at_most(a.queries.size(kHeads), INT32_MAX) || !is_at_most(a.keys.size(kHeads), INT32_MAX))
    return Refusal{"the number of heads is symbolic or zero"};
  const Expr& features = a.queries.size(kFeatures);
  if (!is_at_most(features, most) || features.value() % unit != 0)
    return Refusal{cat("a head must have a multiple of ", unit, " features up to ", most)};
  if (a.values.size(kFeatures) != features) return Refusal{"values and keys differ in size"};
  Values rows = {a.queries, a.keys, a.values, a.is_backward() ? a.output : op.result()};
  if (a.is_backward()) rows.insert(rows.end(), op.results.begin(), op.results.end());
  if (std::ranges::any_of(rows, [](const Value& x) { return x.strides()[kFeatures] != 1; }))
    return Refusal{"the features of a head are not contiguous"};
  return std::nullopt;
}

std::optional<Refusal> refuse_for_inference(const Site& site, int64_t most_features) {
  constexpr int64_t kFeaturesOfLoad = 8;
  Attention a = Attention::of(site.op());
  if (a.gives_lse) return Refusal{"it has no backward pass"};
  if (!site.is_inference && !site.is_forced) return Refusal{"it is for steps that need no gradient"};
  if (!is_at_most(a.queries.size(kPositions), INT32_MAX)) return Refusal{"the number of queries is symbolic or zero"};
  return refuse_operands(site.op(), kFeaturesOfLoad, most_features);
}

double unsplit_keys_time(const Attention& a, const Gpu& gpu) {
  if (guess(a.queries.size(kBatch) * a.queries.size(kHeads) * a.queries.size(kPositions)) >= gpu.multiprocessors)
    return 0;
  const Expr& keys = a.keys.size(kPositions);
  return kTimeOfUnsplitKey * static_cast<double>(std::max(guess(keys), keys.is_constant() ? 0 : kLeastSymbolicKeys));
}

}  // namespace fulmen::kernels

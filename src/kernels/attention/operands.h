#pragma once

#include "kernels/cuda_writer.h"
#include "kernels/template.h"
#include "ops/attention.h"

// What the attention templates that read a dense mask have in common.
namespace fulmen::kernels {

// Each window is [batch, heads, positions, features]. The mask is boolean or is added, and its features are the keys.
struct AttentionOperands {
  Window q, k, v, mask, output;
  double scale = 1;
  double fill = 0;  // Added where a boolean mask is false.
  bool is_causal = false;

  AttentionOperands() = default;
  AttentionOperands(const Launch& kernel, const Site& site);

  void fields(Fields& f) { f(q, k, v, mask, output, scale, fill, is_causal); }

  // CUDA text. The pointer to a block's part of a window, with the stride along `dim`. It uses the variables `batch`,
  // `head` or `group`, and if asked `position`.
  std::string strided(CudaWriter& out, const Window& window, bool has_position, int dim) const;
  std::string mask_type() const;
  std::string bias(CudaWriter& out, bool has_position, int dim) const;
  std::string scale_text() const;
};

// Why such a kernel, whose heads have a multiple of `unit` features up to `most`, cannot run the op.
std::optional<Refusal> refuse_operands(const Op& op, int64_t unit, int64_t most);

// The same for a GPU's, which has no backward pass and serves small steps.
std::optional<Refusal> refuse_for_inference(const Site& site, int64_t most_features);

// What it adds that one block goes through all the keys of a query, where the queries leave multiprocessors idle.
double unsplit_keys_time(const ops::Attention& a, const Gpu& gpu);

inline bool is_at_most(const Expr& size, int64_t limit) {
  return size.is_constant() && size.value() > 0 && size.value() <= limit;
}

}  // namespace fulmen::kernels

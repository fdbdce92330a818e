#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

struct Attention : CudaInstance {
  Window q, k, v, mask, result;  // Each is [batch, heads, positions, features]. The mask's features are the keys.
  double scale = 1;
  bool is_causal = false;

  void fields(Fields& f) override { f(q, k, v, mask, result, scale, is_causal); }
};

struct DecodeAttention final : Attention {
  void write(CudaWriter& writer) const override;
};

struct TiledAttention final : Attention {
  void write(CudaWriter& writer) const override;
};

// Replaces PyTorch's CUDA attention kernels, where they have few query positions or little work, with an op for those.
// Keys and values that were repeated for each head of a group are read from their originals.
Trace take_over_attention(const Trace& trace, const Options& options);

}  // namespace fulmen::kernels

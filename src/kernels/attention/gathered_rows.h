#pragma once

#include "kernels/template.h"

namespace fulmen::kernels {

// Beam search gathers each position of its keys and values from another row of the cache. This has the attention of a
// step of decoding read them where they are.
Trace read_gathered_rows_in_place(const Trace& trace, const Options& options);

inline constexpr std::string_view kDecodeAttention = "decode_attention";

}  // namespace fulmen::kernels

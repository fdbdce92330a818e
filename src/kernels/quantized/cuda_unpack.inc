#include "kernels/device/cuda_decoder.inc"

// A thread takes eight neighbouring elements in each turn. Those beyond the end repeat the last ones.
template <class E, class P, int kRows, int kThreads, int kElements, bool kIsAligned>
FM_INLINE void fm_unpack(const u8* codes, const typename P::Scale* scales, const i32* factor_bits, typename E::Stored* result) {
  constexpr int kTurns = kElements / 8, kPerRow = P::kPadded / 8;
  const fm_decoder<E, P> decoder;
  const float factor = fm_factor(factor_bits);
  i64 pieces[kTurns];
  fm_words held[kTurns];
  u32 held_scales[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const i64 piece = pieces[turn] = min(((i64)blockIdx.x * kTurns + turn) * kThreads + threadIdx.x, (i64)kRows * kPerRow - 1);
    held[turn] = fm_load_codes<P::kBits, kIsAligned>(codes + piece * P::kBits);
    held_scales[turn] = scales[piece / kPerRow * P::kRowScales + P::block_of(piece % kPerRow * 8)];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int first = 0; first < 8; first += E::kLanes) {
      const fm_words weights = decoder.vector(held[turn], first, held_scales[turn], factor);
      const i32 k = pieces[turn] % kPerRow * 8 + first;
      typename E::Stored* const stored = result + pieces[turn] / kPerRow * P::kDepth + k;
      if constexpr (P::kDepth % E::kLanes == 0) {
        if (k < P::kDepth) *(fm_words*)stored = weights;
      } else {
#pragma unroll
        for (int l = 0; l < E::kLanes; ++l) {
          if (k + l < P::kDepth) stored[l] = E::narrow(E::lane(weights, l));
        }
      }
    }
  }
}

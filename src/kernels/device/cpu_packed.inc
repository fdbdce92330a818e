// Packed weights on the CPU. A step loads one vector of codes, and decodes several vectors of floats from it.
#include "codegen/preludes/formats.inc"
#include "kernels/device/cpu_vectors.inc"

template <class V, class F> FM_INLINE V fm_by_lane(F f) {
#if FM_VECTOR_BYTES == 64
  return V{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)};
#elif FM_VECTOR_BYTES == 32
  return V{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)};
#else
  return V{f(0), f(1), f(2), f(3)};
#endif
}

// Positions wrap around.
template <class V> FM_INLINE V fm_pick(V from, fm_words positions) {
#if !defined(__clang__)
  return __builtin_shuffle(from, positions);
#else
  positions &= kWidth - 1;
  return fm_by_lane<V>(FM_EACH(l) { return from[positions[l]]; });
#endif
}

// A lane for each of the first `kCount` bytes, with its sign. GCC would convert them in several steps.
template <int kCount> FM_INLINE fm_words fm_widen_bytes(const u8* address) {
  typedef i8 Bytes __attribute__((vector_size(kWidth)));
  typedef char Register __attribute__((vector_size(16)));
  const Bytes bytes = fm_load<Bytes, kCount>(address);
#if FM_VECTOR_BYTES == 64 && !defined(__clang__)
  return (fm_words)__builtin_ia32_pmovsxbd512_mask((Register)bytes, fm_ints{}, -1);
#elif FM_VECTOR_BYTES == 32 && defined(__AVX2__) && !defined(__clang__)
  typedef i64 Halves __attribute__((vector_size(16)));
  return (fm_words)__builtin_ia32_pmovsxbd256((Register)Halves{(i64)bytes, 0});
#else
  return (fm_words)__builtin_convertvector(bytes, fm_ints);
#endif
}

template <class P>
struct fm_packed {
  static constexpr int kParts = P::kBits == 4 ? 8 : 4, kStep = kParts * kWidth;
  const u8* codes;
  const typename P::Scale* scales;
  float factor;

  // Each code in the low bits of a lane, under whatever came after it.
  template <int kPart> FM_INLINE fm_words spread(fm_words words) {
    const fm_words start = fm_by_lane<fm_words>(FM_EACH(l) { return (u32)((kPart * kWidth + l) * P::kBits); });
    const fm_words low = fm_pick(words, start / 32) >> start % 32;
    return 32 % P::kBits == 0 ? low : low | fm_pick(words, start / 32 + 1) << 1 << (31 - start % 32);
  }

  FM_INLINE fm_floats decode(fm_words codes, float scale, u32 zero) {
    auto levels = FM_EACH(first) { return fm_by_lane<fm_floats>(FM_EACH(l) { return P::level((first + l) % 16); }); };
    if constexpr (P::kBits == 4 && kWidth == 16) {
      return fm_pick((levels(0) - (float)zero) * scale, codes);
    } else if constexpr (P::kElement == fm_normal_float && kWidth == 8) {
      return ((fm_ints)(codes << 28) < 0 ? fm_pick(levels(8), codes) : fm_pick(levels(0), codes)) * scale;
    } else if constexpr (P::kElement == fm_normal_float) {
      return fm_by_lane<fm_floats>(FM_EACH(l) { return P::level(codes[l] & 15); }) * scale;
    } else if constexpr (P::kElement == fm_offset_integer) {
      return __builtin_convertvector((fm_ints)((codes & 15) - zero), fm_floats) * scale;
    } else if constexpr (P::kElement == fm_integer) {
      return __builtin_convertvector((fm_ints)codes, fm_floats) * scale;
    } else {
      // Read as a normal number, a subnormal is halfway between itself and the least normal one. So no denormal
      // float, which would be slow, is ever made.
      const fm_words size = codes << (33 - P::kBits) >> (9 - P::kExponent);
      const fm_floats normal = (fm_floats)(size + ((127u - P::kBias) << 23));
      const fm_floats subnormal = normal + normal - fm_power_of_two(1 - P::kBias);
      const fm_words sign = codes << (32 - P::kBits) & 0x80000000;
      return (fm_floats)((fm_words)(subnormal < normal ? subnormal : normal) | sign) * scale;
    }
  }

  // Decodes `kCount` rows side by side. `use(k, lanes, weights)` gets a vector of each, with that many lanes in use.
  template <int kCount, class Use> __attribute__((always_inline)) void read(const i64 (&rows)[kCount], Use use) const {
    // No more than `kLeft` elements remain from `k` on.
    auto step = [&](i32 k, auto left) __attribute__((always_inline)) {
      constexpr int kLeft = decltype(left)::value, kBytes = (kLeft + 7) / 8 * P::kBits;
      auto start = FM_EACH(n) { return codes + rows[n] * P::kRowBytes + (u32)k / 8 * P::kBits; };
      fm_words words[kCount];
      fm_each<kCount>(FM_EACH(n) { words[n.value] = fm_load<fm_words, kBytes>(start(n.value)); });
      fm_each<((kLeft < kStep ? kLeft : kStep) + kWidth - 1) / kWidth>(FM_EACH(part) {
        constexpr int kPart = decltype(part)::value, kRest = kLeft - kPart * kWidth;
        fm_floats weights[kCount];
        fm_each<kCount>(FM_EACH(n) {
          const u32 stored = scales[rows[n.value] * P::kRowScales + P::block_of(k) + P::block_of(kPart * kWidth)];
          const fm_words own = P::kBits == 8 ? fm_widen_bytes<kRest>(start(n.value) + kPart * kWidth) : spread<kPart>(words[n.value]);
          weights[n.value] = decode(own, P::scale(stored, factor), P::zero(stored));
        });
        use(k + kPart * kWidth, fm_constant<(kRest < kWidth ? kRest : kWidth)>(), weights);
      });
    };
    // A whole vector of 6-bit codes reaches into the next step.
    constexpr int kReach = (FM_VECTOR_BYTES * 8 / P::kBits + 7) / 8 * 8;
    constexpr int kEnd = P::kDepth < kReach ? 0 : ((P::kDepth - kReach) / kStep + 1) * kStep;
    for (i32 k = 0; k < kEnd; k += kStep) step(k, fm_constant<kReach>());
    fm_each<(P::kDepth - kEnd + kStep - 1) / kStep>(FM_EACH(last) {
      constexpr int kStart = kEnd + decltype(last)::value * kStep;
      step(kStart, fm_constant<P::kDepth - kStart>());
    });
  }
};

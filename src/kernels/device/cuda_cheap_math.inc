// Functions without branches, for results that end in a half type.

// Within two units in the last place.
FM_INLINE float fm_cheap_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 3e-7 of its value.
FM_INLINE float fm_cheap_tanh(float x) { return fmaf(fm_cheap_reciprocal(fm_cheap_exp2(x * 2.88539008f) + 1), -2, 1); }

FM_INLINE u32 fm_pair(fm_bf16, float low, float high) { return fm_pair_bf16(low, high); }
FM_INLINE u32 fm_pair(fm_f16, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

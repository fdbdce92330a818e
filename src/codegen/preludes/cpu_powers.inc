// Powers and remainders. Follows cpu_math.inc. Those of floats are worked out in doubles, and vectorise.

FM_INLINE double fm_pow(double base, double exponent) { return __builtin_pow(base, exponent); }
FM_INLINE double fm_fmod(double a, double b) { return __builtin_fmod(a, b); }

// A power that a float can hold comes out exactly.
FM_INLINE float fm_pow(float base, float exponent) {
  float size = (float)fm_exp2(exponent * fm_log2((double)fm_abs(base)));
  bool is_whole = fm_trunc(exponent) == exponent;
  bool is_odd = is_whole & (2 * fm_trunc(exponent / 2) != exponent);
  bool is_complex = !is_whole & (base < 0) & (base > -kInfinity<float>);
  bool is_one = (exponent == 0) | (base == 1) | ((base == -1) & (fm_abs(exponent) == kInfinity<float>));
  return fm_blend(is_one, 1.0f, fm_blend(is_complex, kNan<float>, fm_blend(is_odd, fm_copysign(size, base), size)));
}

// Long division with digits of 28 bits, whose products with a float are exact. The remainder may be negative.
template <int digits> FM_INLINE double fm_long_remainder(double dividend, double divisor, double inverse) {
  double rest = dividend;
  if constexpr (digits > 1) rest = 0x1p28 * fm_long_remainder<digits - 1>(dividend, divisor, inverse);
  return fm_mad(fm_round(rest * inverse), -divisor, rest);
}

// Ten digits hold the quotient of any two floats, so this is exact.
FM_INLINE float fm_fmod(float a, float b) {
  double divisor = fm_abs(b);
  double rest = fm_long_remainder<10>(fm_abs(a) * 0x1p-252, divisor, 1 / divisor);
  return fm_blend(fm_abs(a) < fm_abs(b), a, fm_copysign((float)(rest + (rest < 0 ? divisor : 0.0)), a));
}

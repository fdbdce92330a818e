// Exponentials, logarithms, and the functions that follow from them, for CPU kernels. They vectorise, and are within
// four units in the last place for every input. T is float or double.

#define FM_FROM_LIBRARY(name) FM_INLINE double fm_##name(double x) { return __builtin_##name(x); }

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
FM_INLINE float fm_mad(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FM_INLINE double fm_mad(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
FM_INLINE float fm_mad(float a, float b, float c) { return a * b + c; }
FM_INLINE double fm_mad(double a, double b, double c) { return a * b + c; }
#endif

// c0 + c1 x + c2 x^2 + ...
template <class T, class C> FM_INLINE T fm_polynomial(T, C c0) { return (T)c0; }
template <class T, class C, class... Rest> FM_INLINE T fm_polynomial(T x, C c0, Rest... rest) {
  return fm_mad(fm_polynomial(x, rest...), x, (T)c0);
}

FM_INLINE u64 fm_bits(double x) { return __builtin_bit_cast(u64, x); }
FM_INLINE float fm_real(u32 bits) { return fm_float(bits); }
FM_INLINE double fm_real(u64 bits) { return fm_double(bits); }

template <class T> constexpr bool kIsFloat = sizeof(T) == 4;
template <class T> constexpr int kFractionBits = kIsFloat<T> ? 23 : 52;
template <class T> constexpr int kBias = kIsFloat<T> ? 127 : 1023;
template <class T> constexpr T kInfinity = __builtin_inff();
template <class T> constexpr T kNan = __builtin_nanf("");

// Adding this leaves the nearest integer in the low bits.
template <class T> constexpr T kShifter = kIsFloat<T> ? 0x1.8p23 : 0x1.8p52;

// ln 2 in two parts, the first of which has an exact product with any exponent.
template <class T> constexpr T kLn2High = kIsFloat<T> ? 0.693359375 : 0x1.62e42ffp-1;
template <class T> constexpr T kLn2Low = kIsFloat<T> ? -2.12194440e-4 : -4.2009150726810847e-11;
template <class T> constexpr T kLog2E = 1.4426950408889634;

// e^r - 1 by its Taylor series, for |r| up to ln 2 / 2. Pairs of terms do not wait for each other.
template <class T> FM_INLINE T fm_expm1_near_zero(T r) {
  T late = fm_polynomial(r, 1.0 / 720, 1.0 / 5040);
  if constexpr (!kIsFloat<T>) {
    late = fm_polynomial(r * r, late, fm_polynomial(r, 1.0 / 40320, 1.0 / 362880),
                         fm_polynomial(r, 1.0 / 3628800, 1.0 / 39916800),
                         fm_polynomial(r, 1.0 / 479001600, 1.0 / 6227020800));
  }
  T rest = fm_polynomial(r * r, fm_polynomial(r, 1.0 / 2, 1.0 / 6), fm_polynomial(r, 1.0 / 24, 1.0 / 120), late);
  return fm_mad(r * r, rest, r);
}

// Writes x as r + n ln 2 and gives r, with n in the low bits of `shifted`.
template <class T> FM_INLINE T fm_reduce_by_ln2(T x, T& shifted) {
  shifted = fm_mad(x, kLog2E<T>, kShifter<T>);
  T n = shifted - kShifter<T>;
  return fm_mad(n, -kLn2Low<T>, fm_mad(n, -kLn2High<T>, x));
}

// e^r 2^n. Two factors reach both the subnormals and infinity.
template <class T> FM_INLINE T fm_scaled_exp(T r, T shifted) {
  auto exponents = fm_bits(shifted) - fm_bits(kShifter<T>) + 2 * kBias<T>;
  T first = fm_real(exponents >> 1 << kFractionBits<T>);
  return fm_mad(fm_expm1_near_zero(r), first, first) * fm_real((exponents - (exponents >> 1)) << kFractionBits<T>);
}

// Results that vanish are selected, not computed: underflow is slow, and masked attention is full of it.
template <class T> FM_INLINE T fm_exp(T x) {
  constexpr T highest = kIsFloat<T> ? 89 : 710, lowest = kIsFloat<T> ? -104 : -746;
  T capped = x > highest ? highest : x;
  T shifted;
  T r = fm_reduce_by_ln2(x < lowest ? (T)0 : capped, shifted);
  T result = fm_scaled_exp(r, shifted);
  return x < lowest ? (T)0 : result;
}

template <class T> FM_INLINE T fm_exp2(T x) {
  constexpr T highest = kBias<T> + 2, lowest = -kBias<T> - kFractionBits<T> - 1;
  T capped = x > highest ? highest : x;
  T tame = x < lowest ? (T)0 : capped;
  T shifted = tame + kShifter<T>;
  T result = fm_scaled_exp((tame - (shifted - kShifter<T>)) * (T)0.6931471805599453, shifted);
  return x < lowest ? (T)0 : result;
}

template <class T> FM_INLINE T fm_expm1(T x) {
  constexpr T highest = kIsFloat<T> ? 89 : 710, lowest = kIsFloat<T> ? -20 : -40;
  T capped = x > highest ? highest : x;
  T shifted;
  T small = fm_expm1_near_zero(fm_reduce_by_ln2(x < lowest ? lowest : capped, shifted));
  // Half of 2^n, which is still finite for the largest n.
  T scale = fm_real((fm_bits(shifted) - fm_bits(kShifter<T>) + kBias<T> - 1) << kFractionBits<T>);
  T result = 2 * fm_mad(small, scale, scale - (T)0.5);
  return shifted == kShifter<T> ? fm_copysign(small, x) : result;
}

template <class T> FM_INLINE T fm_tanh(T x) {
  constexpr T highest = kIsFloat<T> ? 10 : 20;
  T size = fm_abs(x);
  T grown = fm_expm1(2 * (size > highest ? highest : size));
  return fm_copysign(grown / (grown + 2), x);
}

// e^size / 2, which stays finite for longer than e^size.
template <class T> FM_INLINE T fm_half_exp(T size) {
  constexpr T highest = kIsFloat<T> ? 90 : 711;
  T shifted;
  T r = fm_reduce_by_ln2(size > highest ? highest : size, shifted);
  return fm_scaled_exp(r, shifted - 1);
}

template <class T> FM_INLINE T fm_cosh(T x) {
  T half = fm_half_exp(fm_abs(x));
  return half + (T)0.25 / half;
}

// Below 1 the two halves would cancel, so there it is the Taylor series.
template <class T> FM_INLINE T fm_sinh(T x) {
  T size = fm_abs(x), z = x * x;
  T half = fm_half_exp(size);
  T late = kIsFloat<T> ? (T)(1.0 / 362880) : fm_polynomial(z, 1.0 / 362880, 1.0 / 39916800, 1.0 / 6227020800,
                                                           1.0 / 1307674368000, 1.0 / 355687428096000);
  T near = fm_mad(size * z, fm_polynomial(z, 1.0 / 6, 1.0 / 120, 1.0 / 5040, late), size);
  return fm_copysign(fm_blend(size < 1, near, half - (T)0.25 / half), x);
}

// Writes x as m 2^exponent with m near 1, and gives ln m from the series of 2 atanh((m - 1) / (m + 1)).
template <class T> FM_INLINE T fm_log_of_mantissa(T x, T& exponent) {
  constexpr T least_normal = kIsFloat<T> ? 0x1p-126 : 0x1p-1022, root_of_half = 0x1.6a09e667f3bcdp-1;
  T enlarged = x * (T)(1LL << kFractionBits<T>);
  auto bits = fm_bits(x < least_normal ? enlarged : x) + (fm_bits((T)1) - fm_bits(root_of_half));
  exponent = fm_real(fm_bits(kShifter<T>) + (bits >> kFractionBits<T>)) -
             (x < least_normal ? kShifter<T> + kBias<T> + kFractionBits<T> : kShifter<T> + kBias<T>);
  T f = fm_real((bits & (fm_bits(least_normal) - 1)) + fm_bits(root_of_half)) - 1;
  T s = f / (f + 2), z = s * s;
  T late = kIsFloat<T> ? (T)(2.0 / 9) : fm_polynomial(z, 2.0 / 9, 2.0 / 11, 2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19, 2.0 / 21);
  return fm_mad(s, z * fm_polynomial(z, 2.0 / 3, 2.0 / 5, 2.0 / 7, late) - f, f);
}

template <class T> FM_INLINE T fm_log_edges(T x, T result) {
  T finite = x < kInfinity<T> ? result : x;
  T defined = x == 0 ? -kInfinity<T> : finite;
  return x < 0 ? kNan<T> : defined;
}

template <class T> FM_INLINE T fm_log(T x) {
  T exponent;
  T rest = fm_log_of_mantissa(x, exponent);
  return fm_log_edges(x, fm_mad(exponent, kLn2High<T>, fm_mad(exponent, kLn2Low<T>, rest)));
}

template <class T> FM_INLINE T fm_log2(T x) {
  T exponent;
  T rest = fm_log_of_mantissa(x, exponent);
  return fm_log_edges(x, fm_mad(rest, kLog2E<T>, exponent));
}

// With log10 2 in two parts, a power of ten gives an integer.
template <class T> FM_INLINE T fm_log10(T x) {
  constexpr T high = kIsFloat<T> ? 0x1.344p-2 : 0x1.3441350ap-2;
  constexpr T low = kIsFloat<T> ? 4.6050389811952137e-6 : -1.9043128467164275e-12;
  T exponent;
  T rest = fm_log_of_mantissa(x, exponent);
  return fm_log_edges(x, fm_mad(exponent, high, fm_mad(rest, (T)0.4342944819032518, exponent * low)));
}

// ln(1 + x) + doublings ln 2
template <class T> FM_INLINE T fm_log1p_doubled(T x, T doublings) {
  T sum = x + 1;
  T exponent;
  T rest = fm_log_of_mantissa(sum, exponent) + (x - (sum - 1)) / sum;
  exponent += doublings;
  return fm_log_edges(sum, fm_mad(exponent, kLn2High<T>, fm_mad(exponent, kLn2Low<T>, rest)));
}

template <class T> FM_INLINE T fm_log1p(T x) {
  T result = fm_log1p_doubled(x, (T)-0.0);
  return x == 0 ? x : result;
}

// ln(1 + excess), or ln(2 size) for a size whose square might overflow.
template <class T> FM_INLINE T fm_hyperbolic_angle(T size, T excess) {
  bool is_huge = size > (T)0x1p60;
  return fm_log1p_doubled(fm_blend(is_huge, size, excess), fm_blend(is_huge, (T)1, (T)0));
}

template <class T> FM_INLINE T fm_asinh(T x) {
  T size = fm_abs(x);
  return fm_copysign(fm_hyperbolic_angle(size, size + x * x / (1 + fm_sqrt(fm_mad(x, x, (T)1)))), x);
}

template <class T> FM_INLINE T fm_acosh(T x) {
  T above = x - 1;
  return fm_blend(x < 1, kNan<T>, fm_hyperbolic_angle(x, above + fm_sqrt(fm_mad(above, above, 2 * above))));
}

template <class T> FM_INLINE T fm_atanh(T x) {
  T size = fm_abs(x);
  return fm_copysign(fm_log1p(2 * size / (1 - size)) / 2, x);
}

FM_FROM_LIBRARY(erf)
FM_FROM_LIBRARY(erfc)

// Least-squares fits: of erf(x) / x - 1 in x^2 below 1, and of log2 erfc(x) in x - 1 from there to 4.
FM_INLINE float fm_erf(float x) {
  float size = __builtin_fabsf(x);
  float near = fm_mad(size, fm_polynomial(size * size, 0.128379166f, -0.376126269f, 0.112835975f, -0.0268543288f,
                                          0.00518931194f, -0.000801885499f, 7.88249711e-05f), size);
  float beyond = (size > 4.0f ? 4.0f : size) - 1;
  float power = fm_polynomial(beyond, -2.66841671f, -3.80722346f, -1.21637479f, -0.0598169398f, 0.0141623677f,
                              -0.00254645413f, 0.000242234886f);
  float shifted = power + kShifter<float>;
  float rest = fm_polynomial(power - (shifted - kShifter<float>), 1.0f, 0.693147181f, 0.240226507f, 0.0555041087f, 0.00961812911f,
                             0.00133335581f, 0.000154035304f);
  float far = fm_mad(-rest, fm_float((fm_bits(shifted) + 127) << 23), 1);
  return __builtin_copysignf(size < 1 ? near : far, x);
}

// A Chebyshev fit of erfc(x) e^(x^2) / t in t = 2 / (2 + x). The square needs a double.
FM_INLINE float fm_erfc(float x) {
  double size = fm_abs(fm_blend(fm_abs(x) > 10.2f, 10.2f, x));
  double t = 2 / (2 + size);
  double fit = fm_polynomial(t, 0.2820864976521, 0.2823034821464, 0.2446264745464, 0.1889712119788, 0.04196061553143,
                             0.06782219719531, -0.07614741320676, -0.2298398402059, 0.3396997306481, -0.1743304736071,
                             0.03284751938622);
  float tail = (float)(fm_exp(-size * size) * t * fit);
  return fm_blend(x < 0, 2 - tail, tail);
}

// Transcendental functions for CPU kernels that need any. The common ones on floats vectorise, and are within
// four units in the last place for every input. The rest call the C library.

FM_BUILTIN(log10, log10)
FM_BUILTIN(erfc, erfc)
FM_BUILTIN(tan, tan)
FM_BUILTIN(asin, asin)
FM_BUILTIN(acos, acos)
FM_BUILTIN(atan, atan)
FM_BUILTIN(sinh, sinh)
FM_BUILTIN(cosh, cosh)
FM_BUILTIN(asinh, asinh)
FM_BUILTIN(acosh, acosh)
FM_BUILTIN(atanh, atanh)
FM_BUILTIN2(fmod)
FM_BUILTIN2(pow)
FM_BUILTIN2(atan2)

#define FM_DOUBLE(name) FM_INLINE double fm_##name(double x) { return __builtin_##name(x); }
FM_DOUBLE(exp) FM_DOUBLE(exp2) FM_DOUBLE(expm1) FM_DOUBLE(log) FM_DOUBLE(log2) FM_DOUBLE(log1p)
FM_DOUBLE(tanh) FM_DOUBLE(erf) FM_DOUBLE(sin) FM_DOUBLE(cos)

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
FM_INLINE float fm_mad(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
FM_INLINE float fm_mad(float a, float b, float c) { return a * b + c; }
#endif

// c0 + c1 x + c2 x^2 + ...
FM_INLINE float fm_polynomial(float, float c0) { return c0; }
template <class... Rest> FM_INLINE float fm_polynomial(float x, float c0, Rest... rest) {
  return fm_mad(fm_polynomial(x, rest...), x, c0);
}

// ln 2 in two parts, the first of which has an exact product with any exponent.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f, kLog2E = 1.44269504f;

// Adding this leaves the nearest integer in the low bits.
constexpr float kShifter = 0x1.8p23f;

// e^r - 1 by its Taylor series, for |r| up to ln 2 / 2. Pairs of terms do not wait for each other.
FM_INLINE float fm_expm1_near_zero(float r) {
  float rest = fm_polynomial(r * r, fm_polynomial(r, 1.0f / 2, 1.0f / 6), fm_polynomial(r, 1.0f / 24, 1.0f / 120),
                             fm_polynomial(r, 1.0f / 720, 1.0f / 5040));
  return fm_mad(r * r, rest, r);
}

// e^r 2^n, with n in the low bits of `shifted`. Two factors reach both the subnormals and infinity.
FM_INLINE float fm_scaled_exp(float r, float shifted) {
  i32 n = (i32)(fm_bits(shifted) - fm_bits(kShifter));
  i32 half = n >> 1;
  float first = fm_float((u32)(half + 127) << 23);
  return fm_mad(fm_expm1_near_zero(r), first, first) * fm_float((u32)(n - half + 127) << 23);
}

// Results that vanish are selected, not computed: underflow is slow, and masked attention is full of it.
FM_INLINE float fm_exp(float x) {
  float capped = x > 89.0f ? 89.0f : x;
  float tame = x < -104.0f ? 0.0f : capped;
  float shifted = fm_mad(tame, kLog2E, kShifter);
  float n = shifted - kShifter;
  float result = fm_scaled_exp(fm_mad(n, -kLn2Low, fm_mad(n, -kLn2High, tame)), shifted);
  return x < -104.0f ? 0.0f : result;
}

FM_INLINE float fm_exp2(float x) {
  float capped = x > 129.0f ? 129.0f : x;
  float tame = x < -151.0f ? 0.0f : capped;
  float shifted = tame + kShifter;
  float result = fm_scaled_exp((tame - (shifted - kShifter)) * 0.693147181f, shifted);
  return x < -151.0f ? 0.0f : result;
}

FM_INLINE float fm_expm1(float x) {
  float capped = x > 89.0f ? 89.0f : x;
  float tame = x < -20.0f ? -20.0f : capped;
  float shifted = fm_mad(tame, kLog2E, kShifter);
  float n = shifted - kShifter;
  float small = fm_expm1_near_zero(fm_mad(n, -kLn2Low, fm_mad(n, -kLn2High, tame)));
  // Half of 2^n, which is still finite when n is 128.
  float scale = fm_float((fm_bits(shifted) - fm_bits(kShifter) + 126) << 23);
  float result = 2 * fm_mad(small, scale, scale - 0.5f);
  return n == 0 ? __builtin_copysignf(small, x) : result;
}

FM_INLINE float fm_tanh(float x) {
  float size = __builtin_fabsf(x);
  float grown = fm_expm1(2 * (size > 10.0f ? 10.0f : size));
  return __builtin_copysignf(grown / (grown + 2), x);
}

// Writes x as m 2^exponent with m near 1, and gives ln m from the series of 2 atanh((m - 1) / (m + 1)).
FM_INLINE float fm_log_of_mantissa(float x, float& exponent) {
  float enlarged = x * 0x1p23f;
  u32 bits = fm_bits(x < 0x1p-126f ? enlarged : x) - 0x3F3504F3;
  exponent = (float)((i32)bits >> 23) - (x < 0x1p-126f ? 23.0f : 0.0f);
  float f = fm_float((bits & 0x7FFFFF) + 0x3F3504F3) - 1;
  float s = f / (f + 2);
  float tail = s * s * fm_polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return fm_mad(s, tail - f, f);
}

FM_INLINE float fm_log_edges(float x, float result) {
  float finite = x < __builtin_inff() ? result : x;
  float defined = x == 0 ? -__builtin_inff() : finite;
  return x < 0 ? __builtin_nanf("") : defined;
}

FM_INLINE float fm_log(float x) {
  float exponent;
  float rest = fm_log_of_mantissa(x, exponent);
  return fm_log_edges(x, fm_mad(exponent, kLn2High, fm_mad(exponent, kLn2Low, rest)));
}

FM_INLINE float fm_log2(float x) {
  float exponent;
  float rest = fm_log_of_mantissa(x, exponent);
  return fm_log_edges(x, fm_mad(rest, kLog2E, exponent));
}

FM_INLINE float fm_log1p(float x) {
  float sum = x + 1;
  float exponent;
  float rest = fm_log_of_mantissa(sum, exponent) + (x - (sum - 1)) / sum;
  float result = fm_log_edges(sum, fm_mad(exponent, kLn2High, fm_mad(exponent, kLn2Low, rest)));
  return x == 0 ? x : result;
}

// Least-squares fits: of erf(x) / x - 1 in x^2 below 1, and of log2 erfc(x) in x - 1 from there to 4.
FM_INLINE float fm_erf(float x) {
  float size = __builtin_fabsf(x);
  float near = fm_mad(size, fm_polynomial(size * size, 0.128379166f, -0.376126269f, 0.112835975f, -0.0268543288f,
                                          0.00518931194f, -0.000801885499f, 7.88249711e-05f), size);
  float beyond = (size > 4.0f ? 4.0f : size) - 1;
  float power = fm_polynomial(beyond, -2.66841671f, -3.80722346f, -1.21637479f, -0.0598169398f, 0.0141623677f,
                              -0.00254645413f, 0.000242234886f);
  float shifted = power + kShifter;
  float rest = fm_polynomial(power - (shifted - kShifter), 1.0f, 0.693147181f, 0.240226507f, 0.0555041087f, 0.00961812911f,
                             0.00133335581f, 0.000154035304f);
  float far = fm_mad(-rest, fm_float((fm_bits(shifted) + 127) << 23), 1);
  return __builtin_copysignf(size < 1 ? near : far, x);
}

FM_INLINE double fm_fraction(double x) { return x - __builtin_rint(x); }

// sin(size + 2 pi phase). The pieces of 1 / 2 pi have 28 bits, so their products with any float are exact.
FM_INLINE float fm_sine_wave(float size, double phase) {
  double x = size;
  double turns = fm_fraction(x * 0x1.45f3068p-3) + fm_fraction(x * 0x1.727220ap-29) +
                 fm_fraction(x * 0x1.29fc274p-58) + fm_fraction(x * 0x1.7d1f534p-86) +
                 fm_fraction(x * 0x1.bb81b68p-115) + x * 0x1.14acc9e21c820p-141 + phase;
  double half_turns = __builtin_rint(2 * turns);
  double r = 2 * turns - half_turns;
  float z = (float)(r * r);
  double series = fm_polynomial(z, -5.16771276f, 2.55016332f, -0.599252198f, 0.0820504018f, -0.00702838634f);
  double sign = 1 - 4 * __builtin_fabs(fm_fraction(half_turns * 0.5));
  float result = (float)(sign * r * (3.141592653589793 + r * r * series));
  float below = result > 1.0f ? 1.0f : result;
  return result < -1.0f ? -1.0f : below;
}

FM_INLINE float fm_sin(float x) {
  return fm_float(fm_bits(fm_sine_wave(__builtin_fabsf(x), 0)) ^ (fm_bits(x) & 0x80000000));
}
FM_INLINE float fm_cos(float x) {
  float result = fm_sine_wave(__builtin_fabsf(x), 0.25);
  return __builtin_fabsf(x) < 0x1p-12f ? 1.0f : result;
}

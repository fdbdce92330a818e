// The circular functions and their inverses. Follows cpu_math.inc, and is as accurate.

FM_FROM_LIBRARY(sin)
FM_FROM_LIBRARY(cos)
FM_FROM_LIBRARY(tan)

FM_INLINE double fm_fraction(double x) { return x - __builtin_rint(x); }

// sin(size + 2 pi phase). The pieces of 1 / 2 pi have 28 bits, so their products with any float are exact.
FM_INLINE float fm_sine_wave(float size, double phase) {
  double x = size;
  auto plus_turns = [x](double start) __attribute__((always_inline)) {
    return start + fm_fraction(x * 0x1.45f3068p-3) + fm_fraction(x * 0x1.727220ap-29) +
           fm_fraction(x * 0x1.29fc274p-58) + fm_fraction(x * 0x1.7d1f534p-86) + fm_fraction(x * 0x1.bb81b68p-115) +
           x * 0x1.14acc9e21c820p-141;
  };
  double half_turns = __builtin_rint(2 * plus_turns(phase));
  // Near a zero the large terms must cancel before the small ones are added.
  double r = 2 * plus_turns(phase - half_turns / 2);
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
FM_INLINE float fm_tan(float x) { return fm_sin(x) / fm_cos(x); }

// Chebyshev fits of (atan(t) / t - 1) / t^2 in t^2, for |t| up to 1/2.
template <class T> FM_INLINE T fm_atan_near_zero(T t) {
  T z = t * t;
  T fit = kIsFloat<T> ? fm_polynomial(z, -0.333333329, 0.199998752, -0.142798011, 0.110068807, -0.0823550576, 0.0422568596)
                      : fm_polynomial(z, -0.33333333333333326, 0.199999999999916, -0.14285714284106286, 0.11111110990139533,
                                      -0.090909043703113477, 0.076921984512579405, -0.066650528567940132, 0.058664967492257077,
                                      -0.051575162255529726, 0.042835787055734225, -0.028953521232526252, 0.011152908092096215);
  return fm_mad(t * z, fit, t);
}

// The angle is a number of eighths of a turn, and a rest.
template <class T> FM_INLINE T fm_atan2(T y, T x) {
  constexpr T high = kIsFloat<T> ? 0x1.922p-1 : 0x1.921fb544p-1;
  constexpr T low = kIsFloat<T> ? -2.2272275516903843e-6 : 3.0385502532530963e-11;
  T rise = fm_abs(y), run = fm_abs(x);
  bool is_steep = rise > run;
  T quotient = fm_blend(is_steep, run, rise) / fm_blend(is_steep, rise, run);
  T slope = fm_blend(rise == run, fm_blend(run == 0, (T)0, (T)1), quotient);
  bool is_diagonal = slope > (T)0.5;
  T rest = fm_atan_near_zero(fm_blend(is_diagonal, (slope - 1) / (slope + 1), slope));
  T eighths = fm_blend(is_diagonal, (T)1, fm_blend(is_steep, (T)2, (T)0));
  T side = fm_copysign((T)1, x);
  eighths = fm_mad(side, eighths - 2, (T)2);
  rest *= fm_blend(is_steep, -side, side);
  return fm_copysign(fm_mad(eighths, high, fm_mad(eighths, low, rest)), y);
}

template <class T> FM_INLINE T fm_atan(T x) { return fm_atan2(x, (T)1); }

// The other leg of a right triangle whose hypotenuse is 1.
template <class T> FM_INLINE T fm_other_leg(T x) {
  return fm_sqrt(fm_blend(fm_abs(x) < (T)0.5, fm_mad(-x, x, (T)1), (1 - x) * (1 + x)));
}
template <class T> FM_INLINE T fm_asin(T x) { return fm_atan2(x, fm_other_leg(x)); }
template <class T> FM_INLINE T fm_acos(T x) { return fm_atan2(fm_other_leg(x), x); }

// The transcendental primitives. The common ones have vector forms for float, good to about 2 ulp; their
// polynomials are minimax fits on the stated ranges. The others, and all of double, go through the C library.
#pragma once
#include "arithmetic.h"

namespace fw {
namespace single {

// Each function is a template only so that a kernel that does not use it does not pay to compile it.

// c0 + x * (c1 + x * (...))
template <class V, class... Rest> FW_INLINE V polynomial(V x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return all(c0);
  else return fma(polynomial(x, rest...), x, all(c0));
}

// Adding this rounds a small float to an integer, which lands in the low bits.
constexpr float ROUNDER = 0x1.8p23f;
constexpr float LOG2_E = 1.44269504f, LN2 = 0.6931472f, LN2_REST = -1.9046542e-09f;

// p * 2^n for a normal result, where `n` still has ROUNDER added.
template <class V> FW_INLINE V scaled(V p, V n) { return (V)((ints)p + ((ints)n << 23)); }

// The same for any result. `x` is the exponential's argument, in which `unit` is a doubling.
template <class V> FW_INLINE V scaled(V p, V n, V x, float unit) {
  if (__builtin_expect(lane_bits(abs(x) < 125 * unit) == (1u << W) - 1, 1)) return scaled(p, n);
  // Lanes that underflow are left out of the products, which would be slow for them.
  const ints vanishes = x < -151 * unit, whole = ((ints)n - (ints)all(ROUNDER)) & ~vanishes, half = whole >> 1;
  const V y = p * (V)((half + 127) << 23) * (V)((whole - half + 127) << 23);
  return vanishes ? V{} : x > 129 * unit ? all(infinity<float>()) : y;
}

// x less the multiple of ln 2 that `n` counts.
template <class V> FW_INLINE V less_doublings(V x, V n) {
  return fma(n - ROUNDER, all(-LN2_REST), fma(n - ROUNDER, all(-LN2), x));
}

template <class V> FW_INLINE V exp(V x) {
  const V n = fma(x, all(LOG2_E), all(ROUNDER)), r = less_doublings(x, n);
  const V p = polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.041668266f, 0.008368676f, 0.0013820743f);
  return scaled(p, n, x, LN2);
}

// 2^r on [-1/2, 1/2]
template <class V> FW_INLINE V exp2_near_zero(V r) {
  return polynomial(r, 1.0f, 0.6931472f, 0.24022648f, 0.055503596f, 0.009618499f, 0.001339097f, 0.0001532931f);
}

template <class V> FW_INLINE V exp2_normal(V x) {
  const V n = x + ROUNDER;
  return scaled(exp2_near_zero(x - (n - ROUNDER)), n);
}

template <class V> FW_INLINE V exp2(V x) {
  const V n = x + ROUNDER;
  return scaled(exp2_near_zero(x - (n - ROUNDER)), n, x, 1);
}

template <class V> FW_INLINE V expm1(V x) {
  const V held = x < -20 ? all(-20.0f) : x > 89 ? all(89.0f) : x;
  const V n = fma(held, all(LOG2_E), all(ROUNDER)), r = less_doublings(held, n);
  const V p = polynomial(r, 0.5f, 0.16666667f, 0.04166649f, 0.008333208f, 0.0013932671f, 0.00019944267f);
  const V half = scaled(all(0.5f), n);  // 2^n itself may overflow
  return abs(x) < 0x1p-25f ? x : 2 * fma(fma(p, r * r, r), half, half - 0.5f);
}

template <class V> FW_INLINE V tanh(V x) {
  const V a = abs(x), s = x * x;
  const V small = fma(polynomial(s, -0.33333284f, 0.13331486f, -0.053743172f, 0.020649709f, -0.005716203f) * s, a, a);
  const V large = 1 - 2 / (exp2_normal((a < 10 ? a : all(10.0f)) * (2 * LOG2_E)) + 1);
  return copysign(a >= 0.625f ? large : small, x);
}

template <class V> FW_INLINE V erf(V x) {
  const V a = abs(x), t = (a < 4 ? a : all(4.0f)) - 1;
  const V small = polynomial(x * x, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f, 0.005190734f,
                             -0.00080307614f, 7.920368e-05f);
  // log2(erfc) on [1, 4]
  const V tail = polynomial(t, -2.6684167f, -3.8072214f, -1.2164017f, -0.059698768f, 0.0139460135f, -0.0023766863f,
                            0.0001954663f);
  return copysign(a >= 1 ? 1 - exp2_normal(tail) : fma(small, a, a), x);
}

template <class V> FW_INLINE V normal_cdf(V x) {
  const V a = abs(x);
  // log2 of the upper tail on [0, 5.6]. Further out the tail is lost beside 1.
  const V exponent = polynomial(a, -1.0f, -1.151106f, -0.4591982f, -0.05253645f, 0.007136787f, -0.00020534759f,
                                -0.0001525192f, 3.111279e-05f, -2.0416073e-06f);
  const V tail = (V)((ints)exp2_normal(exponent) & (a < 5.6f));
  return (V)((ints)(x < 0 ? tail : 1 - tail) | (x != x));
}

// `combine(e, ln m)`, where x = m * 2^e and m is in [sqrt 1/2, sqrt 2).
template <class V, class F> FW_INLINE V logarithm(V x, F combine) {
  const ints subnormal = x < 0x1p-126f, raw = (ints)(subnormal ? x * 0x1p23f : x);
  const ints e = (raw - (ints)all(0.70710678f)) >> 23;
  const V f = (V)(raw - (e << 23)) - 1;
  const V p = polynomial(f, -0.5f, 0.33333316f, -0.2500081f, 0.20002301f, -0.16624558f, 0.14180948f, -0.13128504f,
                         0.12882942f, -0.078616634f);
  const V y = combine(convert<float>(e - (subnormal & 23)), fma(p, f * f, f));
  return x > 0 ? (x < infinity<float>() ? y : x) : x == 0 ? all(-infinity<float>()) : all(nan<float>());
}

template <class V> FW_INLINE V log(V x) {
  return logarithm(x, [](V e, V m) { return fma(e, all(LN2), fma(e, all(LN2_REST), m)); });
}

template <class V> FW_INLINE V log2(V x) {
  return logarithm(x, [](V e, V m) { return fma(m, all(LOG2_E), e); });
}

template <class V> FW_INLINE V log1p(V x) {
  const V u = 1 + x, y = log(u);
  return u == 1 ? x : abs(y) < infinity<float>() ? y + (x - (u - 1)) / u : y;
}

// sin(x + quarters * pi / 2)
template <class V, class F> FW_INLINE V sine(V x, int quarters, F exact) {
  const V rounded = fma(x, all(0.63661977f), all(ROUNDER)), n = rounded - ROUNDER;
  const V r = fma(n, all(1.7151245e-15f), fma(n, all(4.371139e-08f), fma(n, all(-1.5707964f), x))), s = r * r;
  const V odd = fma(polynomial(s, -0.16666654f, 0.008332098f, -0.00019506023f) * s, r, r);
  const V even = polynomial(s, 1.0f, -0.5f, 0.041666646f, -0.0013887291f, 2.4428646e-05f);
  const ints quadrant = (ints)rounded + quarters;
  const V y = (V)((ints)((quadrant & 1) != 0 ? even : odd) ^ ((quadrant & 2) << 30));
  // Three floats hold too few digits of pi for larger arguments.
  const ints far = abs(x) > 0x1p18f;
  return __builtin_expect(any(far), 0) ? (far ? each(exact, x) : y) : y;
}

template <class V> FW_INLINE V sin(V x) { return x == 0 ? x : sine(x, 0, FW_LIBM(sin)); }
template <class V> FW_INLINE V cos(V x) { return sine(x, 1, FW_LIBM(cos)); }

}  // namespace single

// A scalar takes the vector's way too, so that a result does not depend on the schedule.
#define FW_VECTORISED(name, for_double)                               \
  template <class V> FW_INLINE V name(V x) {                          \
    if constexpr (same<V, float>) return single::name(all(x))[0];     \
    else if constexpr (same<V, floats>) return single::name(x);       \
    else return each(for_double, x);                                  \
  }
#define FW_FROM_LIBM(name) \
  template <class V, class... Rest> FW_INLINE V name(V x, Rest... rest) { return each(FW_LIBM(name), x, rest...); }

FW_VECTORISED(exp, FW_LIBM(exp))
FW_VECTORISED(exp2, FW_LIBM(exp2))
FW_VECTORISED(expm1, FW_LIBM(expm1))
FW_VECTORISED(tanh, FW_LIBM(tanh))
FW_VECTORISED(erf, FW_LIBM(erf))
FW_VECTORISED(normal_cdf, [](auto t) { return 0.5 * (1 + __builtin_erf(t * 0.70710678118654752440)); })
FW_VECTORISED(log, FW_LIBM(log))
FW_VECTORISED(log2, FW_LIBM(log2))
FW_VECTORISED(log1p, FW_LIBM(log1p))
FW_VECTORISED(sin, FW_LIBM(sin))
FW_VECTORISED(cos, FW_LIBM(cos))

template <class V> FW_INLINE V sigmoid(V x) { return 1 / (1 + exp(-x)); }

FW_FROM_LIBM(erfc)
FW_FROM_LIBM(log10)
FW_FROM_LIBM(tan)
FW_FROM_LIBM(asin)
FW_FROM_LIBM(acos)
FW_FROM_LIBM(atan)
FW_FROM_LIBM(sinh)
FW_FROM_LIBM(cosh)
FW_FROM_LIBM(asinh)
FW_FROM_LIBM(acosh)
FW_FROM_LIBM(atanh)
FW_FROM_LIBM(lgamma)
FW_FROM_LIBM(pow)
FW_FROM_LIBM(atan2)
FW_FROM_LIBM(hypot)
FW_FROM_LIBM(fmod)

}  // namespace fw

// The elementwise primitives, on held types. `ir/primitives.py` says what each means.
#ifndef FW_MATH_CUH
#define FW_MATH_CUH

#include "types.cuh"

namespace fw {

// The type in which arithmetic on T cannot overflow: integers wrap.
template <class T> using Wrapping = Choose<is_float<T>, T, Choose<sizeof(T) == 8, u64, u32>>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class T> FW_INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> FW_INLINE bool eq(T a, T b) { return a == b; }
template <class T> FW_INLINE bool ne(T a, T b) { return a != b; }
template <class T> FW_INLINE bool lt(T a, T b) { return a < b; }
template <class T> FW_INLINE bool le(T a, T b) { return a <= b; }

// For float these are single instructions, in scalar_ptx.cuh.
template <class T> FW_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FW_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T> FW_INLINE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> FW_INLINE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> FW_INLINE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> FW_INLINE T div(T a, T b) { return a / b; }
template <class T> FW_INLINE T neg(T a) { return T(-Wrapping<T>(a)); }
template <class T> FW_INLINE T abs(T a) { return a > 0 ? a : neg(a); }
FW_INLINE float abs(float a) { return ::fabsf(a); }
FW_INLINE double abs(double a) { return ::fabs(a); }

template <class T> FW_INLINE T bitwise_and(T a, T b) { return T(a & b); }
template <class T> FW_INLINE T bitwise_or(T a, T b) { return T(a | b); }
template <class T> FW_INLINE T bitwise_xor(T a, T b) { return T(a ^ b); }
template <class T> FW_INLINE T bitwise_not(T a) { return T(~a); }
FW_INLINE bool bitwise_not(bool a) { return !a; }

// A count that is negative or too large shifts every bit out.
template <class T> FW_INLINE T bitwise_left_shift(T a, T count) {
  return Wrapping<T>(count) < 8 * sizeof(T) ? T(Wrapping<T>(a) << count) : T(0);
}

template <class T> FW_INLINE T bitwise_right_shift(T a, T count) {
  return T(a >> int(minimum(Wrapping<T>(count), Wrapping<T>(8 * sizeof(T) - is_signed<T>))));
}

// C++ leaves a zero divisor undefined, and also the lowest integer by -1.
template <class T> FW_INLINE bool is_safe_divisor(T b) { return b != 0 && !(is_signed<T> && b == T(-1)); }
template <class T> FW_INLINE T quotient(T a, T b) { return is_safe_divisor(b) ? T(a / b) : neg(a); }
template <class T> FW_INLINE T rest(T a, T b) { return is_safe_divisor(b) ? T(a % b) : T(0); }

// n / d for n < 2^31, where shift = ceil(log2(d)) and magic = 2^32 * (2^shift - d) / d + 1.
FW_INLINE u32 divide(u32 n, u32 magic, u32 shift) { return (__umulhi(n, magic) + n) >> shift; }

#define FW_UNARY(name)                                     \
  FW_INLINE float name(float a) { return ::name##f(a); } \
  FW_INLINE double name(double a) { return ::name(a); }
#define FW_BINARY(name)                                                \
  FW_INLINE float name(float a, float b) { return ::name##f(a, b); } \
  FW_INLINE double name(double a, double b) { return ::name(a, b); }

FW_UNARY(floor) FW_UNARY(ceil) FW_UNARY(trunc) FW_UNARY(sqrt) FW_UNARY(rsqrt)
FW_UNARY(exp) FW_UNARY(exp2) FW_UNARY(expm1) FW_UNARY(log) FW_UNARY(log2) FW_UNARY(log10) FW_UNARY(log1p)
FW_UNARY(sin) FW_UNARY(cos) FW_UNARY(tan) FW_UNARY(asin) FW_UNARY(acos) FW_UNARY(atan)
FW_UNARY(sinh) FW_UNARY(cosh) FW_UNARY(tanh) FW_UNARY(asinh) FW_UNARY(acosh) FW_UNARY(atanh)
FW_UNARY(erf) FW_UNARY(erfc) FW_UNARY(lgamma)
FW_BINARY(copysign) FW_BINARY(pow) FW_BINARY(atan2) FW_BINARY(hypot) FW_BINARY(fmod)

#undef FW_UNARY
#undef FW_BINARY

FW_INLINE float round(float a) { return ::rintf(a); }
FW_INLINE double round(double a) { return ::rint(a); }
FW_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
FW_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

FW_INLINE float sigmoid(float x) { return fast_reciprocal(1.0f + ::expf(-x)); }
FW_INLINE double sigmoid(double x) { return 1.0 / (1.0 + ::exp(-x)); }

FW_INLINE double normal_cdf(double x) { return 0.5 * (1.0 + ::erf(x * 0.70710678118654752440)); }

// The tail beyond |x| is 2^p(|x|). p is a minimax fit of the tail's absolute error, which is under 1.5e-7 with all
// roundings. It falls steadily to -inf, so large arguments need no clamp.
FW_INLINE float normal_cdf(float x) {
  const float t = ::fabsf(x);
  float p = ::fmaf(-1.8133239e-06f, t, 2.8659379e-05f);
  p = ::fmaf(p, t, -0.00014221396f);
  p = ::fmaf(p, t, -0.0002269502f);
  p = ::fmaf(p, t, 0.007160699f);
  p = ::fmaf(p, t, -0.05255002f);
  p = ::fmaf(p, t, -0.45919472f);
  p = ::fmaf(p, t, -1.1511062f);
  const float tail = fast_exp2(::fmaf(p, t, -1.0f));
  return x > 0.0f ? 1.0f - tail : tail;
}

}  // namespace fw

#endif

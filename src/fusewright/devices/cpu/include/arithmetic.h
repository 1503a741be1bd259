// The exact elementwise primitives. Each takes scalars, or vectors only.
#pragma once
#include "vector.h"

namespace fw {

template <class T> constexpr T infinity() { return __builtin_inff(); }
template <class T> constexpr T nan() { return __builtin_nanf(""); }

// A constant in the shape of V.
template <class V> FW_INLINE V constant(lane<V> x) {
  if constexpr (is_vector<V>) return x - V{};
  else return x;
}

// The result of C++'s comparison as a bool or a mask.
template <class C> FW_INLINE auto truth(C c) {
  if constexpr (is_vector<C>) return (mask) __builtin_convertvector(c, ints);
  else return c;
}

template <class C, class V> FW_INLINE V where(C c, V a, V b) {
  if constexpr (is_vector<C>) return __builtin_convertvector((ints)c, vec<Signed<sizeof(lane<V>)>>) != 0 ? a : b;
  else return c ? a : b;
}

template <class V> FW_INLINE auto eq(V a, V b) { return truth(a == b); }
template <class V> FW_INLINE auto ne(V a, V b) { return truth(a != b); }
template <class V> FW_INLINE auto lt(V a, V b) { return truth(a < b); }
template <class V> FW_INLINE auto le(V a, V b) { return truth(a <= b); }
template <class V> FW_INLINE auto is_zero(V x) { return eq(x, V{}); }

template <class To, class V> FW_INLINE auto cast(V x) {
  if constexpr (same<To, bool>) return ne(x, V{});
  else if constexpr (same<V, mask>) return convert<To>((ints)x & 1);
  else if constexpr (is_vector<V>) return convert<To>(x);
  else if constexpr (is_float<V> && sizeof(To) < 4) return To(i32(x));
  else return To(x);
}

template <class V> FW_INLINE V add(V a, V b) { return a + b; }
template <class V> FW_INLINE V sub(V a, V b) { return a - b; }
template <class V> FW_INLINE V mul(V a, V b) { return a * b; }
template <class V> FW_INLINE V div(V a, V b) { return a / b; }
template <class V> FW_INLINE V neg(V x) { return -x; }
template <class V> FW_INLINE V rsqrt(V x) { return 1 / sqrt(x); }

// NaN wins. x86's instruction gives its second operand if either is NaN, and all ones is a NaN.
#if FW_X86
#define FW_EXTREME(avx, neon)                            \
  if constexpr (same<V, floats>) {                       \
    V y;                                                 \
    asm(avx " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b));   \
    return (V)((ints)y | (a != a));                      \
  }
#elif FW_NEON
#define FW_EXTREME(avx, neon)                                      \
  if constexpr (same<V, floats>) {                                 \
    asm(neon " %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));   \
    return a;                                                      \
  }
#else
#define FW_EXTREME(avx, neon)
#endif

template <class V> FW_INLINE V maximum(V a, V b) {
  FW_EXTREME("vmaxps", "fmax")
  return a != a ? a : a > b ? a : b;
}

template <class V> FW_INLINE V minimum(V a, V b) {
  FW_EXTREME("vminps", "fmin")
  return a != a ? a : a < b ? a : b;
}

// The integers as wide as V.
template <class V> using Bits = choose<is_vector<V>, vec<Signed<sizeof(lane<V>)>>, Signed<sizeof(lane<V>)>>;

template <class V> FW_INLINE Bits<V> sign_bit() { return bits<Bits<V>>(constant<V>(-0.0f)); }

template <class V> FW_INLINE V abs(V x) {
  if constexpr (is_float<V>) return bits<V>(bits<Bits<V>>(x) & ~sign_bit<V>());
  else return x < 0 ? V(-x) : x;
}

template <class V> FW_INLINE V copysign(V a, V b) {
  return bits<V>(bits<Bits<V>>(abs(a)) | (bits<Bits<V>>(b) & sign_bit<V>()));
}

template <class V> FW_INLINE V bitwise_and(V a, V b) { return a & b; }
template <class V> FW_INLINE V bitwise_or(V a, V b) { return a | b; }
template <class V> FW_INLINE V bitwise_xor(V a, V b) { return a ^ b; }
template <class V> FW_INLINE V bitwise_not(V x) {
  if constexpr (same<V, bool>) return !x;
  else return ~x;
}

// A count that is negative or too large shifts every bit out.
template <class V> FW_INLINE V bitwise_left_shift(V a, V b) {
  constexpr lane<V> top = 8 * sizeof(lane<V>) - 1;
  return (b & top) == b ? V(a << (b & top)) : V{};
}
template <class V> FW_INLINE V bitwise_right_shift(V a, V b) {
  constexpr lane<V> top = 8 * sizeof(lane<V>) - 1;
  return (b & top) == b ? V(a >> (b & top)) : V(a >> top >> 1);
}

// The kernel reports a zero divisor where it counts. These only must not trap.
template <class V> FW_INLINE V quotient(V a, V b) {
  if constexpr (is_vector<V>) {
    FW_UNROLL for (int i = 0; i < W; i++) a[i] = quotient(a[i], b[i]);
    return a;
  } else {
    return b == 0 || b == -1 ? -a : a / b;
  }
}
template <class V> FW_INLINE V rest(V a, V b) { return a - quotient(a, b) * b; }

// start, start + stride, ...
template <class T> FW_INLINE vec<T> ramp(T start, i64 stride) { return start + convert<T>(iota()) * stride; }

// The lanes of a ramp that lie in [0, bound).
FW_INLINE mask inside(i64 start, i64 stride, i64 bound) {
  if (stride == 1) {
    auto clamped = [](i64 x) { return i32(x < 0 ? 0 : x > W ? W : x); };
    return (mask)((iota() >= clamped(-start)) & (iota() < clamped(bound - start)));
  }
  mask result{};
  for (int i = 0; i < W; i++) result[i] = -u32(0 <= start + i * stride && start + i * stride < bound);
  return result;
}
FW_INLINE bool inside(i64 position, i64 bound) { return 0 <= position && position < bound; }

}  // namespace fw

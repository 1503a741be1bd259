// How each dtype lies in memory, and how it becomes the value that a kernel holds.
#pragma once
#include "arithmetic.h"

namespace fw {

struct f16 { u16 raw; };
struct bf16 { u16 raw; };
struct e4m3 { u8 raw; };

template <class T> constexpr bool is_narrow = same<T, f16> || same<T, bf16> || same<T, e4m3>;
template <class T> using Held = choose<is_narrow<T>, float, T>;
template <class T> using Raw = choose<is_narrow<T> || same<T, bool>, choose<sizeof(T) == 2, u16, u8>, T>;

// Clang's inline assembly takes no vector of 8 bytes.
template <class V> using Register = choose<sizeof(V) == 8, double, V>;

// The magnitude of a finite float with E bits of exponent and M of mantissa.
template <int E, int M> FW_INLINE floats from_small(ints magnitude) {
  constexpr int bias = (1 << (E - 1)) - 1;
  floats subnormal = convert<float>(magnitude) * (1.0f / (1 << (bias - 1 + M)));
  return magnitude < (1 << M) ? subnormal : (floats)((magnitude << (23 - M)) + ((127 - bias) << 23));
}

// The reverse, to the nearest, with ties to even.
template <int E, int M> FW_INLINE ints to_small(floats magnitude) {
  constexpr int bias = (1 << (E - 1)) - 1, dropped = 23 - M;
  ints x = (ints)magnitude - ((127 - bias) << 23);
  ints normal = (x + ((1 << (dropped - 1)) - 1) + (x >> dropped & 1)) >> dropped;
  return x < (1 << 23) ? convert<i32>(round(magnitude * float(1 << (bias - 1 + M)))) : normal;
}

template <class T, class R> FW_INLINE vec<Held<T>> decode(R raw) {
  if constexpr (same<T, bool>) {
    return truth(convert<i32>(raw) != 0);
  } else if constexpr (same<T, bf16>) {
    return (floats)(convert<i32>(raw) << 16);
  } else if constexpr (same<T, e4m3>) {
    ints x = convert<i32>(raw);
    return copysign((x & 0x7f) == 0x7f ? all(nan<float>()) : from_small<4, 3>(x & 0x7f), (floats)(x << 24));
  } else if constexpr (same<T, f16>) {
    floats y;
#if FW_X86
    asm("vcvtph2ps %1, %0" : "=v"(y) : "v"(bits<Register<R>>(raw)));
#elif FW_NEON
    asm("fcvtl %0.4s, %1.4h" : "=w"(y) : "w"(raw));
#else
    ints x = convert<i32>(raw), magnitude = x & 0x7fff;
    y = magnitude >= 0x7c00 ? (floats)(magnitude << 13 | 0x7f800000) : from_small<5, 10>(magnitude);
    y = copysign(y, (floats)(x << 16));
#endif
    return y;
  } else {
    return raw;
  }
}

// Of a value that T holds exactly, but f16 and e4m3 round.
template <class T, class V> FW_INLINE vec<Raw<T>> encode(V x) {
  if constexpr (same<T, bool>) {
    return convert<u8>((ints)x & 1);
  } else if constexpr (same<T, bf16>) {
    return convert<u16>((mask)x >> 16);
  } else if constexpr (same<T, e4m3>) {
    ints magnitude = to_small<4, 3>(abs(x) < 448 ? abs(x) : all(448.0f));
    return convert<u8>((x != x ? all(0x7f) : magnitude) | ((ints)x >> 24 & 0x80));
  } else if constexpr (same<T, f16>) {
    vec<Raw<T>> raw;
#if FW_X86
    Register<vec<Raw<T>>> packed;
    asm("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(x));
    raw = bits<vec<Raw<T>>>(packed);
#elif FW_NEON
    asm("fcvtn %0.4h, %1.4s" : "=w"(raw) : "w"(x));
#else
    ints magnitude = to_small<5, 10>(abs(x) < 65536 ? abs(x) : all(65536.0f));
    raw = convert<u16>((x != x ? all(0x7e00) : magnitude) | ((ints)x >> 16 & 0x8000));
#endif
    return raw;
  } else {
    return x;
  }
}

template <class T, class V> FW_INLINE V rounded(V x) {
  if constexpr (same<T, bf16>) {
    auto raw = bits<Bits<V>>(x);
    return x != x ? constant<V>(nan<float>()) : bits<V>((raw + 0x7fff + (raw >> 16 & 1)) & -0x10000);
  } else if constexpr (is_vector<V>) {
    return decode<T>(encode<T>(x));
  } else {
    return rounded<T>(all(x))[0];
  }
}

}  // namespace fw

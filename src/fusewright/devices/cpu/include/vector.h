// Vectors of W lanes, and the few things about them that need a particular instruction set.
//
// A kernel defines FW_WIDEST, the bytes of its widest lane, so that all its vectors have the same number of lanes
// and none is wider than a register: compilers take wider ones apart lane by lane.
#pragma once
#include "task.h"

#define FW_INLINE static inline __attribute__((always_inline))
#define FW_OUTLINE static __attribute__((noinline))
#define FW_UNROLL _Pragma("GCC unroll 16")

// FW_PORTABLE gives a register's bytes and turns every instruction set off, so that tests reach the plain code.
#if defined(FW_PORTABLE)
#define FW_BYTES FW_PORTABLE
#elif defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define FW_BYTES 64
#define FW_X86 1
#define FW_AVX512 1
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define FW_BYTES 32
#define FW_X86 1
#elif defined(__aarch64__)
#define FW_BYTES 16
#define FW_NEON 1
#else
#define FW_BYTES 16
#endif

namespace fw {

using i32 = int;
using i16 = short;
using i8 = signed char;
using u32 = unsigned;
using u16 = unsigned short;
using u8 = unsigned char;

constexpr int W = FW_BYTES / FW_WIDEST < 4 ? 4 : FW_BYTES / FW_WIDEST;

template <class T> struct Vector { typedef T type __attribute__((vector_size(W * sizeof(T)))); };
// A true lane is all ones. No dtype is u32, so the type tells a mask from a number.
template <> struct Vector<bool> : Vector<u32> {};
template <class T> using vec = typename Vector<T>::type;
using mask = vec<bool>;
using floats = vec<float>;
using ints = vec<i32>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool first, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };
template <bool first, class A, class B> using choose = typename Choose<first, A, B>::type;

template <class V, class = void> struct Lane { using type = V; };
template <class T> T decayed(T);
template <class V> struct Lane<V, decltype(void(V{}[0]))> { using type = decltype(decayed(V{}[0])); };
// The type of a vector's lanes, or a scalar's own.
template <class V> using lane = typename Lane<V>::type;
template <class V> constexpr bool is_vector = !same<V, lane<V>>;
template <class V> constexpr bool is_float = same<lane<V>, float> || same<lane<V>, double>;

template <int bytes> using Signed = choose<bytes == 8, i64, choose<bytes == 4, i32, choose<bytes == 2, i16, i8>>>;

template <class To, class From> FW_INLINE To bits(From x) {
  static_assert(sizeof(To) == sizeof(From));
  if constexpr (is_vector<From> && is_vector<To>) return (To)x;
  To result;
  __builtin_memcpy(&result, &x, sizeof x);
  return result;
}

// `x` in every lane. Subtracting zero keeps the sign of a zero.
template <class T> FW_INLINE vec<T> all(T x) {
  if constexpr (same<T, bool>) return -u32(x) - mask{};
  else return x - vec<T>{};
}

FW_INLINE ints iota() {
  static const i32 counts[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  ints result;
  __builtin_memcpy(&result, counts, sizeof result);
  return result;
}

// Lane by lane as C++ converts.
template <class To, class V> FW_INLINE vec<To> convert(V x) {
  using From = lane<V>;
  if constexpr (sizeof(From) < 4 && sizeof(To) >= 4 && !same<To, i32>) {
    return convert<To>(convert<i32>(x));
  } else if constexpr (sizeof(To) < 4 && sizeof(From) >= 4 && !same<From, i32>) {
    return convert<To>(convert<i32>(x));
  } else if constexpr (sizeof(To) == 1 && sizeof(From) == 4) {
    return convert<To>(convert<i16>(x));
#if FW_X86 && !__clang__
  } else if constexpr (sizeof(From) < 4 && same<To, i32> && sizeof(V) >= 8) {  // GCC widens half by half
    ints result;
    if constexpr (same<From, u16>) asm("vpmovzxwd %1, %0" : "=v"(result) : "vm"(x));
    if constexpr (same<From, i16>) asm("vpmovsxwd %1, %0" : "=v"(result) : "vm"(x));
    if constexpr (same<From, u8>) asm("vpmovzxbd %1, %0" : "=v"(result) : "vm"(x));
    if constexpr (same<From, i8>) asm("vpmovsxbd %1, %0" : "=v"(result) : "vm"(x));
    return result;
#endif
  } else {
    return __builtin_convertvector(x, vec<To>);
  }
}

// Lane i of the result is lane `Pick::of(i)` of a and b, taken as one vector.
template <class Pick, class V, int... i> FW_INLINE V shuffled(V a, V b) {
  if constexpr (sizeof...(i) < W) {
    return shuffled<Pick, V, i..., Pick::of(sizeof...(i))>(a, b);
  } else {
#if __clang__
    return __builtin_shufflevector(a, b, i...);
#else
    return __builtin_shuffle(a, b, vec<Signed<sizeof(lane<V>)>>{i...});
#endif
  }
}

// The lanes of the first (or second) halves of a and b, alternating.
template <int half, class V> FW_INLINE V interleaved(V a, V b) {
  struct Pick { static constexpr int of(int i) { return i / 2 + half * W / 2 + i % 2 * W; } };
  return shuffled<Pick>(a, b);
}

// A bit for each lane.
template <class M> FW_INLINE u32 lane_bits(M m) {
#if FW_X86
  if constexpr (sizeof(M) == 16) return __builtin_ia32_movmskps(bits<choose<true, floats, M>>(m));
  if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskps256(bits<choose<true, floats, M>>(m));
#endif
#if FW_AVX512
  if constexpr (sizeof(M) == 64) return __builtin_ia32_cvtd2mask512(bits<choose<true, ints, M>>(m));
#endif
#if FW_NEON
  ints total;
  asm("addv %s0, %1.4s" : "=w"(total) : "w"((ints)m & (1 << iota())));
  return total[0];
#elif !FW_X86
  u32 result = 0;
  for (int i = 0; i < W; i++) result |= m[i] & 1u << i;
  return result;
#endif
}

FW_INLINE bool any(bool x) { return x; }
template <class M> FW_INLINE bool any(M m) { return lane_bits(m) != 0; }

// For what has no vector form.
template <class V, class F, class... Rest> FW_INLINE V each(F function, V x, Rest... rest) {
  if constexpr (is_vector<V>) {
    _Pragma("GCC unroll 1") for (int i = 0; i < W; i++) x[i] = function(x[i], rest[i]...);
    return x;
  } else {
    return function(x, rest...);
  }
}

// A scalar function from the C library, which a source needs no header to call.
#define FW_LIBM(name)                                                \
  [](auto... x) {                                                    \
    if constexpr ((same<decltype(x), float> && ...)) return __builtin_##name##f(x...); \
    else return __builtin_##name(x...);                              \
  }

template <class V> FW_INLINE V fma(V a, V b, V c) {
  if constexpr (is_vector<V>) {
    [[maybe_unused]] constexpr int bytes = sizeof(V);
    [[maybe_unused]] constexpr bool single = same<V, floats>;
#if __has_builtin(__builtin_elementwise_fma)  // clang, which has dropped the built-ins below
    return __builtin_elementwise_fma(a, b, c);
#elif FW_X86
    if constexpr (single && bytes == 16) return __builtin_ia32_vfmaddps(a, b, c);
    else if constexpr (single && bytes == 32) return __builtin_ia32_vfmaddps256(a, b, c);
    else if constexpr (bytes == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
#if FW_AVX512
    else if constexpr (single) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
    else return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#elif FW_NEON
    if constexpr (single) {
      asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
      return c;
    }
#endif
  }
  return each(FW_LIBM(fma), a, b, c);
}

// A function that is one instruction for a vector.
#if FW_X86
#define FW_INSTRUCTION(avx, avx512, operands, neon)                                              \
  if constexpr (is_vector<V>) {                                                                  \
    V y;                                                                                         \
    if constexpr (same<V, floats>) asm(FW_EITHER(avx, avx512) "ps " operands : "=v"(y) : "v"(x)); \
    else asm(FW_EITHER(avx, avx512) "pd " operands : "=v"(y) : "v"(x));                          \
    return y;                                                                                    \
  }
#elif FW_NEON
#define FW_INSTRUCTION(avx, avx512, operands, neon) \
  if constexpr (same<V, floats>) {                  \
    asm(neon " %0.4s, %1.4s" : "=w"(x) : "w"(x));   \
    return x;                                       \
  }
#else
#define FW_INSTRUCTION(avx, avx512, operands, neon)
#endif
#if FW_AVX512
#define FW_EITHER(avx, avx512) avx512
#else
#define FW_EITHER(avx, avx512) avx
#endif
#define FW_NATIVE(name, libm, ...)           \
  template <class V> FW_INLINE V name(V x) { \
    FW_INSTRUCTION(__VA_ARGS__)              \
    return each(FW_LIBM(libm), x);           \
  }

FW_NATIVE(sqrt, sqrt, "vsqrt", "vsqrt", "%1, %0", "fsqrt")
FW_NATIVE(round, nearbyint, "vround", "vrndscale", "$8, %1, %0", "frintn")
FW_NATIVE(floor, floor, "vround", "vrndscale", "$9, %1, %0", "frintm")
FW_NATIVE(ceil, ceil, "vround", "vrndscale", "$10, %1, %0", "frintp")
FW_NATIVE(trunc, trunc, "vround", "vrndscale", "$11, %1, %0", "frintz")

}  // namespace fw

// Element types as they are stored, the types that hold them in registers, and the conversions between the two.
#ifndef FW_TYPES_CUH
#define FW_TYPES_CUH

#include "scalar_ptx.cuh"

namespace fw {

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct tf32 { u32 bits; };  // a float32 of which the tensor cores read the upper 19 bits

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_narrow = is_half<T> || same<T, e4m3>;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;

template <bool First, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool First, class A, class B> using Choose = typename Choice<First, A, B>::type;

template <class T> using Held = Choose<is_narrow<T>, float, T>;

template <class T> FW_INLINE T infinity() { return T(__uint_as_float(0x7f800000u)); }
template <class T> FW_INLINE T nan() { return T(__uint_as_float(0x7fc00000u)); }

// As in PyTorch, a float reaches uint8 through int64, so that a negative one wraps.
template <class To, class From> FW_INLINE To cast(From x) {
  if constexpr (same<To, u8> && is_float<From>) return u8(i64(x));
  else return To(x);
}

// Half 0 or 1 of a word of two 16-bit floats.
template <class T> FW_INLINE float widen_half(u32 word, int half) {
  if constexpr (same<T, bf16>) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  else return from_f16(u16(half ? word >> 16 : word));
}

template <class T> FW_INLINE u32 narrow_pair(float low, float high) {
  if constexpr (same<T, bf16>) return to_bf16x2(low, high);
  else return to_f16x2(low, high);
}

// Placed in a float16, the bits give the value over 2^8, subnormals included.
FW_INLINE float from_e4m3(u32 bits) {
  const u32 magnitude = bits & 0x7f;
  return magnitude == 0x7f ? nan<float>() : from_f16(u16((bits & 0x80) << 8 | magnitude << 7)) * 256.0f;
}

// Overflow gives the largest number or NaN, as the installed PyTorch does: the toolchain asks it.
FW_INLINE u8 to_e4m3(float x) {
  const u32 sign = __float_as_uint(x) >> 24 & 0x80;
  const float size = ::fabsf(x);
  if (!(size <= 464.0f)) return u8(sign | (FW_E4M3_SATURATES && size == size ? 0x7e : 0x7f));
  // Adding 2^20 times the value's binade leaves three bits of its fraction, rounded to even, at the low end.
  const u32 exponent = __float_as_uint(::fmaxf(size, 0x1p-6f)) >> 23;
  const u32 steps = __float_as_uint(size + __uint_as_float((exponent + 20) << 23)) & 0x1f;
  return u8(sign | ((exponent - 121) * 8 + steps));
}

template <class T> FW_INLINE Held<T> widen(T stored) {
  if constexpr (is_half<T>) return widen_half<T>(stored.bits, 0);
  else if constexpr (same<T, e4m3>) return from_e4m3(stored.bits);
  else return stored;
}

// The conversion of a pair runs at full rate, and that of one value at a quarter.
template <class T> FW_INLINE T narrow(Held<T> held) {
  if constexpr (is_half<T>) return T{u16(narrow_pair<T>(held, 0.0f))};
  else if constexpr (same<T, e4m3>) return T{to_e4m3(held)};
  else return held;
}

// The nearest value that T can store.
template <class T> FW_INLINE Held<T> rounded(Held<T> x) {
  if constexpr (same<T, bf16>) return __uint_as_float(to_bf16x2(0.0f, x));
  else return widen(narrow<T>(x));
}

// The widest access, up to 16 bytes, that divides `bytes`.
constexpr int access_width(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

// N elements that assignment moves in the widest accesses. In memory it must be aligned to their width.
template <class T, int N> struct alignas(access_width(sizeof(T) * N)) Pack {
  static constexpr int width = access_width(sizeof(T) * N);
  using Word = Choose<width == 1, u8, Choose<width == 2, u16, u32>>;
  static constexpr int word_count = sizeof(T) * N / sizeof(Word);

  union {
    Word words[word_count];
    T v[N];
  };
};

template <class T, int N> FW_INLINE void unpack(const Pack<T, N>& stored, Held<T> (&held)[N]) {
  const Pack<T, N> whole = stored;  // one wide access, if `stored` is in memory
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (is_half<T> && N % 2 == 0) held[i] = widen_half<T>(whole.words[i / 2], i % 2);
    else held[i] = widen(whole.v[i]);
  }
}

template <class T, int N> FW_INLINE Pack<T, N> pack(const Held<T> (&held)[N]) {
  Pack<T, N> stored;
  if constexpr (is_half<T> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) stored.words[i] = narrow_pair<T>(held[2 * i], held[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) stored.v[i] = narrow<T>(held[i]);
  }
  return stored;
}

}  // namespace fw

#endif

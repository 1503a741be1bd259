// Arithmetic on vectors of bfloat16 as they are stored, two lanes to an instruction. It gives the bits that widening
// to float and rounding back gives.
#ifndef FW_PACKED_CUH
#define FW_PACKED_CUH

#include "types.cuh"

namespace fw::packed {

constexpr u32 one = 0x3f803f80, signs = 0x80008000;
template <int N> using Vector = Pack<bf16, N>;

// A single lane has a word of 16 bits, and leaves the instruction's upper half idle.
template <class F, int N, class... Rest> FW_INLINE Vector<N> by_words(F f, const Vector<N>& a, const Rest&... rest) {
  Vector<N> result;
#pragma unroll
  for (int i = 0; i < Vector<N>::word_count; ++i) result.words[i] = f(a.words[i], rest.words[i]...);
  return result;
}

template <class V> FW_INLINE V abs(const V& a) { return by_words([](u32 x) { return x & ~signs; }, a); }
template <class V> FW_INLINE V neg(const V& a) { return by_words([](u32 x) { return x ^ signs; }, a); }
template <class V> FW_INLINE V maximum(const V& a, const V& b) { return by_words(max_bf16x2, a, b); }

// sm_80 has only the fused form. Adding -0 changes no product.
template <class V> FW_INLINE V add(const V& a, const V& b) {
  return by_words([](u32 x, u32 y) { return fma_bf16x2(x, one, y); }, a, b);
}

template <class V> FW_INLINE V sub(const V& a, const V& b) {
  return by_words([](u32 x, u32 y) { return fma_bf16x2(y, one | signs, x); }, a, b);
}

template <class V> FW_INLINE V mul(const V& a, const V& b) {
  return by_words([](u32 x, u32 y) { return fma_bf16x2(x, y, signs); }, a, b);
}

}  // namespace fw::packed

#endif

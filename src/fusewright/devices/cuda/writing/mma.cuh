// Products on the tensor cores for every type of operand. All take 32 bytes of K, so their fragments lie alike.
#ifndef FW_MMA_CUH
#define FW_MMA_CUH

#include "body.cuh"

namespace fw {

// The elements in 16 bytes, which is one row of a matrix that `load_matrices` reads.
template <class T> constexpr int piece = 16 / sizeof(T);

// The high part is the nearest finite tf32. So an infinity or a NaN is in the low part, which meets only high parts.
template <int N> FW_INLINE void split_tf32(const u32 (&x)[N], u32 (&high)[N], u32 (&low)[N]) {
  constexpr float largest = 0x1.ffcp127f;
  FW_EACH(i, N) {
    const float whole = __uint_as_float(x[i]);
    high[i] = __float_as_uint(::fmaxf(::fminf(whole, largest), -largest)) + 0x1000 & 0xffffe000;
    low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
  }
}

// As `mma`. A float32 keeps 23 bits as the sum of two tf32, where one alone would keep 11.
template <class T> FW_INLINE void multiply_add(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (same<T, float>) {
    u32 a_high[4], a_low[4], b_high[2], b_low[2];
    split_tf32(a, a_high, a_low), split_tf32(b, b_high, b_low);
    float step[4] = {};
    mma<tf32>(step, a_low, b_high), mma<tf32>(step, a_high, b_low), mma<tf32>(step, a_high, b_high);
    // The tensor cores round towards zero, which would add up over a long sum.
    FW_EACH(i, 4) c[i] += step[i];
  } else {
    mma<T>(c, a, b);
  }
}

}  // namespace fw

#endif

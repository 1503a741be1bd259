// Products on the tensor cores for every type of operand. All take 32 bytes of K, so their fragments lie alike.
#ifndef FW_MMA_CUH
#define FW_MMA_CUH

#include "body.cuh"

namespace fw {

constexpr float LOWEST_FLOAT = -0x1.fffffep127f;

// The elements in 16 bytes, which is one row of a matrix that `load_matrices` reads.
template <class T> constexpr int piece = 16 / sizeof(T);

template <int N> FW_INLINE void split_tf32(const u32 (&x)[N], u32 (&high)[N], u32 (&low)[N]) {
  FW_EACH(i, N) {
    high[i] = x[i] & 0xffffe000;
    low[i] = __float_as_uint(__uint_as_float(x[i]) - __uint_as_float(high[i]));
  }
}

// As `mma`. A float32 keeps 22 bits as the sum of two tf32, where one alone would keep 11.
template <class T> FW_INLINE void multiply_add(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (same<T, float>) {
    u32 a_high[4], a_low[4], b_high[2], b_low[2];
    split_tf32(a, a_high, a_low), split_tf32(b, b_high, b_low);
    float step[4] = {};
    mma<tf32>(step, a_low, b_high), mma<tf32>(step, a_high, b_low);
    // The low part of an infinity is NaN, which must not spoil the infinite product that follows.
    FW_EACH(i, 4) step[i] = ::fmaxf(step[i], LOWEST_FLOAT);
    mma<tf32>(step, a_high, b_high);
    // The tensor cores round towards zero, which would add up over a long sum.
    FW_EACH(i, 4) c[i] += step[i];
  } else {
    mma<T>(c, a, b);
  }
}

}  // namespace fw

#endif

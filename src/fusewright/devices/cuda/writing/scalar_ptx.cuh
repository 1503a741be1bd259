// The fixed-width integers, and the instructions on one thread's registers that C++ cannot spell.
#ifndef FW_SCALAR_PTX_CUH
#define FW_SCALAR_PTX_CUH

#define FW_INLINE __device__ __forceinline__

namespace fw {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Two floats, rounded to nearest even, as the halves of one word.
FW_INLINE u32 to_bf16x2(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FW_INLINE u32 to_f16x2(float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// On both halves of a word, with one rounding.
FW_INLINE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

FW_INLINE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & mask) ^ flips. With two constants, the compiler would make two instructions of it.
FW_INLINE u32 and_xor(u32 a, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(flips));
  return a;
}

// As `__byte_perm`, but where a selector has its fourth bit set, the byte is filled with its own top bit.
FW_INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

FW_INLINE u32 max_bf16x2(u32 a, u32 b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FW_INLINE float from_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two e4m3 as two float16. Needs sm_89.
FW_INLINE u32 from_e4m3x2(u16 bits) {
  u32 word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(bits));
  return word;
}

FW_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FW_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 2 ulp. Subnormal results become zero.
FW_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp. Subnormal results become zero.
FW_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fw

#endif

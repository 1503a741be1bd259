// Hopper's asynchronous products. A warpgroup is four warps, and all of its threads make each of these calls together.
#ifndef FW_WGMMA_CUH
#define FW_WGMMA_CUH

#include "ptx.cuh"

namespace fw {

// Registers pass between the warpgroups of a block. The count is a multiple of 8.
template <int Count> FW_INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> FW_INLINE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Before the first product that uses registers which other instructions have touched.
FW_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FW_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the `Pending` latest commits.
template <int Pending> FW_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Follows the last wait, so that the compiler moves no use of the sums above it.
template <int Count> FW_INLINE void wgmma_settle(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// An operand lies in shared memory as lines of 128 bytes, from a multiple of 1024 on, and the 16-byte piece p of line
// l is at place p ^ l % 8. A line runs along K. Or it runs across K: then it holds 64 rows of A or columns of B at
// one k, and the next 64 lie 64 lines on. Adding to a descriptor moves it by pieces, as if nothing were swizzled.
FW_INLINE u32 describe(const void* shared) { return (64 * 128 / 16) << 16 | (shared_address(shared) / 16 & 0x3fff); }

#define FW_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FW_NAMES_32 FW_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FW_NAMES_64 FW_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FW_NAMES_96 FW_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FW_NAMES_128 FW_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FW_SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define FW_SUMS_FROM(i) FW_SUMS_4(i), FW_SUMS_4(i + 4), FW_SUMS_4(i + 8), FW_SUMS_4(i + 12)
#define FW_SUMS_16 FW_SUMS_FROM(0)
#define FW_SUMS_32 FW_SUMS_16, FW_SUMS_FROM(16)
#define FW_SUMS_64 FW_SUMS_32, FW_SUMS_FROM(32), FW_SUMS_FROM(48)
#define FW_SUMS_96 FW_SUMS_64, FW_SUMS_FROM(64), FW_SUMS_FROM(80)
#define FW_SUMS_128 FW_SUMS_96, FW_SUMS_FROM(96), FW_SUMS_FROM(112)
#define FW_WGMMA_OF(type, n, count, descriptors, flag, majors)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." \
               type "." type " {" FW_NAMES_##count "}, " descriptors ", p, 1, 1, " majors "; }"            \
               : FW_SUMS_##count : "l"(a), "l"(b), "r"(int(adds)), "n"(int(AcrossA)), "n"(int(AcrossB)))
#define FW_WGMMA(n, ...)                                                          \
  if constexpr (2 * Count == n && same<T, bf16>) FW_WGMMA_OF("bf16", n, __VA_ARGS__); \
  if constexpr (2 * Count == n && same<T, f16>) FW_WGMMA_OF("f16", n, __VA_ARGS__)

// C[64][2 * Count] = A[64][16] * B[16][2 * Count], added to C if `adds`. With g = lane / 4 and t = lane % 4, c[i] is
// C[16 * warp + g + 8 * (i / 2 % 2)][8 * (i / 4) + 2t + i % 2].
template <class T, bool AcrossA, bool AcrossB, int Count>
FW_INLINE void wgmma(float (&c)[Count], u32 a_descriptor, u32 b_descriptor, bool adds) {
  static_assert(is_half<T> && (Count == 16 || (Count % 32 == 0 && Count <= 128)));
  constexpr u64 layout = 1ull << 62 | u64(1024 / 16) << 32;  // the 128-byte swizzle, and the step to the next 8 lines
  const u64 a = layout | a_descriptor, b = layout | b_descriptor;
  FW_WGMMA(32, 16, "%16, %17", "%18", "%19, %20");
  FW_WGMMA(64, 32, "%32, %33", "%34", "%35, %36");
  FW_WGMMA(128, 64, "%64, %65", "%66", "%67, %68");
  FW_WGMMA(192, 96, "%96, %97", "%98", "%99, %100");
  FW_WGMMA(256, 128, "%128, %129", "%130", "%131, %132");
}

#define FW_WGMMA_HELD_OF(type, n, count, operands)                                                              \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" FW_NAMES_##count "}, " operands ", p, 1, 1, 1; }"                                           \
               : FW_SUMS_##count : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FW_WGMMA_HELD(n, ...)                                                              \
  if constexpr (2 * Count == n && same<T, bf16>) FW_WGMMA_HELD_OF("bf16", n, __VA_ARGS__); \
  if constexpr (2 * Count == n && same<T, f16>) FW_WGMMA_HELD_OF("f16", n, __VA_ARGS__)

// C += A * B, where each warp holds its 16 rows of A as for `mma`, and the lines of B run across K. The registers of A
// must keep their values until the wait.
template <class T, int Count> FW_INLINE void wgmma_from_registers(float (&c)[Count], const u32 (&a)[4], u32 b_descriptor) {
  static_assert(is_half<T> && Count % 32 == 0 && Count <= 128);
  const u64 b = 1ull << 62 | u64(1024 / 16) << 32 | b_descriptor;
  FW_WGMMA_HELD(64, 32, "{%32, %33, %34, %35}, %36");
  FW_WGMMA_HELD(128, 64, "{%64, %65, %66, %67}, %68");
  FW_WGMMA_HELD(192, 96, "{%96, %97, %98, %99}, %100");
  FW_WGMMA_HELD(256, 128, "{%128, %129, %130, %131}, %132");
}

}  // namespace fw

#endif

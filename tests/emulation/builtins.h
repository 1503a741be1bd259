// What NVRTC gives a kernel without any header, for g++. Like NVRTC it includes no system header, which keeps it fast.
#pragma once

#include "machine.h"

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __attribute__((aligned(bytes)))  // which, unlike the keyword, may follow `static`
#define __shared__ static __attribute__((used))
#define __builtin_assume(condition) ((condition) ? void() : emulation::fail("assumed wrongly that %s", #condition))

#define threadIdx (emulation::position.thread)
#define blockIdx (emulation::position.block)
#define blockDim (emulation::position.block_size)
#define gridDim (emulation::position.grid_size)

using size_t = decltype(sizeof 0);

inline void __syncthreads() { emulation::sync_block(); }
inline void __syncwarp() { emulation::exchange("", 0); }
inline void __threadfence() {}
[[noreturn]] inline void __trap() { emulation::fail("trap"); }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fdividef(float a, float b) { return a / b; }
template <class T> T __ldg(const T* global) { return *global; }
template <class T> T atomicCAS(T* target, T expected, T x) { return __sync_val_compare_and_swap(target, expected, x); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

#define UNARY(name) float name##f(float) noexcept; double name(double) noexcept;
#define BINARY(name) float name##f(float, float) noexcept; double name(double, double) noexcept;
extern "C" {
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma)
BINARY(copysign) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(fmax) BINARY(fmin)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
}
#undef UNARY
#undef BINARY

inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline double rsqrt(double x) { return 1.0 / sqrt(x); }

// The compiler's checks call these, in place of its sanitizer library.
#pragma GCC visibility push(hidden)
extern "C" {
__attribute__((used)) void __ubsan_handle_type_mismatch_v1(void* site, void* address) {
  struct Site { const char* file; unsigned line; };
  const Site& where = *static_cast<Site*>(site);
  emulation::fail("misaligned access at %p (%s:%u)", address, where.file, where.line);
}

__attribute__((used)) void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  emulation::fail("integer division by zero");
}

extern unsigned char __bss_start[], _end[];
}
#pragma GCC visibility pop

namespace emulation {

template <class Args> constexpr size_t argument_bytes(void (*)(Args)) { return sizeof(Args); }
template <class Args> void call(void (*function)(Args), const void* argument) {
  function(*static_cast<const Args*>(argument));
}

}  // namespace emulation

#define EMULATED_KERNEL(name)                                                                         \
  extern "C" __attribute__((externally_visible)) const emulation::Kernel emulated = {                 \
      [](const void* argument) { emulation::call(name, argument); }, emulation::argument_bytes(name), \
      __bss_start, _end};

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

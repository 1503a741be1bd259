// CPU twins of scalar_ptx.cuh and ptx.cuh. Defining their include guards keeps the originals out, and every other
// header is compiled as it is.
#pragma once

#include "builtins.h"

#define FW_SCALAR_PTX_CUH
#define FW_PTX_CUH
#define FW_INLINE inline

namespace fw {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

namespace twin {

inline u32 to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_f16(float x) {
  if (x != x) return 0x7fff;
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000;
  if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
  const u32 exponent = __float_as_uint(max(fabsf(x), 0x1p-14f)) >> 23;
  const u32 steps = __float_as_uint(fabsf(x) + __uint_as_float((exponent + 13) << 23)) & 0xfff;
  return sign | ((exponent - 113) * 1024 + steps);
}

}  // namespace twin

inline u32 to_bf16x2(float low, float high) { return twin::to_bf16(low) | twin::to_bf16(high) << 16; }
inline u32 to_f16x2(float low, float high) { return twin::to_f16(low) | twin::to_f16(high) << 16; }

inline float from_f16(u16 bits) {
  const u32 moved = u32(bits & 0x8000) << 16 | u32(bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? __uint_as_float(moved | 0x7f800000) : __uint_as_float(moved) * 0x1p112f;
}

inline u32 from_e4m3x2(u16 bits) {
  const auto one = [](u32 x) -> u32 {
    return (x & 0x7f) == 0x7f ? 0x7fff : twin::to_f16(from_f16((x & 0x80) << 8 | (x & 0x7f) << 7) * 256.0f);
  };
  return one(bits) | one(bits >> 8) << 16;
}

// The instructions put -0 below +0.
inline float maximum(float a, float b) { return a != a || a > b || (a == b && __builtin_signbit(b)) ? a : b; }
inline float minimum(float a, float b) { return a != a || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

template <class F, class... Words> u32 by_halves(F f, Words... words) {
  return to_bf16x2(f(__uint_as_float(words << 16)...), f(__uint_as_float(words & 0xffff0000)...));
}

// Rounds twice, which makes no difference to a plain sum or product.
inline u32 fma_bf16x2(u32 a, u32 b, u32 c) { return by_halves(fmaf, a, b, c); }
inline u32 fma_f16x2(u32 a, u32 b, u32 c) {
  const auto half = [=](int shift) { return fmaf(from_f16(a >> shift), from_f16(b >> shift), from_f16(c >> shift)); };
  return to_f16x2(half(0), half(16));
}
inline u32 and_xor(u32 a, u32 mask, u32 flips) { return a & mask ^ flips; }
inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 word = __byte_perm(low, high, selectors);
  for (int i = 0; i < 4; ++i) {
    if (selectors >> 4 * i & 8) word = word >> 8 * i & 0x80 ? word | 0xffu << 8 * i : word & ~(0xffu << 8 * i);
  }
  return word;
}
inline u32 max_bf16x2(u32 a, u32 b) { return by_halves(maximum, a, b); }

}  // namespace fw

#include "types.cuh"

namespace fw {

namespace twin {

inline int lane() { return threadIdx.x % emulation::WARP; }

inline void require_aligned(const void* address, unsigned bytes) {
  if (reinterpret_cast<size_t>(address) % bytes) emulation::fail("misaligned access at %p", address);
}

// Every lane's value.
template <class T> struct Lanes {
  static_assert(sizeof(T) <= sizeof(emulation::Offer));
  const emulation::Offer* offers;

  explicit Lanes(const T& own) : offers(emulation::exchange(&own, sizeof own)) {}
  const T& operator[](int lane) const { return *reinterpret_cast<const T*>(&offers[lane & 31]); }
};

}  // namespace twin

inline void wait_for_previous_kernel() { emulation::wait_for_previous_kernel(); }
inline void launch_dependents() {}
inline void trap_out_of_range() { emulation::fail("index out of range"); }

template <class T> void atomic_add(T* target, T x) {
  static_assert(is_float<T> || same<T, i32> || same<T, i64>);
  if constexpr (is_float<T>) *target += x;
  else *target = T(u64(*target) + u64(x));
}

inline int take_next(int* counter) { return (*counter)++; }

template <class T> T shuffle(T x, int lane) { return twin::Lanes<T>(x)[lane]; }
template <class T> T shuffle_xor(T x, int mask) { return shuffle(x, twin::lane() ^ mask); }

inline u32 ballot(bool vote) {
  const twin::Lanes<u8> votes(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane] == 1) << lane;
  return bits;
}

inline bool any(bool vote) { return ballot(vote); }

inline int cluster_rank() { return emulation::position.rank; }
inline void cluster_arrive() { emulation::cluster_arrive(); }
inline void cluster_arrive_relaxed() { emulation::cluster_arrive(); }
inline void cluster_wait() { emulation::cluster_wait(); }

inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

template <class T> void store_to_block(T* shared, int rank, T x) {
  twin::require_aligned(shared, alignof(T));
  __builtin_memcpy(emulation::in_block(shared, sizeof x, rank), &x, sizeof x);
}

struct Mailbox {
  u64 state;

  void open() { state = 0; }

  template <class T> void send(T* shared, int rank, T x) {
    store_to_block(shared, rank, x);
    *static_cast<u64*>(emulation::in_block(&state, sizeof state, rank)) += sizeof x;
  }

  void receive(u32 bytes) {
    cluster_sync();
    if (state != bytes) emulation::fail("a mailbox expects %u bytes and got %llu", bytes, state);
  }
};

template <class T = u8> T* dynamic_shared() { return static_cast<T*>(emulation::dynamic_shared()); }

// The card would make the load even if its result were never used.
template <class T, int N> __attribute__((noipa)) Pack<T, N> load_streaming(const Pack<T, N>* global) { return *global; }

inline void prefetch_l2(const void*) {}

template <bool ThroughL1 = false> void copy_async16(void* shared, const void* global, bool valid) {
  twin::require_aligned(shared, 16);
  emulation::require_shared(shared, 16);
  Pack<u32, 4> data = {};
  if (valid) data = *static_cast<const Pack<u32, 4>*>(global);
  emulation::copy_later(shared, &data);
}

inline void copy_async_commit() { emulation::commit_copies(); }
template <int Pending> void copy_async_wait() { emulation::finish_copies(Pending); }

template <int Count, bool Transposed = false> void load_matrices(u32 (&parts)[Count], const void* shared) {
  const int g = twin::lane() / 4, t = twin::lane() % 4;
  __syncwarp();
  struct Row { u16 v[8]; } own = {};
  if (twin::lane() < 8 * Count) {
    twin::require_aligned(shared, 16);
    emulation::require_shared(shared, 16);
    own = *static_cast<const Row*>(shared);
  }
  const twin::Lanes<Row> rows(own);
  for (int i = 0; i < Count; ++i) {
    const auto element = [&](int k) -> u32 { return Transposed ? rows[8 * i + k].v[g] : rows[8 * i + g].v[k]; };
    parts[i] = element(2 * t) | element(2 * t + 1) << 16;
  }
}

template <class T> void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(is_narrow<T> || same<T, tf32>);
  constexpr int count = 4 / sizeof(T);
  struct Fragments { T a[4][count], b[2][count]; } own;
  __builtin_memcpy(own.a, a, sizeof a), __builtin_memcpy(own.b, b, sizeof b);
  const twin::Lanes<Fragments> lanes(own);
  const auto value = [](T x) -> double {
    if constexpr (same<T, tf32>) return __uint_as_float(x.bits & 0xffffe000);
    else return widen(x);
  };
  for (int i = 0; i < 4; ++i) {
    const int g = twin::lane() / 4, column = twin::lane() % 4 * 2 + i % 2;
    double sum = c[i];
    for (int word = 0; word < 8; ++word) {
      const T *left = lanes[4 * g + word % 4].a[i / 2 + word / 4 * 2];
      const T* right = lanes[4 * column + word % 4].b[word / 4];
      for (int k = 0; k < count; ++k) sum += value(left[k]) * value(right[k]);
    }
    c[i] = float(sum);
  }
}

}  // namespace fw

#include "hopper.h"

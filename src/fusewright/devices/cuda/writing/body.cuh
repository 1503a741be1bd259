// What generated functors are written in.
#ifndef FW_BODY_CUH
#define FW_BODY_CUH

#include "math.cuh"
#include "packed.cuh"
#include "ptx.cuh"

#define FW_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace fw {

template <class Index, int Rank> struct Point { Index c[Rank]; };

// Returns flat % extent, and leaves the quotient in flat.
FW_INLINE i32 take_digit(i32& flat, i64 extent, i64 magic, i64 shift) {
  const i32 whole = flat;
  flat = i32(divide(u32(whole), u32(magic), u32(shift)));
  return whole - flat * i32(extent);
}

FW_INLINE i64 take_digit(i64& flat, i64 extent) {
  const i64 whole = flat;
  flat = whole / extent;
  return whole - flat * extent;
}

// Which of the next Count parts has this block, or Count if none has. The block then counts from that part's first.
template <int Count> FW_INLINE int find_part(u32& block, const i64* blocks) {
  int part = 0;
  for (; part < Count && block >= u32(blocks[part]); ++part) block -= u32(blocks[part]);
  return part;
}

// No bound is negative, so one comparison without a sign does.
template <class Index> FW_INLINE bool inside(Index position, Index bound) {
  return sizeof(Index) == 4 ? u32(position) < u32(bound) : u64(position) < u64(bound);
}

template <bool Wraps> FW_INLINE i64 checked(i64 index, i64 bound, bool mask = true) {
  if (Wraps && index < 0) index += bound;
  if (mask && u64(index) >= u64(bound)) trap_out_of_range();
  return mask ? index : 0;
}

template <class T, int N> FW_INLINE Held<T> lane(const Pack<T, N>& stored, int l) {
#if __CUDA_ARCH__ >= 890
  if constexpr (same<T, e4m3> && N % 4 == 0) {
    return widen_half<f16>(from_e4m3x2(stored.words[l / 4] >> l / 2 % 2 * 16), l % 2);
  }
#endif
  if constexpr (is_half<T> && N % 2 == 0) return widen_half<T>(stored.words[l / 2], l % 2);
  else return widen(stored.v[l]);
}

template <int N, class T> FW_INLINE Pack<T, N> load(const T* from, bool mask = true) {
  Pack<T, N> loaded{};
  if (mask) loaded = *reinterpret_cast<const Pack<T, N>*>(from);
  return loaded;
}

template <class T> FW_INLINE T load_one(const T* from, bool mask = true) {
  T loaded{};
  if (mask) loaded = *from;
  return loaded;
}

template <int N, class T> FW_INLINE Pack<T, N> load_some(const T* from, const bool (&wanted)[N]) {
  bool all = true;
  FW_EACH(l, N) all &= wanted[l];
  Pack<T, N> loaded = load<N>(from, all);
  if (!all) FW_EACH(l, N) loaded.v[l] = load_one(from + l, wanted[l]);
  return loaded;
}

template <class T, int N> FW_INLINE void store(T* to, const Held<T> (&held)[N]) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack<T>(held);
}

template <class T, int N> FW_INLINE void store(T* to, const Pack<T, N>& stored) {
  *reinterpret_cast<Pack<T, N>*>(to) = stored;
}

template <class T, int N> FW_INLINE void store_pairs(T* to, const Held<T> (&even)[N], const Held<T> (&odd)[N]) {
  Held<T> both[2 * N];
  FW_EACH(l, N) both[2 * l] = even[l], both[2 * l + 1] = odd[l];
  store(to, both);
}

template <class T> FW_INLINE void store_one(T* to, Held<T> held) { *to = narrow<T>(held); }

// For the reductions that have no atomic instruction. A swap fails only if another thread's has succeeded.
template <class T, class Step> FW_INLINE void atomic_fold(T* target, T x, Step step) {
  using Word = Choose<sizeof(T) == 8, u64, u32>;
  union Bits { T value; Word word; } seen{*target};
  while (true) {
    const Bits next{step(seen.value, x)};
    if (next.word == seen.word) return;
    const Word found = atomicCAS(reinterpret_cast<Word*>(target), seen.word, next.word);
    if (found == seen.word) return;
    seen.word = found;
  }
}

// Loads an element's first byte, and stores it where nothing reads it, so that the compiler keeps the load. On Hopper,
// later loads find the element sooner than after `prefetch.global.L1`.
FW_INLINE void prefetch_l1(const void* element, volatile u32* unread) { *unread = *static_cast<const u8*>(element); }

}  // namespace fw

#endif

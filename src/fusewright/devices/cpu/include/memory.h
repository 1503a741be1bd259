// Loads and stores. `live` says which lanes count: Full, a Part or a mask. The others touch no memory and load zero.
#pragma once
#include "narrow.h"

namespace fw {

struct Full {};
struct Part { int count; };

FW_INLINE mask lanes(Full) { return all(true); }
FW_INLINE mask lanes(Part live) { return (mask)(iota() < live.count); }
FW_INLINE mask lanes(mask live) { return live; }
FW_INLINE u32 lane_bits(Full) { return (1u << W) - 1; }
FW_INLINE u32 lane_bits(Part live) { return (1u << live.count) - 1; }

// `x` in the live lanes, and `otherwise` in the rest.
template <class Live, class V> FW_INLINE V only(Live live, V x, V otherwise) {
  if constexpr (same<Live, Full>) return x;
  else return where(lanes(live), x, otherwise);
}

template <class T> FW_INLINE Held<T> read(const T* p) {
  if constexpr (same<T, bf16>) return bits<float>(u32(p->raw) << 16);
  else if constexpr (is_narrow<T>) return decode<T>(all(p->raw))[0];
  else return *(const Raw<T>*)p;
}

template <class T> FW_INLINE void write(T* p, Held<T> x) {
  if constexpr (same<T, bf16>) p->raw = bits<u32>(x) >> 16;
  else if constexpr (is_narrow<T>) p->raw = encode<T>(all(x))[0];
  else *p = x;
}

// Starts to fetch a line into the second-level cache. Any address will do.
FW_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// Lane i is at `p[offset(where, i)]`: `where` is a stride, or a vector of offsets.
template <class Where> FW_INLINE i64 offset(Where where, int i) {
  if constexpr (is_vector<Where>) return where[i];
  else return where * i;
}

template <class R, class Where> FW_OUTLINE vec<R> load_lanes(const R* p, Where where, u32 live) {
  vec<R> raw{};
  for (; live; live &= live - 1) raw[__builtin_ctz(live)] = p[offset(where, __builtin_ctz(live))];
  return raw;
}

template <class R, class Where> FW_OUTLINE void store_lanes(R* p, Where where, vec<R> raw, u32 live) {
  for (; live; live &= live - 1) p[offset(where, __builtin_ctz(live))] = raw[__builtin_ctz(live)];
}

template <class R> struct Unaligned { typedef vec<R> type __attribute__((aligned(1))); };

template <class R, class Live> FW_INLINE vec<R> load_some(const R* p, Live live) {
  [[maybe_unused]] vec<R> raw;
  [[maybe_unused]] const auto* whole = (const char (*)[sizeof raw])p;
#if FW_AVX512
  if constexpr (sizeof raw >= 16 && sizeof raw <= FW_BYTES) {
    const u16 chosen = lane_bits(live);
#define FW_MASKED(bits) asm("vmovdqu" #bits " %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*whole), "Yk"(chosen))
    if constexpr (sizeof(R) == 1) FW_MASKED(8);
    if constexpr (sizeof(R) == 2) FW_MASKED(16);
    if constexpr (sizeof(R) == 4) FW_MASKED(32);
    if constexpr (sizeof(R) == 8) FW_MASKED(64);
    return raw;
  }
#elif FW_X86
  if constexpr (sizeof(R) >= 4 && sizeof raw <= FW_BYTES) {
    asm("vmaskmovps %1, %2, %0" : "=x"(raw) : "m"(*whole), "x"(convert<Signed<sizeof(R)>>((ints)lanes(live))));
    return raw;
  }
#endif
  return load_lanes(p, 1, lane_bits(live));
}

template <class T, class Live> FW_INLINE vec<Held<T>> load(const T* p, Live live) {
  vec<Raw<T>> raw{};
  if constexpr (same<Live, Full>) raw = *(const typename Unaligned<Raw<T>>::type*)p;
  else if constexpr (same<Live, Part>) raw = load_some((const Raw<T>*)p, live);
  else if (lane_bits(live) == lane_bits(Full{})) return load(p, Full{});
  else if (any(live)) raw = load_some((const Raw<T>*)p, live);
  return decode<T>(raw);
}

template <class T, class Live> FW_INLINE void store(T* p, vec<Held<T>> x, Live live) {
  const vec<Raw<T>> raw = encode<T>(x);
  if constexpr (same<Live, Full>) {
    *(typename Unaligned<Raw<T>>::type*)p = raw;
  } else {
    // A power of two at a time. Masked stores are slow on some processors.
    FW_UNROLL for (int run = W; run > 0; run /= 2) {
      const int done = live.count & -2 * run;
      if (live.count & run) __builtin_memcpy(p + done, (const T*)&raw + done, run * sizeof(T));
    }
  }
}

template <class T, class Where, class Live> FW_INLINE vec<Held<T>> gather(const T* p, Where where, Live live) {
  if (lane_bits(live) != lane_bits(Full{})) return decode<T>(load_lanes((const Raw<T>*)p, where, lane_bits(live)));
  vec<Raw<T>> raw{};
  FW_UNROLL for (int i = 0; i < W; i++) raw[i] = ((const Raw<T>*)p)[offset(where, i)];
  return decode<T>(raw);
}

// In the order of the lanes, so the last one wins.
template <class T, class Where, class Live> FW_INLINE void scatter(T* p, Where where, vec<Held<T>> x, Live live) {
  const vec<Raw<T>> raw = encode<T>(x);
  if constexpr (same<Live, Full>) {
    FW_UNROLL for (int i = 0; i < W; i++) ((Raw<T>*)p)[offset(where, i)] = raw[i];
  } else {
    store_lanes((Raw<T>*)p, where, raw, lane_bits(live));
  }
}

// Every other element. The second vector starts one early, so that nothing past the last of them is read.
template <class T, class Live> FW_INLINE vec<Held<T>> load_alternate(const T* p, Live live) {
  struct Pick { static constexpr int of(int i) { return 2 * i + (i >= W / 2); } };
  if (lane_bits(live) != lane_bits(Full{})) return gather(p, i64(2), live);
  return shuffled<Pick>(load(p, Full{}), load(p + W - 1, Full{}));
}

template <class T, class Live> FW_INLINE void store_pairs(T* p, vec<Held<T>> first, vec<Held<T>> second, Live live) {
  if constexpr (same<Live, Full>) {
    store(p, interleaved<0>(first, second), live);
    store(p + W, interleaved<1>(first, second), live);
  } else {
    store(p, interleaved<0>(first, second), Part{live.count < W / 2 ? 2 * live.count : W});
    if (live.count > W / 2) store(p + W, interleaved<1>(first, second), Part{2 * live.count - W});
  }
}

// `Op` is one of the reductions in folds.h.
template <class Op, class T> FW_INLINE void write_folded(T* p, Held<T> x) { *p = Op::combine(*p, x); }

template <class Op, class T, class Live> FW_INLINE void store_folded(T* p, vec<Held<T>> x, Live live) {
  store(p, Op::combine(load(p, live), x), live);
}

template <class Op, class T, class Where, class Live>
FW_INLINE void scatter_folded(T* p, Where where, vec<Held<T>> x, Live live) {
  const int count = __builtin_popcount(lane_bits(live));
  for (int i = 0; i < count; i++) write_folded<Op>(p + offset(where, i), x[i]);
}

// An index that may count from the end.
template <class V> FW_INLINE V wrapped(V index, i64 size) { return index < 0 ? index + size : index; }

// Whether a live index is outside [low, size). If so, the task learns which.
template <class V, class M> FW_INLINE bool out_of_range(Task& task, V index, i64 low, i64 size, M live) {
  const M bad = live & (truth(index < low) | truth(index >= size));
  if (__builtin_expect(!any(bad), 1)) return false;
  if constexpr (is_vector<V>) task.bad_index = index[__builtin_ctz(lane_bits(bad))];
  else task.bad_index = index;
  task.bad_size = size;
  return true;
}

}  // namespace fw

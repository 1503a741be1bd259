// Reductions: along the lanes, or of a column in each lane.
#pragma once
#include "memory.h"

namespace fw {

// `Wide` is the type of a running total.
template <class T> struct sum {
  using Narrow = T;
  using Wide = choose<same<T, float>, double, T>;
  static constexpr T identity = 0;
  template <class V> FW_INLINE V combine(V a, V b) { return a + b; }
};

template <class T> struct prod {
  using Narrow = T;
  using Wide = T;
  static constexpr T identity = 1;
  template <class V> FW_INLINE V combine(V a, V b) { return a * b; }
};

template <class T> constexpr T highest() {
  if constexpr (is_float<T>) return infinity<T>();
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}

template <class T> struct amax {
  using Narrow = T;
  using Wide = T;
  static constexpr T identity = -highest<T>() - !is_float<T>;
  template <class V> FW_INLINE V combine(V a, V b) { return maximum(b, a); }
};

template <class T> struct amin {
  using Narrow = T;
  using Wide = T;
  static constexpr T identity = highest<T>();
  template <class V> FW_INLINE V combine(V a, V b) { return minimum(b, a); }
};

// The lanes of `x`, folded pairwise.
template <class Op, class T, int N = W> FW_INLINE T across(const void* x) {
  if constexpr (N == 2) {
    return Op::combine(((const T*)x)[0], ((const T*)x)[1]);
  } else {
    typedef T Half __attribute__((vector_size(N / 2 * sizeof(T))));
    const Half folded = Op::combine(((const Half*)x)[0], ((const Half*)x)[1]);
    return across<Op, T, N / 2>(&folded);
  }
}
template <class Op, class V> FW_INLINE lane<V> across(V x) { return across<Op, lane<V>>(&x); }

// One result, from scalars.
template <class Op> struct ScalarFold {
  typename Op::Wide total = Op::identity;

  void add(typename Op::Narrow x) { total = Op::combine(total, typename Op::Wide(x)); }
  typename Op::Narrow result() const { return total; }
};

// One result, from vectors. Two partial results take turns, so an addition need not wait for the one before.
template <class Op> struct Fold {
  using V = vec<typename Op::Narrow>;
  V older = all(Op::identity), newer = older;
  typename Op::Wide total = Op::identity;

  template <class Live> __attribute__((always_inline)) void add(V x, Live live) {
    const V next = Op::combine(older, only(live, x, all(Op::identity)));
    older = newer;
    newer = next;
  }

  // Called after each block, which bounds the rounding error of a long sum.
  __attribute__((always_inline)) void flush() {
    total = Op::combine(total, typename Op::Wide(across<Op>(Op::combine(older, newer))));
    older = newer = all(Op::identity);
  }

  typename Op::Narrow result() const { return total; }
};

// Every prefix of a row, one element after another as in eager.
template <class Op> struct Scan {
  using T = typename Op::Narrow;
  T total = Op::identity;

  template <class Live> __attribute__((always_inline)) vec<T> add(vec<T> x, Live live) {
    x = only(live, x, all(Op::identity));
    vec<T> prefixes{};
    FW_UNROLL for (int i = 0; i < W; i++) prefixes[i] = total = Op::combine(total, T(x[i]));
    return prefixes;
  }
};

// A result for each of up to N columns.
template <class Op, int N> struct Columns {
  using T = typename Op::Narrow;
  using Wide = typename Op::Wide;
  static constexpr bool widens = !same<T, Wide>;
  vec<T> partial[N / W];
  vec<Wide> total[widens ? N / W : 1];
  i64 vectors;

  explicit Columns(i64 count) : vectors((count + W - 1) / W) {
    for (i64 i = 0; i < vectors; i++) {
      partial[i] = all(Op::identity);
      if constexpr (widens) total[i] = vec<Wide>{};
    }
  }

  __attribute__((always_inline)) void add(u64 column, vec<T> x) {
    partial[column / W] = Op::combine(partial[column / W], x);
  }

  void flush() {
    if constexpr (widens) {
      for (i64 i = 0; i < vectors; i++) {
        total[i] += __builtin_convertvector(partial[i], vec<Wide>);
        partial[i] = vec<T>{};
      }
    }
  }

  const T* results() {
    if constexpr (widens) {
      flush();
      for (i64 i = 0; i < vectors; i++) partial[i] = __builtin_convertvector(total[i], vec<T>);
    }
    return (const T*)partial;
  }
};

}  // namespace fw

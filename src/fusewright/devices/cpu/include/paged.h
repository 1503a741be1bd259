// Attention over a paged cache. `P` is the `Args` of devices/paged.h.
#pragma once
#include "attention.h"

#define FW_METHOD inline __attribute__((always_inline))

namespace fw {

template <class P> FW_INLINE P unpacked(const Task& task) {
  constexpr auto pointer_bytes = __builtin_offsetof(P, tokens);
  P p;
  __builtin_memcpy((char*)&p, task.pointers, pointer_bytes);
  __builtin_memcpy((char*)&p + pointer_bytes, task.values, sizeof p - pointer_bytes);
  return p;
}

template <class P> FW_INLINE int owner(const P& p, int token) {
  int low = 0;
  for (int high = p.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (p.start(middle) <= token ? low : high) = middle;
  }
  return low;
}

// A task for each token.
template <class P> FW_INLINE void paged_append(const Task& task) {
  const P p = unpacked<P>(task);
  for (int token = task.begin; token < task.end; token++) {
    const int sequence = owner(p, token);
    const i64 key = p.count(sequence, token) - 1;
    const int page = p.is_padding(token) ? -1 : p.page_to_write(sequence, key);
    for (int head = 0; page >= 0 && head < P::heads; head++) {
      __builtin_memmove(p.cached_k(page, key, head), P::at(p.k, p.k_steps, token, head), P::k_width * sizeof *p.k);
      __builtin_memmove(p.cached_v(page, key, head), P::at(p.v, p.v_steps, token, head), P::v_width * sizeof *p.v);
    }
  }
}

// A task for each head of the cache, token, and M of the query heads that share it.
template <class P, int M> FW_INLINE void paged_attend(const Task& task) {
  using T = typename P::Element;
  constexpr int blocks = (P::group + M - 1) / M, depth = (P::depth + 15) / 16 * 16, width = (P::width + 15) / 16 * 16;
  static constexpr T zeros[P::depth + P::width] = {};
  const P p = unpacked<P>(task);
  const i64 room = (p.max_pages * P::page_size + 15) / 16 * 16;
  float* const memory = (float*)task.workspace;
  for (i64 item = task.begin; item < task.end; item++) {
    const int token = item / blocks % p.tokens, head = item / blocks / p.tokens, first = item % blocks * M;
    if (p.is_padding(token)) continue;
    const int sequence = owner(p, token), keys = p.visible(sequence, token);
    const i64 count = minimum(i64(M), i64(P::group - first));
    const Rows queries{memory, count, depth}, results{queries[M], count, width}, scores{results[M], count, room};
    const Rows bias{scores[M], count, 0};
    __builtin_memset(bias.data, 0, keys * sizeof(float));
    for (int m = 0; m < count; m++) {
      for (int d = 0; d < depth; d++)
        queries[m][d] = d < P::depth ? read(p.query(token, head * P::group + first + m, d)) : 0;
    }
    const auto key = [&](i64 at, i64, i64 column, auto live) FW_LAMBDA {
      const int page = p.page_of(sequence, at);
      return load((page < 0 ? zeros : p.cached_k(page, at, head)) + column, live);
    };
    const auto value = [&](i64 column, i64, i64 at, auto live) FW_LAMBDA {
      const int page = p.page_of(sequence, at);
      return load((page < 0 ? zeros : p.value(page, at, head)) + column, live);
    };
    attend<M>(results, queries, bias, scores, keys, P::depth, P::width, p.scale, key, value);
    for (int m = 0; m < count; m++) {
      FW_LANES(column, 0, P::width, {
        floats x = load(results[m] + column, Full{});
        if constexpr (is_narrow<T>) x = rounded<T>(x);
        store(p.result(token, head * P::group + first + m) + column, x, live);
      })
    }
  }
}

}  // namespace fw

// Attention over a paged cache. `P` is the `Args` of devices/paged.h.
#pragma once
#include "flash.h"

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

// As in attention.py.
constexpr int MAX_QUERIES = 8;

// A sequence's tokens come in blocks. Gives how many are in the block of this one.
template <class P> FW_INLINE int block_size(const P& p, int sequence, int token) {
  const int first = token - (token - p.start(sequence)) % FLASH_QUERIES;
  return minimum(p.start(sequence + 1) - first, FLASH_QUERIES);
}

// What a page holds that the cache does not have.
namespace {
template <class P> constexpr typename P::Element zeros[P::depth + P::width] = {};
}

// One sequence's keys and values for one head of the cache.
template <class P> struct Cache {
  const P& p;
  int sequence, head;

  FW_METHOD auto keys() const {
    return [*this](i64 at, i64, i64 column, auto live) FW_LAMBDA {
      const int page = p.page_of(sequence, at);
      return load((page < 0 ? zeros<P> : p.cached_k(page, at, head)) + column, live);
    };
  }

  FW_METHOD auto values() const {
    return [*this](i64 column, i64, i64 at, auto live) FW_LAMBDA {
      const int page = p.page_of(sequence, at);
      return load((page < 0 ? zeros<P> : p.value(page, at, head)) + column, live);
    };
  }
};

template <class P> FW_INLINE void write_result(const P& p, int token, int head, const float* sums) {
  FW_LANES(column, 0, P::width, {
    floats x = load(sums + column, Full{});
    if constexpr (is_narrow<typename P::Element>) x = rounded<typename P::Element>(x);
    store(p.result(token, head) + column, x, live);
  })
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

// A task for each head of the cache, token, and M of the query heads that share it. It leaves out large blocks.
template <class P, int M> FW_INLINE void paged_attend(const Task& task) {
  constexpr int blocks = (P::group + M - 1) / M, depth = (P::depth + 15) / 16 * 16, width = (P::width + 15) / 16 * 16;
  const P p = unpacked<P>(task);
  const i64 room = (p.max_pages * P::page_size + 15) / 16 * 16;
  float* const memory = (float*)task.workspace;
  for (i64 item = task.begin; item < task.end; item++) {
    const int token = item / blocks % p.tokens, head = item / blocks / p.tokens, first = item % blocks * M;
    if (p.is_padding(token)) continue;
    const int sequence = owner(p, token), keys = p.visible(sequence, token);
    if (block_size(p, sequence, token) > MAX_QUERIES) continue;
    const i64 count = minimum(i64(M), i64(P::group - first));
    const Rows queries{memory, count, depth}, results{queries[M], count, width}, scores{results[M], count, room};
    const Rows bias{scores[M], count, 0};
    __builtin_memset(bias.data, 0, keys * sizeof(float));
    for (int m = 0; m < count; m++) {
      for (int d = 0; d < depth; d++)
        queries[m][d] = d < P::depth ? read(p.query(token, head * P::group + first + m, d)) : 0;
    }
    const Cache<P> cache{p, sequence, head};
    attend<M>(results, queries, bias, scores, keys, P::depth, P::width, p.scale, cache.keys(), cache.values());
    for (int m = 0; m < count; m++) write_result(p, token, head * P::group + first + m, results[m]);
  }
}

// A task for each query head and token. The first token of a large block does the work of all.
template <class P> FW_INLINE void paged_prefill(const Task& task) {
  using Tiles = Flash<P::depth, P::width>;
  const P p = unpacked<P>(task);
  Tiles& tiles = *(Tiles*)task.workspace;
  for (i64 item = task.begin; item < task.end; item++) {
    const int token = item % p.tokens, head = item / p.tokens, sequence = owner(p, token);
    const int count = block_size(p, sequence, token);
    if (p.is_padding(token) || (token - p.start(sequence)) % FLASH_QUERIES || count <= MAX_QUERIES) continue;
    const auto query = [&](i64 row, i64, i64 column, auto live) FW_LAMBDA {
      if constexpr (!P::latent) return load(p.query(token + row, head, column), live);
      floats x{};  // a latent query lies in two places
      for (int i = 0; i < W && column + i < P::depth; i++) x[i] = read(p.query(token + row, head, column + i));
      return x;
    };
    const i64 own_key = p.count(sequence, token) - 1;
    const auto bias = [&](i64 row, i64, i64 key, auto) FW_LAMBDA { return causal(floats{}, key, own_key + row); };
    const Cache<P> cache{p, sequence, head / P::group};
    const Rows results{(float*)(&tiles + 1), count, Tiles::width};
    tiles.attend(results, p.visible(sequence, token + count - 1), p.scale, query, cache.keys(), cache.values(), bias);
    for (int row = 0; row < count; row++) write_result(p, token + row, head, results[row]);
  }
}

}  // namespace fw

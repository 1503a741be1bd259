// Finding a token's sequence, and a sequence's keys, in a paged cache. The starts and the pages are not trusted.
#pragma once
#include "flash.h"

namespace fw {

// A sequence's tokens are cut into runs that fill a tile of queries. A token that no sequence has is a run by itself.
struct TokenRun {
  i64 sequence = 0, first, count = 1;
  bool is_padding;

  template <class Start> __attribute__((always_inline)) TokenRun(i64 token, i64 sequences, i64 tokens, Start read_start) {
    const auto start = [&](i64 at) { return minimum(maximum(read_start(at), i64(0)), tokens); };
    first = token, is_padding = token < start(0) || token >= start(sequences);
    if (is_padding) return;
    for (i64 high = sequences; high - sequence > 1;) {
      const i64 middle = (sequence + high) / 2;
      (start(middle) <= token ? sequence : high) = middle;
    }
    first -= (token - start(sequence)) % FLASH_QUERIES;
    count = minimum(start(sequence + 1) - first, i64(FLASH_QUERIES));
  }
};

// As in attention.py. Neighbouring keys need not be neighbours in memory, so the processor does not fetch them ahead.
constexpr int KEYS_AHEAD = 2;

namespace {  // kernels differ in their vectors, so they must not share these functions

// The address of each of one head's keys, or of its values.
template <class T, int Size, int PageSize> struct PagedRows {
  static constexpr T zeros[Size] = {};
  const T** rows;

  explicit PagedRows(void* workspace) : rows((const T**)workspace) {}

  // The keys of a page that does not exist are zeros.
  template <class Page>
  __attribute__((always_inline)) void find(Span keys, Page page_at, i64 pages, const T* first, i64 page_step, i64 step) const {
    for (i64 key = keys.begin; key < keys.end;) {
      const i64 page = page_at(key / PageSize), end = minimum((key / PageSize + 1) * PageSize, keys.end);
      const bool exists = page >= 0 && page < pages;
      const T* row = exists ? first + page * page_step + key % PageSize * step : zeros;
      for (; key < end; key++, row += exists ? step : 0) rows[key] = row;
    }
    for (int i = 0; i < KEYS_AHEAD; i++) rows[keys.end + i] = zeros;
  }

  template <class Live> __attribute__((always_inline)) floats load(i64 key, i64 column, Live live) const {
    __builtin_prefetch(rows[key + KEYS_AHEAD] + column);
    return fw::load(rows[key] + column, live);
  }
};

}  // namespace
}  // namespace fw

// Attention of up to M queries that share their keys and values.
#pragma once
#include "functions.h"
#include "product.h"

namespace fw {

// Keys are skipped in groups of this many, a whole number of vectors on every target.
constexpr i64 KEY_GROUP = 16;
constexpr float MASKED = -infinity<float>();

// A mask as a term to add to the scores.
FW_INLINE floats as_bias(floats x) { return x; }
FW_INLINE floats as_bias(mask keep) { return where(keep, floats{}, all(MASKED)); }

// Hides the keys after the query's own position. The first lane is `key`.
FW_INLINE floats causal(floats bias, i64 key, i64 query) {
  return iota() <= i32(maximum(minimum(query - key, i64(W)), i64(-1))) ? bias : all(MASKED);
}

// Calls `visit(begin, end)` for each range of groups that holds a key which some query sees.
template <class Visit> FW_INLINE void seen_ranges(Rows bias, i64 keys, Visit visit) {
  auto seen = [&](i64 group) {
    ints found{};
    for (i64 m = 0; m < bias.count; m++)
      for (i64 key = group; key < group + KEY_GROUP; key += W) found |= load(bias[m] + key, Full{}) != MASKED;
    return any(found);
  };
  for (i64 begin = 0, end; begin < keys; begin = end + KEY_GROUP) {
    for (end = begin; end < keys && seen(end);) end += KEY_GROUP;
    if (end > begin) visit(begin, minimum(end, keys));
  }
}

// Turns scores into weights, short of the division. Gives the factor that is left, which is 0 if all are masked.
template <class V = floats> FW_OUTLINE float weigh(float* scores, const float* bias, i64 keys, float scale) {
  V highest = all(MASKED);
  for (i64 key = 0; key < keys; key += W) {
    const V term = load(bias + key, Full{}), score = term == MASKED ? term : load(scores + key, Full{}) * scale + term;
    store(scores + key, score, Full{});
    highest = maximum(score, highest);
  }
  const float top = across<amax<float>>(highest), shift = top == MASKED ? 0 : top;
  V total{};
  for (i64 key = 0; key < keys; key += W) {
    const V weight = exp(load(scores + key, Full{}) - shift);
    store(scores + key, weight, Full{});
    total += weight;
  }
  return top == MASKED ? 0 : 1 / across<sum<float>>(total);
}

// `bias` is filled up to `keys`. `scores` is scratch of the same size.
template <int M, class Key, class Value>
FW_INLINE void attend(Rows out, Rows queries, Rows bias, Rows scores, i64 keys, i64 depth, i64 width, float scale,
                      Key key, Value value) {
  for (i64 m = 0; m < bias.count; m++)
    for (i64 i = keys; i % KEY_GROUP; i++) bias[m][i] = MASKED;
  i64 last = 0;
  seen_ranges(bias, keys, [&](i64 begin, i64 end) FW_LAMBDA {
    dots<M>({scores.data + begin, scores.count, scores.pitch}, queries, begin, end, 1, depth, key);
    last = end;
  });
  float factors[M];
  for (i64 m = 0; m < queries.count; m++) factors[m] = weigh(scores[m], bias[m], last, scale);
  clear(out);
  seen_ranges(bias, last, [&](i64 begin, i64 end) FW_LAMBDA {
    scaled_rows<M>(out, scores, 0, width, 0, begin, end, value);
  });
  for (i64 m = 0; m < queries.count; m++)
    for (i64 i = 0; i < width; i += W) *(floats*)(out[m] + i) *= factors[m];
}

}  // namespace fw

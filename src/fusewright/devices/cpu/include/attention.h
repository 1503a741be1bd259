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

// Stands for a mask or a score function that the attention does not have.
struct Absent {};

// The keys from `begin` up to `end`.
struct Span { i64 begin, end; };

FW_INLINE Span span_within(i64 begin, i64 end, i64 keys) {
  begin = maximum(begin, i64(0)), end = minimum(end, keys);
  return begin < end ? Span{begin, end} : Span{};
}

// The shortest span that holds all of these.
FW_INLINE Span hull(const Span* spans, i64 count) {
  Span all{};
  for (const Span* own = spans; own < spans + count; own++)
    if (own->end) all = {all.end ? minimum(all.begin, own->begin) : own->begin, maximum(all.end, own->end)};
  return all;
}

// What to add to a query's scores from `key` on. It is MASKED in the lanes that are not live, if they are past the span.
template <class Bias, class Live> FW_INLINE floats term_at(Bias bias, i64 row, Span span, i64 key, Live live) {
  floats term{};
  if constexpr (!same<Bias, Absent>) term = bias(row, key, live);
  const auto lane_of = [&](i64 at) { return i32(maximum(minimum(at - key, i64(W)), i64(0))); };
  return (iota() >= lane_of(span.begin)) & (iota() < lane_of(span.end)) ? term : all(MASKED);
}

// Calls `visit(begin, end)` for each range of groups that holds a key which some query sees, cut to `keys`.
template <class Visit> FW_INLINE void seen_ranges(Rows terms, Span keys, Visit visit) {
  auto seen = [&](i64 group) {
    ints found{};
    for (i64 m = 0; m < terms.count; m++)
      for (i64 key = group; key < group + KEY_GROUP; key += W) found |= load(terms[m] + key, Full{}) != MASKED;
    return any(found);
  };
  for (i64 begin = keys.begin / KEY_GROUP * KEY_GROUP, end; begin < keys.end; begin = end + KEY_GROUP) {
    for (end = begin; end < keys.end && seen(end);) end += KEY_GROUP;
    if (end > begin) visit(maximum(begin, keys.begin), minimum(end, keys.end));
  }
}

// Turns scores into weights, short of the division. Gives the factor that is left, which is 0 if all are masked.
template <class V = floats>
FW_OUTLINE float weigh(float* scores, const float* terms, Span keys, float scale, float& log_total) {
  V highest = all(MASKED);
  for (i64 key = keys.begin; key < keys.end; key += W) {
    const V term = load(terms + key, Full{}), score = term == MASKED ? term : load(scores + key, Full{}) * scale + term;
    store(scores + key, score, Full{});
    highest = maximum(score, highest);
  }
  const float top = across<amax<float>>(highest), shift = top == MASKED ? 0 : top;
  V weights{};
  for (i64 key = keys.begin; key < keys.end; key += W) {
    const V weight = exp(load(scores + key, Full{}) - shift);
    store(scores + key, weight, Full{});
    weights += weight;
  }
  const float total = across<sum<float>>(weights);
  log_total = top + log(all(total))[0];
  return top == MASKED ? 0 : 1 / total;
}

// `terms` and `scores` are scratch, with room for every key.
template <int M, class Key, class Value, class Bias, class Rescore>
FW_INLINE void attend(Rows out, float* log_totals, Rows queries, Rows terms, Rows scores, const Span* spans, i64 depth,
                      i64 width, float scale, Key key, Value value, Bias bias, Rescore rescore) {
  const Span seen = hull(spans, out.count);
  Span groups{seen.begin / KEY_GROUP * KEY_GROUP, 0};
  for (i64 m = 0; m < out.count; m++) {
    FW_LANES(at, groups.begin, seen.end, store(terms[m] + at, term_at(bias, m, spans[m], at, live), Full{});)
    for (i64 at = seen.end; at % KEY_GROUP; at++) terms[m][at] = MASKED;
  }
  seen_ranges(terms, seen, [&](i64 begin, i64 end) FW_LAMBDA {
    dots<M>({scores.data + begin, scores.count, scores.pitch}, queries, begin, end, 1, depth, key);
    groups.end = end;
  });
  float factors[M];
  for (i64 m = 0; m < out.count; m++) {
    if constexpr (!same<Rescore, Absent>) {
      FW_LANES(at, groups.begin, groups.end, store(scores[m] + at, rescore(m, at, load(scores[m] + at, live) * scale, live), live);)
    }
    factors[m] = weigh(scores[m], terms[m], groups, same<Rescore, Absent> ? scale : 1.0f, log_totals[m]);
  }
  clear(out);
  seen_ranges(terms, {seen.begin, groups.end}, [&](i64 begin, i64 end) FW_LAMBDA {
    scaled_rows<M>(out, scores, 0, width, 0, begin, end, value);
  });
  for (i64 m = 0; m < out.count; m++)
    for (i64 i = 0; i < width; i += W) *(floats*)(out[m] + i) *= factors[m];
}

}  // namespace fw

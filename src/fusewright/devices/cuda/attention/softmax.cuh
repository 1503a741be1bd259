// What the attention templates share: spans of keys, scores in powers of two, and keys that are split over two launches.
// functor.py describes the `Body` that they all take.
#ifndef FW_SOFTMAX_CUH
#define FW_SOFTMAX_CUH

#include "body.cuh"

namespace fw {

// Positions among an attention kernel's axes.
constexpr int BATCH_AXIS = 0, GROUP_AXIS = 2, QUERY_AXIS = 3, KEY_AXIS = 5;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f, LOWEST_FLOAT = -0x1.fffffep127f;

// The keys from `begin` up to `end`. It is empty unless `end` is the greater.
struct Span {
  int begin, end;

  FW_INLINE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
};

FW_INLINE int clamped(i64 x, int high) { return int(x < 0 ? 0 : x > high ? high : x); }

// By a whole warp: the shortest span that holds the spans of all lanes.
FW_INLINE Span hull(Span own) {
  if (own.begin >= own.end) own = {0x7fffffff, 0};
  FW_EACH(i, 5) own = {minimum(own.begin, shuffle_xor(own.begin, 1 << i)), maximum(own.end, shuffle_xor(own.end, 1 << i))};
  return {minimum(own.begin, own.end), own.end};
}

// By a whole warp: the keys that are in the spans of all lanes.
FW_INLINE Span overlap(Span own) {
  FW_EACH(i, 5) own = {maximum(own.begin, shuffle_xor(own.begin, 1 << i)), minimum(own.end, shuffle_xor(own.end, 1 << i))};
  return own;
}

// By a whole warp: the last of `count` numbers for which `reached` holds, or 0. Counting takes one trip to memory,
// where bisecting takes several.
template <class Reached> FW_INLINE int last_reached(int count, Reached reached) {
  int found = 0;
  for (int number = 1 + threadIdx.x % 32; number < count; number += 32) found += reached(number);
  FW_EACH(i, 5) found += shuffle_xor(found, 1 << i);
  return found;
}

// A load that leaves nothing in the L1 cache, so that a later one sees what an earlier kernel has stored meanwhile.
template <class T> FW_INLINE T load_fresh(const T* from) { return *static_cast<const volatile T*>(from); }

// As `checked`, but without the call that prints a message. Any call would make Hopper's products wait for each other.
template <bool Wraps> FW_INLINE i64 checked_without_message(i64 index, i64 bound) {
  if (Wraps && index < 0) index += bound;
  if (u64(index) >= u64(bound)) __trap();
  return index;
}

// A score or a mask's element in powers of two. A finite one stays finite.
FW_INLINE float as_power(bool kept) { return kept ? 0.0f : -infinity<float>(); }
FW_INLINE float as_power(float x) { return x == -infinity<float>() ? x : maximum(x * LOG2_E, LOWEST_FLOAT); }

// With an absolute error of about 2e-7, in a third of the instructions of one that is accurate near zero.
FW_INLINE float quick_tanh(float x) { return ::fmaf(fast_reciprocal(1.0f + fast_exp2(x * (2 * LOG2_E))), -2.0f, 1.0f); }

// What to subtract from scores whose highest is `top`, which is minus infinity while there are no keys.
FW_INLINE float shift_for(float top) { return top == -infinity<float>() ? 0.0f : top; }
FW_INLINE float inverse_of(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }
// The log-sum-exp of a row whose `top` is in powers of two.
FW_INLINE float log_of_total(float top, float total) { return (top + ::log2f(total)) * LN_2; }

// Each split leaves a row's sums here, and after them its top score and its total weight.
template <class Body> FW_INLINE float* partial_of(const Body& body, i64 head, i64 row, i64 split) {
  return body.scratch() + ((head * body.rows() + row) * body.splits() + split) * (Body::width + 2);
}

// In place of the first split's total weight: the row was not split after all, and has its result.
constexpr float FINISHED = -1.0f;

// The launch that follows a split. A row is summed by `sharing()` warps, which are one or all of a block.
template <int Warps, class Body> FW_INLINE void attention_combine(const Body& body, u32 block) {
  constexpr int width = Body::width, columns = (width + 31) / 32, together = columns > 8 ? 2 : 32 / (columns + 2) + 1;
  launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, sharing = body.sharing(), splits = body.splits();
  const typename Body::Index number = sharing > 1 ? block : block * Warps + warp;
  const typename Body::Index head = number / body.rows(), row = number % body.rows();
  typename Body::Point at{};
  body.place_head(at, head);
  body.place_row(at, row);
  wait_for_previous_kernel();
  if (number >= body.all_rows()) return;

  float top = -infinity<float>(), total = 0.0f, sums[columns] = {};
  bool is_finished = false;
  const auto add = [&](const float* partials, int begin, int end, int step) {
    for (int first = begin; first < end && !is_finished; first += together * step) {
      float tops[together], totals[together], own[together][columns], highest = top;
      FW_EACH(i, together) {
        const float* part = partials + minimum(first + i * step, end - 1) * (width + 2);
        tops[i] = part[width], totals[i] = part[width + 1];
        FW_EACH(c, columns) own[i][c] = load_one(part + 32 * c + lane, 32 * c + lane < width);
      }
      is_finished = partials[width + 1] == FINISHED;
      FW_EACH(i, together) if (first + i * step < end) highest = ::fmaxf(highest, tops[i]);
      const float fade = fast_exp2(top - shift_for(highest));
      top = highest, total *= fade;
      FW_EACH(c, columns) sums[c] *= fade;
      FW_EACH(i, together) {
        if (first + i * step >= end) continue;
        const float factor = fast_exp2(tops[i] - shift_for(top));
        total = ::fmaf(totals[i], factor, total);
        FW_EACH(c, columns) sums[c] = ::fmaf(own[i][c], factor, sums[c]);
      }
    }
  };
  add(partial_of(body, head, row, 0), sharing > 1 ? warp : 0, splits, sharing);
  if (sharing > 1) {
    float* const shared = dynamic_shared<float>();
    float* const own = shared + warp * (width + 2);
    FW_EACH(c, columns) if (32 * c + lane < width) own[32 * c + lane] = sums[c];
    if (lane == 0) own[width] = top, own[width + 1] = total;
    __syncthreads();
    if (warp > 0) return;
    add(shared, 1, Warps, 1);
  }
  FW_EACH(c, columns) {
    const float result[1] = {sums[c] * inverse_of(total)};
    if (!is_finished && 32 * c + lane < width) body.finish(at, 32 * c + lane, result, log_of_total(top, total));
  }
}

}  // namespace fw

#endif

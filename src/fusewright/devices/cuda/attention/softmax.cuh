// What the attention templates share: scores in powers of two, and keys that are split over two launches.
#ifndef FW_SOFTMAX_CUH
#define FW_SOFTMAX_CUH

#include "body.cuh"

namespace fw {

constexpr float LOG2_E = 1.4426950408889634f, LOWEST_FLOAT = -0x1.fffffep127f;

// A score or a mask's element in powers of two. A finite one stays finite.
FW_INLINE float as_power(bool kept) { return kept ? 0.0f : -infinity<float>(); }
FW_INLINE float as_power(float x) { return x == -infinity<float>() ? x : maximum(x * LOG2_E, LOWEST_FLOAT); }

// What to subtract from scores whose highest is `top`, which is minus infinity while there are no keys.
FW_INLINE float shift_for(float top) { return top == -infinity<float>() ? 0.0f : top; }
FW_INLINE float inverse_of(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

// By a block, for one row. Each split has left its sums, and after them its top score and its total weight.
template <int Width, int Threads, class T> FW_INLINE void combine_splits(T* to, const float* partials, int splits) {
  constexpr int together = 16;
  for (int column = threadIdx.x; column < Width; column += Threads) {
    float top = -infinity<float>(), sum = 0.0f, total = 0.0f;
    for (int first = 0; first < splits; first += together) {
      float tops[together], sums[together], totals[together], highest = top;
      FW_EACH(i, together) {
        const float* part = partials + minimum(first + i, splits - 1) * (Width + 2);
        sums[i] = part[column], tops[i] = part[Width], totals[i] = part[Width + 1];
      }
      FW_EACH(i, together) highest = ::fmaxf(highest, tops[i]);
      const float fade = fast_exp2(top - shift_for(highest));
      top = highest, sum *= fade, total *= fade;
      FW_EACH(i, together) {
        const float factor = fast_exp2(tops[i] - shift_for(top));
        if (first + i < splits) sum = ::fmaf(sums[i], factor, sum), total = ::fmaf(totals[i], factor, total);
      }
    }
    store_one(to + column, sum * inverse_of(total));
  }
}

// `head` counts through the batch.
template <class Body> FW_INLINE float* partial_of(const Body& body, i64 head, i64 row, i64 split) {
  return body.scratch() + ((head * body.rows() + row) * body.splits() + split) * (Body::width + 2);
}

// A block for each row.
template <int Threads, class Body> FW_INLINE void attention_combine(const Body& body, u32 block) {
  launch_dependents();
  const typename Body::Index head = block / body.rows(), row = block % body.rows();
  typename Body::Point at{};
  body.place_head(at, head);
  body.place_row(at, row);
  wait_for_previous_kernel();
  combine_splits<Body::width, Threads>(body.result(at), partial_of(body, head, row, 0), body.splits());
}

}  // namespace fw

#endif

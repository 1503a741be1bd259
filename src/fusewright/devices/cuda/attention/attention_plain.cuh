// Attention for heads that are too large for the other templates. It uses no shared memory and no tensor cores. A warp
// takes one row, with its lanes along the columns.
#ifndef FW_ATTENTION_PLAIN_CUH
#define FW_ATTENTION_PLAIN_CUH

#include "rows.cuh"

namespace fw {

template <class Body> FW_INLINE void attention_plain(const Body& body, u32 number) {
  constexpr int depths = (Body::depth + 31) / 32, widths = (Body::width + 31) / 32;
  launch_dependents();
  wait_for_previous_kernel();
  const RowBlock<1, 1, Body> block(body, number, 1);
  if (!block.has(0)) return;
  const auto at = body.row(block.at(0));
  const Span keys = block.span(at);
  const int lane = threadIdx.x;
  float query[depths], sums[widths] = {}, top = -infinity<float>(), total = 0.0f;
  FW_EACH(c, depths) query[c] = widen(load_one(body.query(at, 32 * c + lane), 32 * c + lane < Body::depth));
  for (int key = keys.begin; key < keys.end; ++key) {
    const float term = Body::masked ? as_power(fw::lane(body.template mask<1>(at, key, true), 0)) : 0.0f;
    if (term == -infinity<float>()) continue;
    const int page = body.checked(body.page(at, key));
    float score[1] = {}, cross = 0.0f, own_key[depths], value[widths];
    FW_EACH(c, depths) {
      own_key[c] = widen(load_one(body.key(at, key, 32 * c + lane, page), page >= 0 && 32 * c + lane < Body::depth));
      score[0] = ::fmaf(query[c], own_key[c], score[0]);
    }
    FW_EACH(c, widths) {
      value[c] = widen(load_one(body.value(at, key, 32 * c + lane, page), page >= 0 && 32 * c + lane < Body::width));
    }
    FW_EACH(i, 5) score[0] += shuffle_xor(score[0], 1 << i);
    if constexpr (Body::crossed) {
      FW_EACH(c, widths) {
        cross = ::fmaf(widen(load_one(body.crossing(at, 32 * c + lane), 32 * c + lane < Body::width)), value[c], cross);
        value[c] = own_key[c];
      }
      FW_EACH(i, 5) cross += shuffle_xor(cross, 1 << i);
    }
    score[0] *= Body::scale();
    if constexpr (Body::rescored) body.rescore(at, key, score, &cross);
    if constexpr (!Body::softmax) {
      FW_EACH(c, widths) sums[c] = ::fmaf(score[0], value[c], sums[c]);
      continue;
    }
    const float power = as_power(score[0]) + term, highest = ::fmaxf(top, power);
    const float fade = fast_exp2(top - shift_for(highest)), weight = fast_exp2(power - shift_for(highest));
    top = highest, total = ::fmaf(total, fade, weight);
    FW_EACH(c, widths) sums[c] = ::fmaf(weight, value[c], sums[c] * fade);
  }
  FW_EACH(c, widths) {
    const float result[1] = {Body::softmax ? sums[c] * inverse_of(total) : sums[c]};
    if (32 * c + lane < Body::width) body.finish(at, 32 * c + lane, result, log_of_total(top, total));
  }
}

}  // namespace fw

#endif

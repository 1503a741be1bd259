// The plain kernels around paged attention. `P` is the `Args` of devices/paged.h.
#ifndef FW_PAGED_CUH
#define FW_PAGED_CUH

#include "flash.cuh"

#define FW_METHOD FW_INLINE

namespace fw {

template <class T> FW_INLINE T warp_sum(T x) {
  FW_EACH(i, 5) x += shuffle_xor(x, 1 << i);
  return x;
}

// The last sequence for which `reached` holds, or 0. Counting takes one trip to memory, where bisecting takes several.
template <class P, class Reached> FW_INLINE int find_sequence(const P& p, Reached reached) {
  int count = 0;
  for (int sequence = 1 + threadIdx.x % 32; sequence < p.sequences; sequence += 32) count += reached(sequence);
  return warp_sum(count);
}

template <class P> FW_INLINE int owner(const P& p, int token) {
  return find_sequence(p, [&](int sequence) { return p.start(sequence) <= token; });
}

template <class P> FW_INLINE float* partial(const P& p, int token, int head, int split) {
  return p.partials + ((i64(token) * P::heads * P::group + head) * p.splits + split) * (P::width + 2);
}

// A block for each token.
template <int Threads, class P> FW_INLINE void paged_append(const P& p) {
  using T = typename P::Element;
  constexpr int V = P::aligned ? 16 / sizeof(T) : 1, run = (P::k_width + P::v_width) / V;
  launch_dependents();
  wait_for_previous_kernel();
  const int token = blockIdx.x, sequence = owner(p, token);
  const i64 key = p.count(sequence, token) - 1;
  const int page = p.is_padding(token) ? -1 : p.page_to_write(sequence, key);
  if (page < 0) return;
  for (int i = threadIdx.x; i < P::heads * run; i += Threads) {
    const int head = i / run, column = i % run * V, rest = column - P::k_width;
    const T* from = rest < 0 ? P::at(p.k, p.k_steps, token, head) + column : P::at(p.v, p.v_steps, token, head) + rest;
    T* to = rest < 0 ? p.cached_k(page, key, head) + column : p.cached_v(page, key, head) + rest;
    *reinterpret_cast<Pack<T, V>*>(to) = load<V>(from);
  }
}

// A block for each token and query head.
template <int Threads, class P> FW_INLINE void paged_combine(const P& p) {
  launch_dependents();
  wait_for_previous_kernel();
  const int token = blockIdx.x / (P::heads * P::group), head = blockIdx.x % (P::heads * P::group);
  if (p.is_padding(token)) return;
  combine_splits<P::width, Threads>(p.result(token, head), partial(p, token, head, 0), p.splits);
}

// For float32, which the tensor cores would round, and for rows that are not aligned. A warp for each token and query
// head, with its lanes along the columns.
template <class P> FW_INLINE void paged_scalar(const P& p) {
  constexpr int depths = (P::depth + 31) / 32, widths = (P::width + 31) / 32, Keys = depths > 8 ? 1 : 4;
  launch_dependents();
  wait_for_previous_kernel();
  const int token = blockIdx.x / (P::heads * P::group), head = blockIdx.x % (P::heads * P::group), lane = threadIdx.x;
  if (p.is_padding(token)) return;
  const int sequence = owner(p, token), end = p.visible(sequence, token);
  float query[depths], sums[widths] = {}, top = -infinity<float>(), total = 0.0f;
  FW_EACH(c, depths) query[c] = widen(load_one(p.query(token, head, 32 * c + lane), 32 * c + lane < P::depth));
  for (int first = 0; first < end; first += Keys) {
    float scores[Keys] = {}, values[Keys][widths], highest = top;
    FW_EACH(j, Keys) {
      const int page = first + j < end ? p.page_of(sequence, first + j) : -1;
      const auto* key = p.cached_k(maximum(page, 0), first + j, head / P::group) + lane;
      const auto* value = p.value(maximum(page, 0), first + j, head / P::group) + lane;
      FW_EACH(c, depths) {
        scores[j] = ::fmaf(query[c], widen(load_one(key + 32 * c, page >= 0 && 32 * c + lane < P::depth)), scores[j]);
      }
      FW_EACH(c, widths) values[j][c] = widen(load_one(value + 32 * c, page >= 0 && 32 * c + lane < P::width));
    }
    FW_EACH(j, Keys) {
      scores[j] = first + j < end ? warp_sum(scores[j]) * float(p.scale) : -infinity<float>();
      highest = ::fmaxf(highest, scores[j]);
    }
    const float fade = fast_exp2((top - shift_for(highest)) * LOG2_E);
    top = highest, total *= fade;
    FW_EACH(c, widths) sums[c] *= fade;
    FW_EACH(j, Keys) {
      const float weight = fast_exp2((scores[j] - shift_for(top)) * LOG2_E);
      total += weight;
      FW_EACH(c, widths) sums[c] = ::fmaf(weight, values[j][c], sums[c]);
    }
  }
  FW_EACH(c, widths) {
    if (32 * c + lane < P::width) store_one(p.result(token, head) + 32 * c + lane, sums[c] * inverse_of(total));
  }
}

}  // namespace fw

#endif

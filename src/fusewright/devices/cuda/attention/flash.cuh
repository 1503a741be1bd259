// Attention on the tensor cores, for a block of rows that share their keys. A row is one query of one head. The keys
// and values stream through shared memory, and the softmax is kept up as they come.
//
// Each of Teams teams has Sets sets of 16 rows. Its Slices warps divide the columns of the keys and of the values, so
// that a wide head's sums fit in registers.
#ifndef FW_FLASH_CUH
#define FW_FLASH_CUH

#include "mma.cuh"
#include "softmax.cuh"

namespace fw {

// Sums are rescaled only once a weight would pass 2 to this power, which is rare after the first keys.
constexpr float MAX_LOG_WEIGHT = 8.0f;

// P gives the Element, the depth of a key and the width of a value. It says whether rows are `aligned` to 16 bytes, and
// whether the attention is `latent`, so that a value is the start of its key.
template <int Teams, int Sets, int Slices, int Keys, int Stages, class P> struct Flash {
  using T = typename P::Element;
  static constexpr int rows = 16 * Sets * Teams, threads = 32 * Teams * Slices, stride = 2 * piece<T>;
  // A warp's share of the columns: of a key in strides, and of a value in sixteens.
  static constexpr int depths = (P::depth - 1) / (stride * Slices) + 1, widths = (P::width - 1) / (16 * Slices) + 1;
  static constexpr int columns = (stride * depths > 16 * widths ? stride * depths : 16 * widths) * Slices;
  // The padding spreads the rows over the banks.
  static constexpr int pitch = columns + piece<T>;
  // Eight threads copy a row.
  static constexpr int rows_a_pass = threads / 8, passes = Keys / rows_a_pass;
  static_assert(passes * rows_a_pass == Keys);
  // Of a step's keys, a lane has the scores of this many neighbours, so that it reads a mask in wide accesses.
  static constexpr int run = Keys / 4;
  using Scores = float[Sets][Keys / 8][4];

  struct Shared {
    T queries[rows][pitch];
    T stages[Stages][P::latent ? Keys : 2 * Keys][pitch];  // the keys, then any values
    Pack<float, 4> scores[Teams][Sets][Keys / 8][Slices][32];  // allocated only if there are several slices
  };

  Shared& shared = *dynamic_shared<Shared>();
  const int lane = threadIdx.x % 32, team = threadIdx.x / 32 / Slices, slice = threadIdx.x / 32 % Slices;
  // A lane has rows lane / 4 and lane / 4 + 8 of each set. Tops are in powers of two.
  float top[Sets][2], total[Sets][2] = {}, sums[Sets][2 * widths][4] = {};

  FW_INLINE int own_row(int s, int r) const { return 16 * (Sets * team + s) + 8 * r + lane / 4; }
  FW_INLINE int own_keys() const { return lane % 4 * run; }
  static FW_INLINE int copied_row(int pass) { return pass * rows_a_pass + threadIdx.x / 8; }

  // `from` gives the address of a column. Past Length, and unless `valid`, the row gets zeros.
  template <int Length, class From> static FW_INLINE void copy_row(T* to, bool valid, From from) {
    constexpr int reach = 8 * piece<T>;
    FW_EACH(c, (columns + reach - 1) / reach) {
      const int column = reach * c + threadIdx.x % 8 * piece<T>;
      const bool whole = reach * c + reach <= Length;
      if (!whole && column >= columns) continue;
      if constexpr (P::aligned) {
        copy_async16(to + column, from(column), valid && (whole || column < Length));
      } else {
        FW_EACH(i, piece<T>) to[column + i] = load_one(from(column + i), valid && column + i < Length);
      }
    }
  }

  template <class From> FW_INLINE void copy_query(int row, From from) const {
    copy_row<P::depth>(shared.queries[row], true, from);
  }

  template <class K, class V> FW_INLINE void copy_key(int stage, u32 key, bool valid, K from_key, V from_value) const {
    const int row = key % run / 2 * 8 + key / run * 2 + key % 2;
    copy_row<P::depth>(shared.stages[stage][row], valid, from_key);
    if constexpr (!P::latent) copy_row<P::width>(shared.stages[stage][Keys + row], valid, from_value);
  }

  // `fetch(stage, first)` starts to copy a step's keys, and `visit(stage, first)` is called when they have come.
  template <class Fetch, class Visit> FW_INLINE void stream(int begin, int end, Fetch fetch, Visit visit) {
    const auto start = [&](int stage, int first) {
      if (first < end) fetch(stage, first);
      copy_async_commit();
    };
    FW_EACH(s, Sets) FW_EACH(r, 2) top[s][r] = -infinity<float>();
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) start(stage, begin + stage * Keys);
    for (int first = begin, stage = 0; first < end; first += Keys, stage = stage + 1 < Stages ? stage + 1 : 0) {
      copy_async_wait<Stages - 2>();
      __syncthreads();
      start(stage ? stage - 1 : Stages - 1, first + (Stages - 1) * Keys);
      visit(stage, first);
    }
    copy_async_wait<0>();
  }

  // With several slices, all the block's threads call this together.
  FW_INLINE void score(int stage, Scores& scores) const {
    const int start = stride * depths * slice;
    const T* queries = &shared.queries[16 * Sets * team + lane % 16][start + lane / 16 * piece<T>];
    const T* keys = &shared.stages[stage][lane / 16 * 8 + lane % 8][start + lane / 8 % 2 * piece<T>];
    FW_EACH(d, depths) {
      u32 q[Sets][4], k[4];
      FW_EACH(s, Sets) load_matrices(q[s], queries + 16 * s * pitch + stride * d);
      FW_EACH(n, Keys / 16) {
        load_matrices(k, keys + 16 * n * pitch + stride * d);
        FW_EACH(s, Sets) FW_EACH(h, 2) multiply_add<T>(scores[s][2 * n + h], q[s], {k[2 * h], k[2 * h + 1]});
      }
    }
    if constexpr (Slices > 1) {
      FW_EACH(s, Sets) FW_EACH(n, Keys / 8) shared.scores[team][s][n][slice][lane] = pack<float>(scores[s][n]);
      __syncthreads();
      FW_EACH(s, Sets) FW_EACH(n, Keys / 8) FW_EACH(other, Slices) {
        const auto part = shared.scores[team][s][n][other][lane];
        FW_EACH(i, 4) scores[s][n][i] = other ? scores[s][n][i] + part.v[i] : part.v[i];
      }
    }
  }

  // Calls `use(score, s, r, j)` for row `own_row(s, r)` and key `own_keys() + j` of the step.
  template <class Use> static FW_INLINE void each(Scores& scores, Use use) {
    FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, run) use(scores[s][j / 2][2 * r + j % 2], s, r, j);
  }

  // Hides the keys from each row's end on.
  FW_INLINE void cut(Scores& scores, const int (&ends)[Sets][2], int first) const {
    each(scores, [&](float& score, int s, int r, int j) {
      if (j >= ends[s][r] - first - own_keys()) score = -infinity<float>();
    });
  }

  // Turns scores into weights. `scale` is positive, and makes powers of two of them.
  FW_INLINE void weigh(Scores& scores, float scale) {
    float highest[Sets][2] = {};
    bool grows = false;
    each(scores, [&](float& score, int s, int r, int j) { highest[s][r] = j ? ::fmaxf(highest[s][r], score) : score; });
    FW_EACH(s, Sets) FW_EACH(r, 2) grows |= (highest[s][r] *= scale) > top[s][r] + MAX_LOG_WEIGHT;
    if (any(grows)) FW_EACH(s, Sets) FW_EACH(r, 2) {
      float x = ::fmaxf(highest[s][r], top[s][r]);
      FW_EACH(i, 2) x = ::fmaxf(x, shuffle_xor(x, 1 << i));
      const float fade = fast_exp2(top[s][r] - shift_for(x));
      top[s][r] = x, total[s][r] *= fade;
      FW_EACH(w, 2 * widths) FW_EACH(i, 2) sums[s][w][2 * r + i] *= fade;
    }
    each(scores, [&](float& score, int s, int r, int) {
      total[s][r] += score = fast_exp2(::fmaf(score, scale, -shift_for(top[s][r])));
    });
  }

  FW_INLINE void add_values(int stage, const Scores& weights) {
    const T* values = &shared.stages[stage][P::latent ? 0 : Keys][16 * widths * slice];
    if constexpr (is_half<T>) {
      FW_EACH(n, Keys / 16) {
        u32 left[Sets][4], v[4];
        FW_EACH(s, Sets) FW_EACH(i, 4) {
          const float* pair = weights[s][2 * n + i / 2] + i % 2 * 2;
          left[s][i] = narrow_pair<T>(pair[0], pair[1]);
        }
        FW_EACH(w, widths) {
          load_matrices<4, true>(v, values + (16 * n + lane % 16) * pitch + 16 * w + lane / 16 * 8);
          FW_EACH(s, Sets) FW_EACH(h, 2) mma<T>(sums[s][2 * w + h], left[s], {v[2 * h], v[2 * h + 1]});
        }
      }
    } else {  // a lane's two weights stand for k = t and k = t + 4
      FW_EACH(n, Keys / 8) FW_EACH(w, 2 * widths) {
        const u32* v = reinterpret_cast<const u32*>(values) + (8 * n + lane % 4 * 2) * pitch + 8 * w + lane / 4;
        FW_EACH(s, Sets) {
          const auto bits = [&](int i) { return __float_as_uint(weights[s][n][i]); };
          multiply_add<T>(sums[s][w], {bits(0), bits(2), bits(1), bits(3)}, {v[0], v[pitch]});
        }
      }
    }
  }

  // By the whole warp. Gives a row's total weight.
  FW_INLINE float total_of(int s, int r) const {
    float weight = total[s][r];
    FW_EACH(i, 2) weight += shuffle_xor(weight, 1 << i);
    return weight;
  }

  template <class To> FW_INLINE void write(To* to, int s, int r, float factor) const {
    FW_EACH(w, 2 * widths) {
      const int column = 16 * widths * slice + 8 * w + lane % 4 * 2;
      const float pair[2] = {sums[s][w][2 * r] * factor, sums[s][w][2 * r + 1] * factor};
      if constexpr (P::width % 2) {
        FW_EACH(i, 2) if (column + i < P::width) store_one(to + column + i, pair[i]);
      } else if (column < P::width) {
        store(to + column, pair);
      }
    }
  }

  // For `combine_splits`.
  FW_INLINE void write_partial(float* to, int s, int r, float weight) const {
    write(to, s, r, 1.0f);
    if (slice == 0 && lane % 4 == 0) to[P::width] = top[s][r], to[P::width + 1] = weight;
  }
};

}  // namespace fw

#endif

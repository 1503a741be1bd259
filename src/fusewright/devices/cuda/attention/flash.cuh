// The two products of attention on the tensor cores, for a block of rows that share their keys. The keys and values
// stream through shared memory.
//
// Each of Teams teams has Sets sets of 16 rows. Its Slices warps divide the columns of the keys and of the values, so
// that a wide head's sums fit in registers.
#ifndef FW_FLASH_CUH
#define FW_FLASH_CUH

#include "mma.cuh"
#include "rows.cuh"

namespace fw {

template <int Teams, int Sets, int Slices, int Keys, int Stages, class Body> struct Flash {
  using T = typename Body::Element;
  static constexpr int rows = 16 * Sets * Teams, threads = 32 * Teams * Slices, stride = 2 * piece<T>;
  // A warp's share of the columns: of a key in strides, and of a value in sixteens.
  static constexpr int depths = (Body::depth - 1) / (stride * Slices) + 1, widths = (Body::width - 1) / (16 * Slices) + 1;
  static constexpr int columns = (stride * depths > 16 * widths ? stride * depths : 16 * widths) * Slices;
  // The padding spreads the rows over the banks.
  static constexpr int pitch = columns + piece<T>;
  // Eight threads copy a row.
  static constexpr int rows_a_pass = threads / 8, passes = Keys / rows_a_pass;
  static_assert(passes * rows_a_pass == Keys);
  using Lane = LaneRows<Sets, Keys, true, Body>;
  using Scores = typename Lane::Scores;

  struct Shared {
    T queries[1 + Body::crossed][rows][pitch];
    T stages[Stages][Body::latent ? Keys : 2 * Keys][pitch];  // the keys, then any values
    Pack<float, 4> scores[Teams][Sets][Keys / 8][Slices][32];  // allocated only if there are several slices
  };

  Shared& shared = *dynamic_shared<Shared>();
  const int lane = threadIdx.x % 32, team = threadIdx.x / 32 / Slices, slice = threadIdx.x / 32 % Slices;
  float sums[Sets][2 * widths][4] = {};

  static FW_INLINE int copied_row(int pass) { return pass * rows_a_pass + threadIdx.x / 8; }

  // `from` gives the address of a column. Past Length, and unless `valid`, the row gets zeros.
  template <int Length, class From> static FW_INLINE void copy_row(T* to, bool valid, From from) {
    constexpr int reach = 8 * piece<T>;
    FW_EACH(c, (columns + reach - 1) / reach) {
      const int column = reach * c + threadIdx.x % 8 * piece<T>;
      const bool whole = reach * c + reach <= Length;
      if (!whole && column >= columns) continue;
      if constexpr (Body::aligned) {
        copy_async16(to + column, from(column), valid && (whole || column < Length));
      } else {
        FW_EACH(i, piece<T>) to[column + i] = load_one(from(column + i), valid && column + i < Length);
      }
    }
  }

  template <class From> FW_INLINE void copy_query(int which, int row, From from) const {
    copy_row<Body::depth>(shared.queries[which][row], true, from);
  }

  template <class K, class V> FW_INLINE void copy_key(int stage, u32 key, bool valid, K from_key, V from_value) const {
    const int row = Lane::place_of_key(key);
    copy_row<Body::depth>(shared.stages[stage][row], valid, from_key);
    if constexpr (!Body::latent) copy_row<Body::width>(shared.stages[stage][Keys + row], valid, from_value);
  }

  // `fetch(stage, first)` starts to copy a step's keys, and `visit(stage, step)` is called when they have come.
  template <class Fetch, class Visit> FW_INLINE void stream(Steps<Keys, Body> step, Fetch fetch, Visit visit) {
    Steps<Keys, Body> ahead = step;
    const auto start = [&](int stage) {
      if (ahead.more()) fetch(stage, ahead.first), ahead.next();
      copy_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) start(stage);
    for (int stage = 0; step.more(); step.next(), stage = stage + 1 < Stages ? stage + 1 : 0) {
      copy_async_wait<Stages - 2>();
      __syncthreads();
      start(stage ? stage - 1 : Stages - 1);
      visit(stage, step);
    }
    copy_async_wait<0>();
  }

  // The queries with the keys, or if `cross` the second queries with the values. With several slices, all the block's
  // threads call this together.
  FW_INLINE void score(int stage, bool cross, Scores& scores) const {
    const int start = stride * depths * slice;
    const T* queries = &shared.queries[cross][16 * Sets * team + lane % 16][start + lane / 16 * piece<T>];
    const T* keys = &shared.stages[stage][cross * Keys + lane / 16 * 8 + lane % 8][start + lane / 8 % 2 * piece<T>];
    FW_EACH(d, depths) {
      u32 q[Sets][4], k[4];
      FW_EACH(s, Sets) load_matrices(q[s], queries + 16 * s * pitch + stride * d);
      FW_EACH(n, Keys / 16) {
        load_matrices(k, keys + 16 * n * pitch + stride * d);
        FW_EACH(s, Sets) FW_EACH(h, 2) multiply_add<T>(scores[s][2 * n + h], q[s], {k[2 * h], k[2 * h + 1]});
      }
    }
    if constexpr (Slices > 1) {
      if (cross) __syncthreads();
      FW_EACH(s, Sets) FW_EACH(n, Keys / 8) shared.scores[team][s][n][slice][lane] = pack<float>(scores[s][n]);
      __syncthreads();
      FW_EACH(s, Sets) FW_EACH(n, Keys / 8) FW_EACH(other, Slices) {
        const auto part = shared.scores[team][s][n][other][lane];
        FW_EACH(i, 4) scores[s][n][i] = other ? scores[s][n][i] + part.v[i] : part.v[i];
      }
    }
  }

  FW_INLINE void fade(int s, int r, float factor) { FW_EACH(w, 2 * widths) FW_EACH(i, 2) sums[s][w][2 * r + i] *= factor; }

  FW_INLINE void add_values(int stage, const Scores& weights) {
    const T* values = &shared.stages[stage][Body::latent || Body::crossed ? 0 : Keys][16 * widths * slice];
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
};

}  // namespace fw

#endif

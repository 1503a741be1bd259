// Paged attention on the tensor cores. A row is one token's query for one head. A block takes neighbouring rows of one
// sequence that share a head of the cache, and streams that head's keys, or one split of them, through shared memory.
//
// Each of Teams teams has Sets sets of 16 rows. Its Slices warps divide the columns of the keys and of the values, so
// that a wide head's sums fit in registers.
#ifndef FW_PAGED_TILED_CUH
#define FW_PAGED_TILED_CUH

#include "paged.cuh"

namespace fw {

// Sums are rescaled only once a weight would pass 2 to this power, which is rare after the first keys.
constexpr float MAX_LOG_WEIGHT = 8.0f;

template <int Teams, int Sets, int Slices, int Keys, int Stages, class P> struct PagedTiles {
  using T = typename P::Element;
  static constexpr int rows = 16 * Sets * Teams, threads = 32 * Teams * Slices;
  // A warp's share of the columns, in sixteens.
  static constexpr int depths = (P::depth - 1) / (16 * Slices) + 1, widths = (P::width - 1) / (16 * Slices) + 1;
  // The padding spreads the rows over the banks.
  static constexpr int columns = 16 * depths * Slices, pitch = columns + 8;
  // Eight threads copy a row.
  static constexpr int rows_a_pass = threads / 8, passes = Keys / rows_a_pass;
  static_assert(passes * rows_a_pass == Keys);

  struct Shared {
    T queries[rows][pitch];
    T stages[Stages][P::latent ? Keys : 2 * Keys][pitch];  // the keys, then any values
    Pack<float, 4> scores[Teams][Sets][Keys / 8][Slices][32];  // allocated only if there are several slices
  };

  Shared& shared;
  int lane, team, slice;
  // A lane has rows lane / 4 and lane / 4 + 8 of each set. Scores and tops are in powers of two.
  int ends[Sets][2];
  float top[Sets][2], total[Sets][2], sums[Sets][2 * widths][4];

  template <class From> static FW_INLINE void copy_row(T* to, bool valid, From from) {
    FW_EACH(c, (columns + 63) / 64) {
      const int column = 64 * c + threadIdx.x % 8 * 8;
      const bool whole = 64 * c + 64 <= P::depth;
      if (whole || column < columns) copy_async16(to + column, from(column), valid && (whole || column < P::depth));
    }
  }

  FW_INLINE void score(int stage, float (&scores)[Sets][Keys / 8][4]) const {
    const T* queries = &shared.queries[16 * Sets * team + lane % 16][16 * depths * slice + lane / 16 * 8];
    const T* keys = &shared.stages[stage][lane / 16 * 8 + lane % 8][16 * depths * slice + lane / 8 % 2 * 8];
    FW_EACH(d, depths) {
      u32 q[Sets][4], k[4];
      FW_EACH(s, Sets) load_matrices(q[s], queries + 16 * s * pitch + 16 * d);
      FW_EACH(n, Keys / 16) {
        load_matrices(k, keys + 16 * n * pitch + 16 * d);
        FW_EACH(s, Sets) FW_EACH(h, 2) mma<T>(scores[s][2 * n + h], q[s], {k[2 * h], k[2 * h + 1]});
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

  // Turns scores into weights. `scale` is positive.
  FW_INLINE void weigh(float (&scores)[Sets][Keys / 8][4], float scale) {
    float highest[Sets][2];
    bool grows = false;
    FW_EACH(s, Sets) FW_EACH(r, 2) {
      float x = scores[s][0][2 * r];
      FW_EACH(n, Keys / 8) FW_EACH(i, 2) if (n + i) x = ::fmaxf(x, scores[s][n][2 * r + i]);
      highest[s][r] = x * scale;
      grows |= highest[s][r] > top[s][r] + MAX_LOG_WEIGHT;
    }
    if (any(grows)) FW_EACH(s, Sets) FW_EACH(r, 2) {
      float x = ::fmaxf(highest[s][r], top[s][r]);
      FW_EACH(i, 2) x = ::fmaxf(x, shuffle_xor(x, 1 << i));
      const float fade = fast_exp2(top[s][r] - shift_for(x));
      top[s][r] = x, total[s][r] *= fade;
      FW_EACH(w, 2 * widths) FW_EACH(i, 2) sums[s][w][2 * r + i] *= fade;
    }
    FW_EACH(s, Sets) FW_EACH(n, Keys / 8) FW_EACH(i, 4) {
      total[s][i / 2] += scores[s][n][i] = fast_exp2(::fmaf(scores[s][n][i], scale, -shift_for(top[s][i / 2])));
    }
  }

  FW_INLINE void step(int stage, int first, bool masks, float scale) {
    float scores[Sets][Keys / 8][4] = {};
    score(stage, scores);
    if (masks) FW_EACH(s, Sets) FW_EACH(n, Keys / 8) FW_EACH(i, 4) {
      if (8 * n + i % 2 >= ends[s][i / 2] - first - lane % 4 * 2) scores[s][n][i] = -infinity<float>();
    }
    weigh(scores, scale);
    const T* values = &shared.stages[stage][(P::latent ? 0 : Keys) + lane % 16][16 * widths * slice + lane / 16 * 8];
    FW_EACH(n, Keys / 16) {
      u32 weights[Sets][4], v[4];
      FW_EACH(s, Sets) FW_EACH(i, 4) {
        weights[s][i] = narrow_pair<T>(scores[s][2 * n + i / 2][i % 2 * 2], scores[s][2 * n + i / 2][i % 2 * 2 + 1]);
      }
      FW_EACH(w, widths) {
        load_matrices<4, true>(v, values + 16 * n * pitch + 16 * w);
        FW_EACH(s, Sets) FW_EACH(h, 2) mma<T>(sums[s][2 * w + h], weights[s], {v[2 * h], v[2 * h + 1]});
      }
    }
  }

  // By the whole warp, for one of each lane's rows.
  FW_INLINE void finish(const P& p, int s, int r, bool exists, int token, int head, int split) {
    float weight = total[s][r];
    FW_EACH(i, 2) weight += shuffle_xor(weight, 1 << i);
    if (!exists) return;
    const auto write = [&](auto* to, float factor) {
      FW_EACH(w, 2 * widths) {
        const int column = 16 * widths * slice + 8 * w + lane % 4 * 2;
        const float pair[2] = {sums[s][w][2 * r] * factor, sums[s][w][2 * r + 1] * factor};
        if (column < P::width) store(to + column, pair);
      }
    };
    if (p.splits == 1) return write(p.result(token, head), inverse_of(weight));
    float* part = partial(p, token, head, split);
    write(part, 1.0f);
    if (slice == 0 && lane % 4 == 0) part[P::width] = top[s][r], part[P::width + 1] = weight;
  }
};

// A sequence's blocks begin at (its first row + Slack * its number) / rows. That leaves room for a ragged last block of
// each, so the host needs no lengths.
template <int Teams, int Sets, int Slices, int Keys, int Stages, int Slack, class P>
FW_INLINE void paged_tiled(const P& p) {
  using Tiles = PagedTiles<Teams, Sets, Slices, Keys, Stages, P>;
  launch_dependents();
  wait_for_previous_kernel();

  // Later rows have more keys, so they go first.
  const u32 block = gridDim.x - 1 - blockIdx.x, splits = p.splits;
  const int head = block % P::heads, split = block / P::heads % splits, tile = block / P::heads / splits;
  const auto first_tile = [&](int sequence) {
    return int((i64(p.start(sequence)) * P::group + i64(sequence) * Slack) / Tiles::rows);
  };
  const int sequence = find_sequence(p, [&](int other) { return first_tile(other) <= tile; });
  const int start = p.start(sequence), first_row = (tile - first_tile(sequence)) * Tiles::rows;
  const int last_row = (p.start(sequence + 1) - start) * P::group - 1;
  if (first_row < 0 || first_row > last_row) return;
  // Rows past the last repeat it.
  const auto token_of = [&](int row) { return start + minimum(row, last_row) / P::group; };
  const auto head_of = [&](int row) { return head * P::group + row % P::group; };

  const int warp = threadIdx.x / 32;
  Tiles own{*dynamic_shared<typename Tiles::Shared>(), int(threadIdx.x % 32), warp / Slices, warp % Slices};
  for (int row = threadIdx.x / 8; row < Tiles::rows; row += Tiles::rows_a_pass) {
    const int token = token_of(first_row + row), query_head = head_of(first_row + row);
    Tiles::copy_row(own.shared.queries[row], true, [&](int column) { return p.query(token, query_head, column); });
  }

  const int keys = p.visible(sequence, token_of(first_row + Tiles::rows - 1));
  const int share = (keys + Keys * splits - 1) / (Keys * splits) * Keys;
  const int begin = split * share, end = minimum(begin + share, keys);
  // Each tile's pages are loaded a step before it is fetched, and nothing waits for them until then.
  typename P::Page pages[Tiles::passes];
  const auto look_up = [&](int first) {
    FW_EACH(i, Tiles::passes) {
      const int key = first + i * Tiles::rows_a_pass + threadIdx.x / 8;
      pages[i] = -1;
      if (key < end) pages[i] = *p.entry(sequence, key);
    }
  };
  const auto fetch = [&](int stage, int first) {
    if (first < end) FW_EACH(i, Tiles::passes) {
      const int row = i * Tiles::rows_a_pass + threadIdx.x / 8, found = p.checked(pages[i]), page = maximum(found, 0);
      const bool valid = found >= 0;
      const auto *key = p.cached_k(page, first + row, head), *value = p.value(page, first + row, head);
      Tiles::copy_row(own.shared.stages[stage][row], valid, [&](int column) { return key + column; });
      if constexpr (!P::latent) {
        Tiles::copy_row(own.shared.stages[stage][Keys + row], valid, [&](int column) { return value + column; });
      }
    }
    copy_async_commit();
    look_up(first + Keys);
  };
  look_up(begin);
#pragma unroll 1
  for (int stage = 0; stage < Stages - 1; ++stage) fetch(stage, begin + stage * Keys);

  const int team_row = first_row + 16 * Sets * own.team;
  FW_EACH(s, Sets) FW_EACH(r, 2) {
    own.ends[s][r] = p.visible(sequence, token_of(team_row + 16 * s + 8 * r + own.lane / 4));
    own.top[s][r] = -infinity<float>();
  }
  const int unmasked = p.visible(sequence, token_of(team_row));
  const int needed = team_row > last_row ? 0 : p.visible(sequence, token_of(team_row + 16 * Sets - 1));
  const float scale = float(p.scale) * LOG2_E;
  for (int first = begin, stage = 0; first < end; first += Keys, stage = stage + 1 < Stages ? stage + 1 : 0) {
    copy_async_wait<Stages - 2>();
    __syncthreads();
    fetch(stage ? stage - 1 : Stages - 1, first + (Stages - 1) * Keys);
    if (Slices > 1 || first < needed) own.step(stage, first, first + Keys > unmasked, scale);
  }
  copy_async_wait<0>();

  FW_EACH(s, Sets) FW_EACH(r, 2) {
    const int row = team_row + 16 * s + 8 * r + own.lane / 4;
    own.finish(p, s, r, row <= last_row, token_of(row), head_of(row), split);
  }
}

}  // namespace fw

#endif

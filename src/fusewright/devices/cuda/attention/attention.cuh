// Attention for few queries. A cluster takes up to Rows of the queries that share a key head, and its warps take turns
// at tiles of keys. Each warp then sends each block a share of its partial results, which that block sums in order.
#ifndef FW_ATTENTION_CUH
#define FW_ATTENTION_CUH

#include "attention_tile.cuh"
#include "softmax.cuh"

namespace fw {

// Positions among an attention kernel's axes.
constexpr int ROW_AXIS = 2, QUERY_AXIS = 3, KEY_AXIS = 5;
// What one prefetch brings in.
constexpr int PREFETCH_BYTES = 64;

// exp(score - top), where a top of minus infinity means that there are no keys yet.
FW_INLINE float weight(float score, float top) {
  return fast_exp2((score - shift_for(top)) * LOG2_E);
}

FW_INLINE float as_bias(bool kept) { return kept ? 0.0f : -infinity<float>(); }
template <class T> FW_INLINE float as_bias(T bias) { return float(widen(bias)); }

// One warp's softmax over the keys that it has seen, for R sets of eight queries. It takes Tiles tiles at a step.
template <class Body, int R, int Tiles> struct RunningAttention {
  using T = typename Body::Element;
  using Index = typename Body::Index;
  using Tile = Choose<is_half<T>, TensorTile<Body, R>, ScalarTile<Body, R>>;
  struct Mask { typename Body::Mask of[Tiles][R][4]; };

  const Body& body;
  typename Body::Point rows[R];
  Index ends[R];  // of the keys that each query can see
  typename Tile::Queries queries;
  float top[R], total[R] = {}, results[R][Tile::widths][4][4] = {};

  FW_INLINE Mask load_mask(Index first) const {
    Mask mask{};
    if constexpr (Body::masked) {
      FW_EACH(u, Tiles) FW_EACH(r, R) FW_EACH(j, 4) {
        const Index key = first + u * TILE_KEYS + threadIdx.x % 4 * 4 + j;
        mask.of[u][r][j] = load_one(body.mask(rows[r], key), key < ends[r]);
      }
    }
    return mask;
  }

  // Into L2, while the previous kernel runs. The mask is not known yet, but a cache fills from its start.
  FW_INLINE void prefetch(Index first) const {
    constexpr int gap = PREFETCH_BYTES / sizeof(T);
    const int lane = threadIdx.x % 32;
    FW_EACH(u, Tiles) {
      const Index key = first + u * TILE_KEYS + lane / 2;
      if (key < body.keys()) {
        FW_EACH(c, (Body::depth + gap - 1) / gap) if (lane % 2 == 0) prefetch_l2(body.key(rows[0], key) + gap * c);
        FW_EACH(c, (Body::width + gap - 1) / gap) if (lane % 2 == 1) prefetch_l2(body.value(rows[0], key) + gap * c);
      }
    }
  }

  // A Fresh step is the first.
  template <bool Fresh> FW_INLINE void step(Index first, const Mask& mask) {
    const int t = threadIdx.x % 4;
    float bias[Tiles][R][4], scores[Tiles][R][4];
    LiveKeys live[Tiles];
    bool any_live = false;
    FW_EACH(u, Tiles) {
      FW_EACH(j, 4) {
        bool wanted = false;
        FW_EACH(r, R) {
          const bool visible = first + u * TILE_KEYS + 4 * t + j < ends[r];
          bias[u][r][j] = !visible ? -infinity<float>() : Body::masked ? as_bias(mask.of[u][r][j]) : 0.0f;
          wanted |= bias[u][r][j] != -infinity<float>();
        }
        live[u].votes[j] = ballot(wanted);
      }
      any_live |= live[u].any();
    }
    if (!any_live) return;

    Tile tiles[Tiles];
    auto at = rows[0];
    FW_EACH(u, Tiles) {
      at.c[KEY_AXIS] = first + u * TILE_KEYS;
      tiles[u].load(body, at, live[u]);
    }
    __syncwarp();  // keeps the loads of the values ahead of the first product
    FW_EACH(u, Tiles) tiles[u].score(queries, scores[u]);
    FW_EACH(r, R) {
      float highest = top[r];
      FW_EACH(u, Tiles) FW_EACH(j, 4) {
        float& score = scores[u][r][j];
        score = bias[u][r][j] == -infinity<float>() ? bias[u][r][j] : ::fmaf(score, Body::scale(), bias[u][r][j]);
        highest = ::fmaxf(highest, score);
      }
      FW_EACH(i, 2) highest = ::fmaxf(highest, shuffle_xor(highest, 1 << i));
      if constexpr (!Fresh) {
        const float fade = weight(top[r], highest), fades[2] = {shuffle(fade, 8 * t), shuffle(fade, 8 * t + 4)};
        total[r] *= fade;
        FW_EACH(c, Tile::widths) FW_EACH(w, 4) FW_EACH(i, 4) results[r][c][w][i] *= fades[i % 2];
      }
      top[r] = highest;
      FW_EACH(u, Tiles) FW_EACH(j, 4) total[r] += scores[u][r][j] = weight(scores[u][r][j], highest);
    }
    FW_EACH(u, Tiles) tiles[u].weigh(scores[u], results);
  }
};

// A block's share of every warp's partial results, in quads of neighbouring columns.
template <int Rows, int Warps, int Blocks, int Widths> struct Partials {
  static constexpr int parts = Warps * Blocks, quads = 16 * Widths / Blocks;

  // The padding spreads the parts over the banks.
  Pack<float, 4> sums[parts][Rows * quads + 1];
  Pack<float, 2> softmax[Rows][parts];  // the top score and the total weight
  Mailbox mailbox;

  FW_INLINE void open() {
    if constexpr (Blocks > 1) {
      if (threadIdx.x == 0) mailbox.open();
      cluster_arrive_relaxed();
      cluster_wait();
    }
  }

  template <int N> FW_INLINE void send(Pack<float, N>* to, int rank, const float (&x)[N]) {
    if constexpr (Blocks > 1) mailbox.send(to, rank, pack<float>(x));
    else *to = pack<float>(x);
  }

  template <class Running> FW_INLINE void exchange(const Running& own, int part) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    FW_EACH(r, (Rows + 7) / 8) {
      float total = own.total[r];
      FW_EACH(i, 2) total += shuffle_xor(total, 1 << i);
      FW_EACH(i, (Blocks + 3) / 4) {
        if (8 * r + g < Rows && 4 * i + t < Blocks) send(&softmax[8 * r + g][part], 4 * i + t, {own.top[r], total});
      }
      FW_EACH(i, Rows > 1 ? 2 : 1) {
        const int row = 8 * r + 2 * t + i;
        if (row < Rows) FW_EACH(c, Widths) FW_EACH(h, 2) {
          const int quad = 16 * c + 2 * g + h;
          const float *low = own.results[r][c][2 * h], *high = own.results[r][c][2 * h + 1];
          send(&sums[part][row * quads + quad % quads], quad / quads, {low[i], low[i + 2], high[i], high[i + 2]});
        }
      }
    }
    if constexpr (Blocks > 1) mailbox.receive(Rows * parts * (quads * sizeof(sums[0][0]) + sizeof(softmax[0][0])));
    else __syncthreads();
  }

  // The most lanes that can share the sum for one quad.
  static constexpr int team_size() {
    int size = 1;
    while (2 * size <= 32 && 2 * size <= parts && 2 * size * Rows * quads <= 32 * Warps) size *= 2;
    return size;
  }

  template <class Store> FW_INLINE void combine(int rank, Store store) const {
    constexpr int team = team_size(), teams = 32 * Warps / team, count = Rows * quads;
    const int member = threadIdx.x % team;
#pragma unroll 2
    for (int first = 0; first < count; first += teams) {
      const int own = first + threadIdx.x / team, item = own < count ? own : 0, row = item / quads;
      float top = -infinity<float>(), total = 0.0f, sum[4] = {};
      FW_EACH(i, parts / team) top = ::fmaxf(top, softmax[row][i * team + member].v[0]);
      for (int distance = 1; distance < team; distance *= 2) top = ::fmaxf(top, shuffle_xor(top, distance));
      FW_EACH(i, parts / team) {
        const auto scale = softmax[row][i * team + member];
        const auto x = sums[i * team + member][item];
        const float factor = weight(scale.v[0], top);
        total = ::fmaf(scale.v[1], factor, total);
        FW_EACH(l, 4) sum[l] = ::fmaf(x.v[l], factor, sum[l]);
      }
      for (int distance = 1; distance < team; distance *= 2) {
        total += shuffle_xor(total, distance);
        FW_EACH(l, 4) sum[l] += shuffle_xor(sum[l], distance);
      }
      if (member == 0 && own < count) store(row, 4 * (rank * quads + item % quads), sum, top, total);
    }
  }
};

// Unless it Loops, one step for each warp covers the keys. If Split, several clusters share them, and the sums go to
// scratch.
template <int Rows, int Warps, int Blocks, int Tiles, bool Loops, bool Split, class Body>
FW_INLINE void attention(const Body& body, u32 block) {
  using T = typename Body::Element;
  using Index = typename Body::Index;
  constexpr int R = (Rows + 7) / 8, step_keys = Tiles * TILE_KEYS;
  using Running = RunningAttention<Body, R, Tiles>;
  __shared__ Partials<Rows, Warps, Blocks, Running::Tile::widths> partials;
  launch_dependents();

  // Neighbouring tiles go to different blocks, so that a cache that is partly full keeps all of them busy.
  const int lane = threadIdx.x % 32, rank = Blocks > 1 ? cluster_rank() : 0, part = threadIdx.x / 32 * Blocks + rank;
  typename Body::Point at{};
  const Index splits = Split ? body.splits() : 1, cluster = block / Blocks / splits, split = block / Blocks % splits;
  body.place_block(at, cluster);
  const Index first_row = at.c[ROW_AXIS] * Rows;
  Index first = (split * Warps * Blocks + part) * step_keys;
  Running own{body};
  const T* queries[R];
  FW_EACH(r, R) {
    // Lanes past the last query repeat it.
    own.rows[r] = at;
    body.place_row(own.rows[r], minimum<Index>(first_row + minimum(8 * r + lane / 4, Rows - 1), body.rows() - 1));
    own.ends[r] = Body::causal ? minimum<Index>(own.rows[r].c[QUERY_AXIS] + 1, body.keys()) : body.keys();
    own.top[r] = -infinity<float>();
    queries[r] = body.query(own.rows[r]);
  }
  own.prefetch(first);
  partials.open();

  wait_for_previous_kernel();
  auto mask = own.load_mask(first);
  own.queries.load(queries);
  if constexpr (Loops) {
    while (first < body.keys()) {
      const Index next = first + splits * Warps * Blocks * step_keys;
      const auto next_mask = own.load_mask(next);
      own.template step<false>(first, mask);
      first = next, mask = next_mask;
    }
  } else {
    own.template step<true>(first, mask);
  }

  partials.exchange(own, part);
  partials.combine(rank, [&](int row, int column, float (&sum)[4], float top, float total) {
    if (first_row + row >= body.rows() || column >= Body::width) return;
    if constexpr (Split) {
      float* to = partial_of(body, cluster / body.tiles(), first_row + row, split);
      store(to + column, {sum[0], sum[1]}), store(to + column + 2, {sum[2], sum[3]});
      if (column == 0) store(to + Body::width, {as_power(top), total});
    } else {
      const float inverse = total == 0.0f ? 0.0f : fast_reciprocal(total);
      FW_EACH(l, 4) sum[l] *= inverse;
      body.place_row(at, first_row + row);
      store(body.result(at) + column, sum);
    }
  });
}

}  // namespace fw

#endif

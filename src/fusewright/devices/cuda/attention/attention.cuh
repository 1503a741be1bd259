// Attention for few queries. A cluster takes up to Rows of the queries that share a key head, and its warps take turns
// at tiles of keys. Each warp then sends each block a share of its partial results, which that block sums in order.
#ifndef FW_ATTENTION_CUH
#define FW_ATTENTION_CUH

#include "attention_tile.cuh"
#include "softmax.cuh"

namespace fw {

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
  // What a step must know before it can load its keys.
  struct Ahead {
    typename Body::Mask mask[Tiles][R][4];
    typename Body::Page pages[Tiles];
  };

  const Body& body;
  typename Body::Point rows[R];
  Span spans[R];
  typename Tile::Queries queries;
  float top[R], total[R] = {}, results[R][Tile::widths][4][4] = {};

  FW_INLINE bool sees(int r, Index key) const { return key < spans[r].end && (!Body::has_begin || key >= spans[r].begin); }

  // By the whole warp: from the first tile to the last key that any of its queries sees.
  FW_INLINE Span tiles() const {
    Span all = spans[0];
    if constexpr (!Body::paged && (Body::has_begin || Body::has_end)) {
      all = hull({minimum(spans[0].begin, spans[R - 1].begin), maximum(spans[0].end, spans[R - 1].end)});
    }
    return {Body::has_begin ? all.begin / TILE_KEYS * TILE_KEYS : 0, all.end};
  }

  FW_INLINE void load_pages(Ahead& ahead, Index first) const {
    if constexpr (Body::paged) FW_EACH(u, Tiles) {
      const Index key = first + u * TILE_KEYS + TileKeys<Body>::key_for_page();
      ahead.pages[u] = body.page(rows[0], minimum<Index>(key, body.keys() - 1));
    }
  }

  FW_INLINE void load_mask(Ahead& ahead, Index first) const {
    if constexpr (Body::masked) FW_EACH(u, Tiles) FW_EACH(r, R) FW_EACH(j, 4) {
      const Index key = first + u * TILE_KEYS + threadIdx.x % 4 * 4 + j;
      ahead.mask[u][r][j] = body.template mask<1>(body.row(rows[r]), key, key < spans[r].end).v[0];
    }
  }

  // Finds the rows' spans, and over a paged cache their sequence and the pages of the tiles `offset` keys on from the
  // first. What `rows` and `spans` held before serves as a guess. If that is right, all takes one trip to memory.
  FW_INLINE void look(Ahead& ahead, Index offset) {
    if constexpr (Body::paged) {
      const int token = rows[0].c[QUERY_AXIS], guess = tiles().begin;
      const auto find_span = [&](int sequence) {
        FW_EACH(r, R) rows[r].c[BATCH_AXIS] = sequence;
        const int start = body.start(sequence), end = body.start(sequence + 1);
        const Span span = body.span(rows[0]);
        const bool owns = start <= token && token < end;
        FW_EACH(r, R) spans[r] = owns ? span : Span{0, 0};
        return owns;
      };
      load_pages(ahead, guess + offset);
      // Before the previous kernel has ended, lanes may read different values. They must still take the same path.
      const bool moves = any(!find_span(rows[0].c[BATCH_AXIS]));
      if (moves) find_span(last_reached(body.sequences(), [&](int other) { return body.start(other) <= token; }));
      if (moves || tiles().begin != guess) load_pages(ahead, tiles().begin + offset);
    } else {
      FW_EACH(r, R) spans[r] = body.span(rows[r]);
    }
  }

  FW_INLINE TileKeys<Body> keys_of(const Ahead& ahead, Index first, int u) const {
    TileKeys<Body> keys{&body, rows[0], body.checked(ahead.pages[u])};
    keys.at.c[KEY_AXIS] = first + u * TILE_KEYS;
    return keys;
  }

  // Into L2, while the previous kernel runs. The mask is not known yet, but a cache fills from its start.
  FW_INLINE void prefetch(const Ahead& ahead, Index first, int end) const {
    constexpr int gap = PREFETCH_BYTES / sizeof(T);
    const int lane = threadIdx.x % 32;
    FW_EACH(u, Tiles) {
      const auto keys = keys_of(ahead, first, u);
      const auto key = keys.key(lane / 2), value = keys.value(lane / 2);
      if (key.exists && first + u * TILE_KEYS + lane / 2 < end) {
        FW_EACH(c, (Body::depth + gap - 1) / gap) if (lane % 2 == 0) prefetch_l2(key.data + gap * c);
        FW_EACH(c, (Body::width + gap - 1) / gap) if (lane % 2 == 1) prefetch_l2(value.data + gap * c);
      }
    }
  }

  // A Fresh step is the first.
  template <bool Fresh> FW_INLINE void step(Index first, const Ahead& ahead) {
    const int t = threadIdx.x % 4;
    float bias[Tiles][R][4], scores[Tiles][R][4];
    LiveKeys live[Tiles];
    bool any_live = false;
    FW_EACH(u, Tiles) {
      FW_EACH(j, 4) {
        bool wanted = false;
        FW_EACH(r, R) {
          const bool visible = sees(r, first + u * TILE_KEYS + 4 * t + j);
          bias[u][r][j] = !visible ? -infinity<float>() : Body::masked ? as_bias(ahead.mask[u][r][j]) : 0.0f;
          wanted |= bias[u][r][j] != -infinity<float>();
        }
        live[u].votes[j] = ballot(wanted);
      }
      any_live |= live[u].any();
    }
    if (!any_live) return;

    Tile tiles[Tiles];
    FW_EACH(u, Tiles) tiles[u].load(keys_of(ahead, first, u), live[u]);
    __syncwarp();  // keeps the loads of the values ahead of the first product
    FW_EACH(u, Tiles) tiles[u].score(queries, scores[u]);
    FW_EACH(r, R) {
      float highest = top[r];
      FW_EACH(u, Tiles) FW_EACH(j, 4) {
        float& score = scores[u][r][j];
        if constexpr (Body::rescored) {
          float x[1] = {score * Body::scale()};
          body.rescore(body.row(rows[r]), first + u * TILE_KEYS + 4 * t + j, x);
          score = x[0];
        }
        const float scale = Body::rescored ? 1.0f : Body::scale();
        score = bias[u][r][j] == -infinity<float>() ? bias[u][r][j] : ::fmaf(score, scale, bias[u][r][j]);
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

// A block's share of every warp's partial results, in quads of neighbouring columns. spread.py computes its size.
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
  auto& partials = *dynamic_shared<Partials<Rows, Warps, Blocks, Running::Tile::widths>>();
  launch_dependents();

  // Neighbouring tiles go to different blocks, so that a cache that is partly full keeps all of them busy.
  const int lane = threadIdx.x % 32, rank = Blocks > 1 ? cluster_rank() : 0, part = threadIdx.x / 32 * Blocks + rank;
  typename Body::Point at{};
  const Index splits = Split ? body.splits() : 1, cluster = block / Blocks / splits, split = block / Blocks % splits;
  body.place_block(at, cluster);
  const Index first_row = at.c[GROUP_AXIS] * Rows, offset = (split * Warps * Blocks + part) * step_keys;
  // In a decode step, each sequence has one token.
  if constexpr (Body::paged) at.c[BATCH_AXIS] = minimum<Index>(at.c[QUERY_AXIS], body.sequences() - 1);
  Running own{body};
  const T* queries[R];
  FW_EACH(r, R) {
    // Lanes past the last query repeat it.
    own.rows[r] = at;
    body.place_row(own.rows[r], minimum<Index>(first_row + minimum(8 * r + lane / 4, Rows - 1), body.rows() - 1));
    own.spans[r] = {0, int(body.keys())};
    own.top[r] = -infinity<float>();
    queries[r] = body.query(own.rows[r]);
  }
  // An earlier kernel may yet change a paged cache's lengths and table. Until it has ended, they only steer the prefetch.
  typename Running::Ahead ahead{};
  if constexpr (Body::settled || Body::paged) own.look(ahead, offset);
  Span keys = own.tiles();
  own.prefetch(ahead, keys.begin + offset, keys.end);
  partials.open();

  wait_for_previous_kernel();
  if constexpr (!Body::settled) {
    own.queries.load(queries);
    own.look(ahead, offset);
    keys = own.tiles();
  }
  Index first = keys.begin + offset;
  own.load_mask(ahead, first);
  if constexpr (Body::settled) own.queries.load(queries);
  if constexpr (Loops) {
    while (first < keys.end) {
      const Index next = first + splits * Warps * Blocks * step_keys;
      typename Running::Ahead later{};
      own.load_pages(later, next), own.load_mask(later, next);
      own.template step<false>(first, ahead);
      first = next, ahead = later;
    }
  } else {
    own.template step<true>(first, ahead);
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
      body.finish(at, column, sum, top + ::logf(total));
    }
  });
}

}  // namespace fw

#endif

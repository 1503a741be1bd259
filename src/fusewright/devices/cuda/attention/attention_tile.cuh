// The two products of attention, for one warp: up to 16 queries against tiles of 16 keys.
//
// With g = lane / 4 and t = lane % 4, a lane has the scores of query 8r + g for keys 4t to 4t + 3, and the results of
// queries 8r + 2t and 8r + 2t + 1 in the columns 64c + 8g to 64c + 8g + 7. A sum may take its terms in any order, so
// these places are chosen such that 16-byte loads from global memory are already operands of the tensor cores.
#ifndef FW_ATTENTION_TILE_CUH
#define FW_ATTENTION_TILE_CUH

#include "body.cuh"

namespace fw {

constexpr int TILE_KEYS = 16;

// The keys of a tile that some query attends to. No other key is read, so it may hold anything.
struct LiveKeys {
  u32 votes[4];

  FW_INLINE bool has(int t, int j) const { return votes[j] & 0x11111111u << t; }
  FW_INLINE bool any() const { return votes[0] | votes[1] | votes[2] | votes[3]; }
};

// Where the keys of a tile lie. `at` is the first. Of a paged cache, lane l knows the page of key l % 16, or -1 if the
// cache has no such page. Such a key and its value read as zeros.
template <class Body> struct TileKeys {
  struct Row {
    const typename Body::Element* data;
    bool exists;
  };

  const Body* body;
  typename Body::Point at;
  int page;

  static FW_INLINE int key_for_page() { return Body::page_size % TILE_KEYS ? threadIdx.x % TILE_KEYS : 0; }
  // The whole warp calls these together.
  FW_INLINE int page_of(int j) const { return Body::page_size % TILE_KEYS ? shuffle(page, j) : page; }
  FW_INLINE Row key(int j) const { const int own = page_of(j); return {body->key(at, j, 0, own), own >= 0}; }
  FW_INLINE Row value(int j) const { const int own = page_of(j); return {body->value(at, j, 0, own), own >= 0}; }
};

template <bool Aligned, int N, class T> FW_INLINE Pack<T, N> load_run(const T* from, bool mask) {
  if constexpr (Aligned) return load<N>(from, mask);
  Pack<T, N> loaded;
  FW_EACH(i, N) loaded.v[i] = load_one(from + i, mask);
  return loaded;
}

// For 16-bit floats.
template <class Body, int R> struct TensorTile {
  using T = typename Body::Element;
  static constexpr int depths = (Body::depth + 31) / 32, widths = (Body::width + 63) / 64;

  struct Queries {
    Pack<T, 8> q[R][depths];

    FW_INLINE void load(const T* const (&rows)[R]) {
      const int d = threadIdx.x % 4 * 8;
      FW_EACH(r, R) FW_EACH(c, depths) {
        q[r][c] = load_run<Body::aligned, 8>(rows[r] + d + 32 * c, d + 32 * c < Body::depth);
      }
    }
  };

  Pack<T, 8> k[2][depths], v[4][widths];

  FW_INLINE void load(const TileKeys<Body>& keys, const LiveKeys& live) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    FW_EACH(n, 2) {
      const auto key = keys.key(g / 2 * 4 + 2 * n + g % 2);
      const T* row = key.data + 8 * t;
      const bool wanted = key.exists && (g % 2 ? live.has(g / 2, 2 * n + 1) : live.has(g / 2, 2 * n));
      FW_EACH(c, depths) k[n][c] = load_run<Body::aligned, 8>(row + 32 * c, wanted && 8 * t + 32 * c < Body::depth);
    }
    FW_EACH(j, 4) {
      const auto value = keys.value(4 * t + j);
      const T* row = value.data + 8 * g;
      const bool wanted = value.exists && live.has(t, j);
      FW_EACH(c, widths) v[j][c] = load_run<Body::aligned, 8>(row + 64 * c, wanted && 8 * g + 64 * c < Body::width);
    }
  }

  FW_INLINE void score(const Queries& queries, float (&scores)[R][4]) const {
    float sums[2][2][4] = {};
    FW_EACH(c, depths) FW_EACH(h, 2) FW_EACH(n, 2) {
      const u32 *low = queries.q[0][c].words + 2 * h, *high = queries.q[R - 1][c].words + 2 * h;
      mma<T>(sums[h][n], {low[0], high[0], low[1], high[1]}, {k[n][c].words[2 * h], k[n][c].words[2 * h + 1]});
    }
    FW_EACH(r, R) FW_EACH(j, 4) scores[r][j] = sums[0][j / 2][2 * r + j % 2] + sums[1][j / 2][2 * r + j % 2];
  }

  // The values are the left operand, so that eight queries fill the product.
  FW_INLINE void weigh(const float (&weights)[R][4], float (&results)[R][widths][4][4]) const {
    FW_EACH(c, widths) FW_EACH(w, 4) {
      u32 values[4];
      FW_EACH(i, 4) values[i] = __byte_perm(v[i & 2][c].words[w], v[i | 1][c].words[w], i % 2 ? 0x7632 : 0x5410);
      FW_EACH(r, R) {
        const float* p = weights[r];
        mma<T>(results[r][c][w], values, {narrow_pair<T>(p[0], p[1]), narrow_pair<T>(p[2], p[3])});
      }
    }
  }
};

// For float32, which the tensor cores would round. Each lane computes its own elements, and reads through the L1 cache.
template <class Body, int R> struct ScalarTile {
  static_assert(R == 1);
  static constexpr int widths = (Body::width + 63) / 64;

  struct Queries {
    const float* row;

    FW_INLINE void load(const float* const (&rows)[1]) { row = rows[0]; }
  };

  TileKeys<Body> keys;
  LiveKeys live;

  FW_INLINE void load(const TileKeys<Body>& where, const LiveKeys& wanted) { *this = {where, wanted}; }

  FW_INLINE void score(const Queries& queries, float (&scores)[1][4]) const {
    const int t = threadIdx.x % 4;
    float sums[4][4] = {};
    typename TileKeys<Body>::Row rows[4];
    FW_EACH(j, 4) rows[j] = keys.key(4 * t + j);
#pragma unroll 4
    for (int d = 0; d < Body::depth; d += 4) {
      const auto q = load_run<Body::aligned, 4>(queries.row + d, true);
      FW_EACH(j, 4) {
        const auto k = load_run<Body::aligned, 4>(rows[j].data + d, rows[j].exists && live.has(t, j));
        FW_EACH(i, 4) sums[j][i] = ::fmaf(q.v[i], k.v[i], sums[j][i]);
      }
    }
    FW_EACH(j, 4) scores[0][j] = (sums[j][0] + sums[j][1]) + (sums[j][2] + sums[j][3]);
  }

  FW_INLINE void weigh(const float (&weights)[1][4], float (&results)[1][widths][4][4]) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      FW_EACH(j, 4) {
        const float p[2] = {shuffle(weights[0][j], 8 * t + owner), shuffle(weights[0][j], 8 * t + 4 + owner)};
        const auto value = keys.value(4 * owner + j);
        const float* row = value.data + 8 * g;
        const bool wanted = value.exists && live.has(owner, j);
        FW_EACH(c, widths) {
          const auto v = load_run<Body::aligned, 8>(row + 64 * c, wanted && 8 * g + 64 * c < Body::width);
          FW_EACH(w, 4) FW_EACH(i, 4) results[0][c][w][i] = ::fmaf(p[i % 2], v.v[2 * w + i / 2], results[0][c][w][i]);
        }
      }
    }
  }
};

}  // namespace fw

#endif

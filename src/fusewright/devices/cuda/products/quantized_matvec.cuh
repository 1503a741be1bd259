// A quantized matrix times a vector. It uses the tensor cores, which spare each weight its conversion to float32 and
// its multiplication.
#ifndef FW_QUANTIZED_MATVEC_CUH
#define FW_QUANTIZED_MATVEC_CUH

#include "codes.cuh"
#include "matvec.cuh"

namespace fw {

// A block takes up to Strips strips of 16 columns, one after the other, and its warps share out K. In one step, each
// four lanes read 64 bytes of two columns. A turn is Steps steps, and the next turn's codes are on their way meanwhile.
// A sum does not care for the order of its terms, so each lane multiplies the codes that it happens to hold, and the
// vector waits in shared memory in the matching order.
template <int Warps, int Strips, int Steps, int Chunks, bool Holds, class Body>
FW_INLINE void quantized_matvec(const Body& body, u32 block, bool held_back = false) {
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  using T = typename Body::Element;
  using Decoder = typename Body::Decoder;
  using Piece = Pack<u32, 4>;
  constexpr int axis = Body::column_axis, products = Body::products, pairs = Decoder::pairs;
  constexpr int own = 4 * Decoder::fields, span = 4 * own, reach = Warps * Steps * span, pieces = own / 8;
  // If a step lies in one group, the four lanes get the same sum, and each scales that of another step. Otherwise each
  // lane's part of the vector has a column of the product to itself, so that the lane gets just its own sum.
  constexpr bool together = Decoder::run >= span;
  static_assert(Steps <= 4 && Strips <= 2 * Warps);
  const int lane = threadIdx.x % 32, warp = shuffle(int(threadIdx.x / 32), 0), g = lane / 4, t = lane % 4;
  const int depth = body.depth(), start = warp * Steps * span, padded = (depth + span - 1) / span * span;

  VectorShare<32 * Warps, Chunks, Holds, Body> vector{body};
  body.place_tile(vector.tile, block);
  vector.tile.c[axis] *= 16 * body.strips();
  const int width = min(16 * body.strips(), body.columns() - vector.tile.c[axis]);
  const auto column = [&](int number) {  // those past the end repeat the last one
    Point at = vector.tile;
    at.c[axis] += min(number, width - 1);
    return at;
  };
  struct Turn { int top, first; };  // its strip's first column, and its start along K
  const auto after = [&](Turn turn) {
    return turn.first + reach < depth ? Turn{turn.top, turn.first + reach} : Turn{turn.top + 16, start};
  };

  GroupFactors<Body>{}.prefetch(body, width, column);
  if (held_back && Body::gathers) wait_for_previous_kernel();
  // If an earlier kernel chooses the matrix, all else is asked for first, so that it does not wait behind the index.
  constexpr bool chosen = Body::gathers && !Body::constant, prepared = chosen && Body::constant_tables;
  Decoder decoders[products];
  if constexpr (prepared) FW_EACH(p, products) decoders[p].prepare(body, p);
  if constexpr (chosen && Holds) vector.fetch(Early{});
  if constexpr (!Body::constant) wait_for_previous_kernel();
  if constexpr (chosen && Holds) vector.fetch(Late{});
  const Piece* matrices[products];
  FW_EACH(p, products) matrices[p] = body.codes(p, vector.tile);
  const auto address = [&](int p, int number, int k) {
    return matrices[p] + (min(number, width - 1) * body.pitch(p) + u32(k) / own);
  };
  Turn turn{start < depth ? 0 : width, start};
  if (held_back) {
    const int k = start + lane % 2 * span / 2;
    FW_EACH(s, Steps) FW_EACH(p, products) if (k + s * span < depth) prefetch_l2(address(p, lane / 2, k) + 4 * s);
    wait_for_previous_kernel();
  }
  launch_dependents();

  // Shared memory has zeros, for the lanes whose column of the product is not theirs, and then the vector. After that
  // each thread has slots of its own for one turn's codes, so it needs no barrier to read them.
  Piece* const nothing = dynamic_shared<Piece>();
  Piece* const staged = nothing + 16;
  const auto slot = [&](int s, int p, int h) {
    return staged + Body::vectors * padded / 8 + ((s * products + p) * 2 + h) * 32 * Warps + threadIdx.x;
  };
  GroupFactors<Body> factors[together ? 1 : Steps][2];
  const auto group_at = [&](Turn at, int s) { return at.first + (together ? t % Steps * span : s * span + t * own); };
  const auto fetch_codes = [&](Turn at) {
    FW_EACH(p, products) FW_EACH(h, 2) FW_EACH(s, Steps) {
      const bool valid = at.top < width && at.first + s * span + t * own < depth;
      copy_async16(slot(s, p, h), address(p, at.top + g + 8 * h, at.first + t * own) + 4 * s, valid);
    }
    copy_async_commit();
  };
  const auto fetch_factors = [&](Turn at, int s) {
    FW_EACH(h, 2) factors[s][h].fetch(body, column(at.top + g + 8 * h), group_at(at, s));
  };
  typename Body::Extra extra;

  if constexpr (Holds && !chosen) vector.fetch(Early{});
  fetch_codes(turn);
  FW_EACH(s, together ? 1 : Steps) fetch_factors(turn, s);
  if constexpr (!prepared) FW_EACH(p, products) decoders[p].prepare(body, p);
  if (threadIdx.x < width) body.fetch(Early{}, extra, column(threadIdx.x));
  const auto piece_at = [&](int v, u32 k) {
    return staged + (v * padded + k / span * span) / 8 + k % own / 8 * 4 + k % span / own;
  };
  if (!together && threadIdx.x < 16) nothing[threadIdx.x] = Piece{};
  if (const int k = depth + 8 * threadIdx.x; k < padded) FW_EACH(v, Body::vectors) *piece_at(v, k) = Piece{};
  wait_for_previous_kernel();
  if constexpr (Holds && !chosen) vector.fetch(Late{});
  if (threadIdx.x < width) body.fetch(Late{}, extra, column(threadIdx.x));

  vector.reduce();
  vector.each_pass([&](Index first) {
    vector.each_chunk(first, [&](int c, Index k, const Point& at) {
      float x[Body::vectors][8];
      body.vector(x, vector.held[c], vector.row, at);
      FW_EACH(v, Body::vectors) {
        Piece piece;
        FW_EACH(i, 4) {
          const float* word = x[v] + i / pairs * Decoder::fields;
          piece.words[i] = narrow_pair<T>(word[Decoder::element(i % pairs, 0)], word[Decoder::element(i % pairs, 1)]);
        }
        *piece_at(v, k) = piece;
      }
    });
  });
  __syncthreads();

  __shared__ float partial[products][Warps][16 * Strips];
  float sums[products][2] = {};
  const auto take_turn = [&](auto fp4) {
    const Turn next = after(turn);
    Piece words[Steps][products][2];
    copy_async_wait<0>();
    FW_EACH(s, Steps) FW_EACH(p, products) FW_EACH(h, 2) words[s][p][h] = *slot(s, p, h);
    fetch_codes(next);
    typename GroupFactors<Body>::Values current[2];
    FW_EACH(s, Steps) {
      if (s == 0 || !together) {
        FW_EACH(h, 2) current[h] = factors[s][h].values(body, column(turn.top + g + 8 * h), group_at(turn, s));
        fetch_factors(next, s);
      }
      if (s == 0 || turn.first + s * span < depth) {
        float step[products][4] = {}, zeros[products][2];
        FW_EACH(p, products) FW_EACH(h, 2) {
          zeros[p][h] = current[h].zeros[p];
          if constexpr (together && Decoder::has_zeros && Steps > 1) zeros[p][h] = shuffle(zeros[p][h], 4 * g + s);
        }
        FW_EACH(i, pieces) FW_EACH(p, products) {
          const Piece* own_vector = staged + u32(p % Body::vectors * padded + turn.first) / 8 + s * span / 8 + t;
          const Piece x = (together || g == 2 * t ? own_vector : nothing)[4 * i];
          FW_EACH(word, 4 / pairs) {
            u32 w[2][pairs];
            FW_EACH(h, 2) decoders[p].decode(w[h], words[s][p][h].words[i * 4 / pairs + word], zeros[p][h], fp4);
            FW_EACH(m, pairs / 2) {
              const u32* b = x.words + word * pairs + 2 * m;
              mma<T>(step[p], {w[0][2 * m], w[1][2 * m], w[0][2 * m + 1], w[1][2 * m + 1]}, {b[0], b[1]});
            }
          }
        }
        FW_EACH(p, products) FW_EACH(h, 2) {
          if (!together || t == s) sums[p][h] = fma(step[p][2 * h], current[h].scales[p], sums[p][h]);
        }
      }
    }
    if (next.top != turn.top) {
      FW_EACH(p, products) FW_EACH(h, 2) {
        if (!together || Steps > 1) sums[p][h] += shuffle_xor(sums[p][h], 1);
        if (!together || Steps > 2) sums[p][h] += shuffle_xor(sums[p][h], 2);
        if (t == 0) partial[p][warp][turn.top + g + 8 * h] = sums[p][h];
        sums[p][h] = 0;
      }
    }
    turn = next;
  };
  with_tables(decoders, [&](auto fp4) {
#pragma unroll 1
    while (turn.top < width) take_turn(fp4);
  });

  __syncthreads();
  if (threadIdx.x < width) {
    float totals[products] = {};
    FW_EACH(p, products) FW_EACH(w, Warps) totals[p] += w * Steps * span < depth ? partial[p][w][threadIdx.x] : 0;
    body.finish(totals, extra, column(threadIdx.x), vector.row);
  }
}

}  // namespace fw

#endif

// A quantized matrix times a vector. The codes go straight to registers, and from there to the tensor cores, which
// spare each weight its conversion to float32 and its multiplication.
#ifndef FW_QUANTIZED_MATVEC_CUH
#define FW_QUANTIZED_MATVEC_CUH

#include "codes.cuh"
#include "matvec.cuh"

namespace fw {

// A block takes 16 columns, and its warps share out K. In one step, each four lanes read 64 bytes of two columns, and a
// thread has Steps steps on their way. A sum does not care for the order of its terms, so each lane multiplies the
// codes that it happens to hold, and the vector waits in shared memory in the matching order.
template <int Warps, int Steps, int Chunks, bool Holds, class Body>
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
  constexpr bool together = Decoder::run >= span && !Decoder::has_zeros && Steps <= 4;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Index depth = body.depth(), start = warp * Steps * span, padded = (depth + span - 1) / span * span;

  VectorShare<32 * Warps, Chunks, Holds, Body> vector{body};
  body.place_tile(vector.tile, block);
  Point columns[2] = {vector.tile, vector.tile}, output = vector.tile;
  FW_EACH(h, 2) columns[h].c[axis] = min(vector.tile.c[axis] * 16 + g + 8 * h, body.columns() - 1);
  output.c[axis] = vector.tile.c[axis] * 16 + threadIdx.x;
  const bool finishes = threadIdx.x < 16 && output.c[axis] < body.columns();
  const auto address = [&](const Piece* line, Index k) { return line + u32(k) / own + t; };
  if (held_back && !Body::gathers) {
    FW_EACH(p, products) FW_EACH(h, 2) FW_EACH(s, Steps) {
      if (start + s * span + t * own < depth) prefetch_l2(address(body.codes(p, columns[h]), start + s * span));
    }
  }
  if (held_back) wait_for_previous_kernel();
  launch_dependents();
  if constexpr (!Body::constant) wait_for_previous_kernel();

  const Piece* lines[products][2];
  FW_EACH(p, products) FW_EACH(h, 2) lines[p][h] = address(body.codes(p, columns[h]), start);
  Piece words[Steps][products][2] = {};
  GroupFactors<Body> factors[together ? 1 : Steps][2];
  const auto group_at = [&](Index first, int s) { return first + (together ? t * span : s * span + t * own); };
  const auto fetch_codes = [&](Index first, int s) {
    if (first + s * span + t * own >= depth) return;  // older codes stay, and meet zeros
    FW_EACH(p, products) FW_EACH(h, 2) {
      words[s][p][h] = Body::constant ? load_streaming(lines[p][h] + 4 * s) : lines[p][h][4 * s];
    }
  };
  const auto fetch_factors = [&](Index first, int s) {
    FW_EACH(h, 2) factors[s][h].fetch(body, columns[h], group_at(first, s));
  };
  typename Body::Extra extra;
  Decoder decoders[products];

  if constexpr (Holds) vector.fetch(Early{});
  FW_EACH(s, Steps) fetch_codes(start, s);
  FW_EACH(s, together ? 1 : Steps) fetch_factors(start, s);
  FW_EACH(p, products) decoders[p].prepare(body, p);
  if (finishes) body.fetch(Early{}, extra, output);
  // Zeros come first in shared memory, for the lanes whose column of the product is not theirs.
  Piece* const nothing = dynamic_shared<Piece>();
  Piece* const staged = nothing + 16;
  const auto piece_at = [&](int v, Index k) {
    return staged + (v * padded + k / span * span) / 8 + k % own / 8 * 4 + k % span / own;
  };
  if (threadIdx.x < 16) nothing[threadIdx.x] = Piece{};
  if (const Index k = depth + 8 * threadIdx.x; k < padded) FW_EACH(v, Body::vectors) *piece_at(v, k) = Piece{};
  wait_for_previous_kernel();
  if constexpr (Holds) vector.fetch(Late{});
  if (finishes) body.fetch(Late{}, extra, output);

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

  float sums[products][2] = {};
#pragma unroll 1
  for (Index first = start; first < depth; first += reach) {
    FW_EACH(p, products) FW_EACH(h, 2) lines[p][h] += reach / own;
    typename GroupFactors<Body>::Values current[2];
    FW_EACH(s, Steps) {
      if (first + s * span >= depth) break;
      if (s == 0 || !together) {
        FW_EACH(h, 2) current[h] = factors[s][h].values(body, columns[h], group_at(first, s));
        if (first + reach < depth) fetch_factors(first + reach, s);
      }
      float step[products][4] = {};
      FW_EACH(i, pieces) FW_EACH(p, products) {
        const Piece* own_vector = staged + u32(p % Body::vectors * padded + first) / 8 + s * span / 8 + t;
        const Piece x = (together || g == 2 * t ? own_vector : nothing)[4 * i];
        FW_EACH(w, 4 / pairs) {
          u32 values[2][pairs];
          FW_EACH(h, 2) decoders[p].decode(values[h], words[s][p][h].words[i * 4 / pairs + w], current[h].zeros[p]);
          FW_EACH(m, pairs / 2) {
            const u32* b = x.words + w * pairs + 2 * m;
            mma<T>(step[p], {values[0][2 * m], values[1][2 * m], values[0][2 * m + 1], values[1][2 * m + 1]}, {b[0], b[1]});
          }
        }
      }
      fetch_codes(first + reach, s);
      if (!together || t == s) FW_EACH(p, products) FW_EACH(h, 2) sums[p][h] = fma(step[p][2 * h], current[h].scales[p], sums[p][h]);
    }
  }

  __shared__ float partial[products][Warps][16];
  FW_EACH(p, products) FW_EACH(h, 2) {
    sums[p][h] += shuffle_xor(sums[p][h], 1);
    sums[p][h] += shuffle_xor(sums[p][h], 2);
    if (t == 0) partial[p][warp][g + 8 * h] = sums[p][h];
  }
  __syncthreads();
  if (finishes) {
    float totals[products] = {};
    FW_EACH(p, products) FW_EACH(w, Warps) totals[p] += partial[p][w][threadIdx.x];
    body.finish(totals, extra, output, vector.row);
  }
}

}  // namespace fw

#endif

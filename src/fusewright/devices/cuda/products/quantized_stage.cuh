// How a warp of the template for few rows multiplies a stage whose right panel holds codes.
#ifndef FW_QUANTIZED_STAGE_CUH
#define FW_QUANTIZED_STAGE_CUH

#include "codes.cuh"

namespace fw {

// The warp has Length of K in each stage, and ColumnSteps times 16 columns. Each group is summed by itself and then
// scaled, which costs far less than scaling each weight.
template <int Length, int ColumnSteps, int RowSteps, class Body> struct QuantizedShare {
  using Index = typename Body::Index;
  using T = typename Body::Element;
  using Decoder = typename Body::Decoder;
  static constexpr int products = Body::products, lefts = Body::Left::count, pairs = Decoder::pairs;
  // Four lanes hold a word each of the codes of this much of K.
  static constexpr int unit = 4 * Decoder::fields;
  static constexpr int run = Decoder::run < Length ? Decoder::run : Length, runs = Length / run;
  static_assert(Length % (2 * unit) == 0);

  const Body& body;
  typename Body::Point columns[ColumnSteps][2];
  GroupFactors<Body> factors[runs][ColumnSteps][2];
  Decoder decoders[products];
  u32 left_start, right_start;  // where the lane first reads in the panels

  // The warp's part starts at `row`, `column` and `along` in a stage. In the first stage that is at `k` in the sum.
  template <class Stage, class Tile>
  FW_INLINE void begin(const Stage& stage, const Tile& tile, int row, int column, int along, Index k) {
    const u32 lane = threadIdx.x % 32;
    left_start = kept(stage.left.offset(row + lane / 4, along + lane % 4 * Decoder::fields));
    right_start = kept(stage.right.offset(column + lane % 16, along * Decoder::bits / 16 + lane / 16 * 8));
    FW_EACH(n, ColumnSteps) FW_EACH(h, 2) {
      columns[n][h] = tile.at;
      const Index own = tile.column + column + 16 * n + 8 * h + lane / 4;
      body.place_line(typename Body::Right{}, columns[n][h], kept(min(own, body.columns() - 1)));
      FW_EACH(r, runs) factors[r][n][h].fetch(body, columns[n][h], k + r * run);
    }
    FW_EACH(p, products) decoders[p].prepare(body, p);
  }

  // The warp's part of this stage starts at `k` in the sum, and its part of the next stage at `next`.
  template <class Stage>
  FW_INLINE void multiply(float (&sums)[products][ColumnSteps][RowSteps][4], const Stage& stage, Index k, Index next) {
    u32 words[products][ColumnSteps][4];
    FW_EACH(r, runs) {
      typename GroupFactors<Body>::Values current[ColumnSteps][2];
      FW_EACH(n, ColumnSteps) FW_EACH(h, 2) {
        current[n][h] = factors[r][n][h].values(body, columns[n][h], k + r * run);
        factors[r][n][h].fetch(body, columns[n][h], next + r * run);
      }
      float group[products][ColumnSteps][RowSteps][4] = {};
      FW_EACH(step, run / unit) {
        const int u = r * run / unit + step;
        u32 x[lefts][RowSteps][pairs];
        FW_EACH(p, lefts) FW_EACH(m, RowSteps) {
          const T* from = stage.left.elements[p] + stage.left.moved(left_start, 8 * m, u * unit);
          const auto loaded = load<Decoder::fields>(from);
          FW_EACH(i, pairs) x[p][m][i] = Decoder::join(loaded.words, Decoder::element(i, 0), Decoder::element(i, 1));
        }
        FW_EACH(p, products) FW_EACH(n, ColumnSteps) {
          const T* codes = stage.right.elements[p] + stage.right.moved(right_start, 16 * n, 8 * u);
          if (u % 2 == 0) load_matrices(words[p][n], codes);
          u32 w[2][pairs];
          FW_EACH(h, 2) decoders[p].decode(w[h], words[p][n][u % 2 * 2 + h], current[n][h].zeros[p]);
          FW_EACH(i, pairs / 2) FW_EACH(m, RowSteps) {
            const u32* b = x[p % lefts][m] + 2 * i;
            mma<T>(group[p][n][m], {w[0][2 * i], w[1][2 * i], w[0][2 * i + 1], w[1][2 * i + 1]}, {b[0], b[1]});
          }
        }
      }
      FW_EACH(p, products) FW_EACH(n, ColumnSteps) FW_EACH(m, RowSteps) FW_EACH(i, 4) {
        sums[p][n][m][i] = fma(group[p][n][m][i], current[n][i / 2].scales[p], sums[p][n][m][i]);
      }
    }
  }
};

}  // namespace fw

#endif

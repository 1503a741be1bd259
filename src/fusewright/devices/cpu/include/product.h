// A few rows of floats times a matrix that is computed as it is read, and read once from memory.
//
// `matrix(column, segment, k, live)` gives a vector of it. The summed axis is `segments` runs of `length`.
#pragma once
#include "folds.h"
#include "loops.h"

#define FW_LAMBDA __attribute__((always_inline))

namespace fw {

// Rows of floats in the workspace. Their memory reaches to a whole vector, and for results to a whole block of rows.
struct Rows {
  float* data;
  i64 count, pitch;

  float* operator[](i64 row) const { return data + row * pitch; }
  Rows between(i64 first, i64 end) const { return {data + first * pitch, end - first, pitch}; }
};

// The vectors of the matrix held at once: with 16 registers, M times as many sums leave room for only three.
template <int M> constexpr int HELD = M > 2 && FW_BYTES == 32 ? 3 : 4;
// The rows of the matrix that `scaled_rows` reads side by side. With more, they would evict each other.
constexpr int STREAMS = 8;

// out[m][n - begin] = x[m] . column n, for a matrix with its lanes along k. Each segment of x is padded with zeros.
template <int M, class Matrix>
FW_INLINE void dots(Rows out, Rows x, i64 begin, i64 end, i64 segments, i64 length, Matrix matrix) {
  constexpr int R = HELD<M>;
  // Columns far apart make a few long streams through memory; neighbours would make many short ones.
  const i64 apart = (end - begin + R - 1) / R, padded = (length + 15) / 16 * 16;
  for (i64 first = begin; first < begin + apart; first++) {
    i64 columns[R];
    FW_UNROLL for (int r = 0; r < R; r++) columns[r] = minimum(first + r * apart, end - 1);
    for (i64 top = 0; top < x.count; top += M) {
      floats sums[M][R] = {};
      const float* rows[M];
      FW_UNROLL for (int m = 0; m < M; m++) rows[m] = x[minimum(top + m, x.count - 1)];
      for (i64 segment = 0; segment < segments; segment++) {
        FW_LANES(k, 0, length, {
          floats held[R];
          FW_UNROLL for (int r = 0; r < R; r++) held[r] = only(live, matrix(columns[r], segment, k, live), floats{});
          FW_UNROLL for (int m = 0; m < M; m++) {
            const floats factor = load(rows[m] + segment * padded + k, Full{});
            FW_UNROLL for (int r = 0; r < R; r++) sums[m][r] = fma(factor, held[r], sums[m][r]);
          }
        })
      }
      FW_UNROLL for (int m = 0; m < M; m++) {
        FW_UNROLL for (int r = 0; r < R; r++) out[top + m][columns[r] - begin] = across<sum<float>>(sums[m][r]);
      }
    }
  }
}

// Adds rows [k0, k1) of R vectors of columns to `out`, which starts at the first of them.
template <int M, int R, class Live, class Matrix>
FW_INLINE void add_rows(Rows out, Rows x, i64 column, i64 segment, i64 k0, i64 k1, i64 step, Live live, Matrix matrix) {
  for (i64 top = 0; top < x.count; top += M) {
    floats sums[M][R] = {};
    const float* rows[M];
    FW_UNROLL for (int m = 0; m < M; m++) rows[m] = x[minimum(top + m, x.count - 1)];
    for (i64 k = k0; k < k1; k += step) {
      floats held[R];
      FW_UNROLL for (int r = 0; r < R; r++) held[r] = matrix(column + r * W, segment, k, live);
      FW_UNROLL for (int m = 0; m < M; m++) {
        FW_UNROLL for (int r = 0; r < R; r++) sums[m][r] = fma(all(rows[m][k]), held[r], sums[m][r]);
      }
    }
    FW_UNROLL for (int m = 0; m < M; m++) {
      FW_UNROLL for (int r = 0; r < R; r++) ((floats*)out[top + m])[r] += sums[m][r];
    }
  }
}

// out[m][n - begin] += x[m][k] * matrix[k][n] for k in [first, last), for a matrix with its lanes along the columns.
template <int M, class Matrix>
FW_INLINE void scaled_rows(Rows out, Rows x, i64 begin, i64 end, i64 segment, i64 first, i64 last, Matrix matrix) {
  constexpr int R = HELD<M>;
  // Rows far apart stream best. With more rows of x the caches matter more, and those hold neighbours best.
  const i64 groups = (last - first + STREAMS - 1) / STREAMS, apart = M <= 2 ? groups : 1;
  for (i64 group = 0; group < groups; group++) {
    const i64 k0 = first + group * (M <= 2 ? 1 : STREAMS), k1 = minimum(k0 + STREAMS * apart, last);
    i64 n = begin;
    for (; n + R * W <= end; n += R * W)
      add_rows<M, R>({out.data + (n - begin), out.count, out.pitch}, x, n, segment, k0, k1, apart, Full{}, matrix);
    for (; n < end; n += W) {
      const Part live{int(minimum(end - n, i64(W)))};
      add_rows<M, 1>({out.data + (n - begin), out.count, out.pitch}, x, n, segment, k0, k1, apart, live, matrix);
    }
  }
}

// The processor's own prefetching stops at each page, and looks less far ahead for narrow elements.
FW_INLINE void stream(const void* p) { __builtin_prefetch((const char*)p + 256); }

FW_INLINE void clear(Rows rows) { __builtin_memset(rows.data, 0, rows.count * rows.pitch * sizeof(float)); }

// As `dots`, for a matrix with its lanes along the columns.
template <int M, class Matrix>
FW_INLINE void combinations(Rows out, Rows x, i64 begin, i64 end, i64 segments, i64 length, Matrix matrix) {
  clear(out);
  for (i64 segment = 0; segment < segments; segment++, x.data += (length + 15) / 16 * 16)
    scaled_rows<M>(out, x, begin, end, segment, 0, length, matrix);
}

}  // namespace fw

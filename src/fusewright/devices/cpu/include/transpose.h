// Copies a tile of a matrix into the workspace, transposed.
#pragma once
#include "memory.h"

namespace fw {

// tile[c * pitch + r] = p[r * stride + c]
template <class T> FW_OUTLINE void transpose(Held<T>* tile, i64 pitch, const T* p, i64 stride, i64 rows, i64 columns) {
  const i64 whole_rows = rows / W * W, whole_columns = columns / W * W;
  for (i64 r = 0; r < whole_rows; r += W) {
    for (i64 c = 0; c < whole_columns; c += W) {
      vec<Held<T>> block[W], next[W];
      FW_UNROLL for (int i = 0; i < W; i++) block[i] = load(p + (r + i) * stride + c, Full{});
      FW_UNROLL for (int round = 0; round < __builtin_ctz(W); round++) {
        FW_UNROLL for (int i = 0; i < W / 2; i++) {
          next[2 * i] = interleaved<0>(block[i], block[i + W / 2]);
          next[2 * i + 1] = interleaved<1>(block[i], block[i + W / 2]);
        }
        FW_UNROLL for (int i = 0; i < W; i++) block[i] = next[i];
      }
      FW_UNROLL for (int i = 0; i < W; i++) store(tile + (c + i) * pitch + r, block[i], Full{});
    }
  }
  for (i64 r = 0; r < rows; r++)
    for (i64 c = r < whole_rows ? whole_columns : 0; c < columns; c++) tile[c * pitch + r] = read(p + r * stride + c);
}

}  // namespace fw

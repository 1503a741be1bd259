// Products that are bound by arithmetic. Blocks of both operands are computed into the workspace as floats, where they
// stay in the caches, and a tile of sums stays in registers.
//
// An operand is a function `(line, segment, k, live)` that gives a vector, as in product.h. A line is a row of the left
// operand or a column of the right.
#pragma once
#include "product.h"
#include "transpose.h"

namespace fw {

// A tile's sums take three quarters of the registers. Its columns are a panel.
#if FW_BYTES == 64 || FW_NEON
constexpr int TILE_ROWS = 12;
#else
constexpr int TILE_ROWS = 6;
#endif
constexpr int TILE_VECTORS = 2, PANEL = TILE_VECTORS * W;

// As in blocked.py. With this much of K a panel stays in the first cache. The extra line spreads rows over its sets.
constexpr i64 BLOCK_DEPTH = 256, BLOCK_PITCH = BLOCK_DEPTH + 16;

// One instruction adds the products of two pairs of bfloat16 to each sum. The products are exact and the sums are
// floats, so the error bound is that of `fma`, but for subnormal numbers, which it takes for zero as the library does.
#if FW_AVX512 && defined(__AVX512BF16__)
#define FW_ADD_PAIRS(sum, a, b) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif
#ifdef FW_ADD_PAIRS
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#define FW_ADD_PAIRS(sum, a, b)
#endif

// Each lane of the result holds two bfloat16, which were held as floats.
FW_INLINE floats paired(floats low, floats high) { return bits<floats>(bits<mask>(low) >> 16 | bits<mask>(high)); }

// out[m] = left(m, :) * panel, added to `out` if `adds`. Element (m, k) is at left[m * Down + k * Along]. With Pairs,
// each element of both is `paired`.
template <int M, int Down, int Along, bool Pairs>
FW_OUTLINE void multiply_tile(float* out, i64 pitch, const float* left, const float* panel, i64 depth, bool adds) {
  floats sums[M][TILE_VECTORS] = {};
  FW_UNROLL for (int m = 0; m < M; m++) {
    FW_UNROLL for (int at = 0; at < PANEL; at += 16) __builtin_prefetch(out + m * pitch + at, 1);
  }
  _Pragma("GCC unroll 4") for (; depth > 0; depth--, left += Along, panel += PANEL) {
    FW_UNROLL for (int m = 0; m < M; m++) {
      const floats factor = Pairs ? bits<floats>(all(((const i32*)left)[m * Down])) : all(left[m * Down]);
      FW_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        const floats other = ((const floats*)panel)[v];
        if constexpr (Pairs) FW_ADD_PAIRS(sums[m][v], factor, other);
        else sums[m][v] = fma(factor, other, sums[m][v]);
      }
    }
  }
  FW_UNROLL for (int m = 0; m < M; m++) {
    floats* const to = (floats*)(out + m * pitch);
    FW_UNROLL for (int v = 0; v < TILE_VECTORS; v++) to[v] = adds ? to[v] + sums[m][v] : sums[m][v];
  }
}

// The same for all rows of `out`, and up to three more. `between` is called before each whole tile.
template <int Down, int Along, bool Pairs = false, class Between>
FW_INLINE void multiply_panel(Rows out, const float* left, const float* panel, i64 depth, bool adds, Between between) {
  constexpr int third = TILE_ROWS / 3;
  i64 m = 0;
  for (; m + 2 * third < out.count; m += TILE_ROWS) {
    between();
    multiply_tile<TILE_ROWS, Down, Along, Pairs>(out[m], out.pitch, left + m * Down, panel, depth, adds);
  }
  if (m >= out.count) return;
  const auto rest =
      m + third < out.count ? multiply_tile<2 * third, Down, Along, Pairs> : multiply_tile<third, Down, Along, Pairs>;
  rest(out[m], out.pitch, left + m * Down, panel, depth, adds);
}

// Some lines of an operand, from `k` to `end` of a summed axis that is made of segments of `length`.
struct Patch {
  i64 line, lines, k, end, length;

  // Calls `visit(segment, begin, end, shift)`, where adding `shift` to a k of the segment counts it from the patch's.
  template <class Visit> __attribute__((always_inline)) void each_run(Visit visit) const {
    for (i64 segment = k / length, start = segment * length; start < end; segment++, start += length)
      visit(segment, maximum(k - start, i64(0)), minimum(end - start, length), start - k);
  }
};

// Stores whole vectors, as to[line][k] if the operand's lanes run AlongK, and else as to[k][line].
template <bool AlongK, class Operand> FW_INLINE void fill(float* to, i64 pitch, const Patch& patch, Operand operand) {
  patch.each_run([&](i64 segment, i64 begin, i64 end, i64 shift) FW_LAMBDA {
    if constexpr (AlongK) {
      for (i64 line = 0; line < patch.lines; line++) {
        float* const row = to + line * pitch + shift;
        FW_LANES(k, begin, end, store(row + k, operand(patch.line + line, segment, k, live), Full{});)
      }
    } else {
      for (i64 k = begin; k < end; k++) {
        float* const row = to + (k + shift) * pitch;
        FW_LANES(line, 0, patch.lines, store(row + line, operand(patch.line + line, segment, k, live), Full{});)
      }
    }
  });
}

FW_INLINE i64 whole_vectors(i64 count) { return (count + W - 1) / W * W; }

// Pairs each k below `half` with k + half, in lines of `depth` floats whose element k is at `data[k * Along]`.
template <int Along> FW_OUTLINE void pair_up(float* data, i64 lines, i64 depth, i64 half) {
  if constexpr (Along == 1) {
    for (float* line = data; lines > 0; lines--, line += BLOCK_PITCH) {
      for (i64 k = 0; k < half; k += W) {
        const floats low = only(Part{int(depth - k)}, load(line + k, Full{}), floats{});
        const floats high = only(Part{int(depth - half - k)}, load(line + half + k, Full{}), floats{});
        store(line + k, paired(low, high), Full{});
      }
    }
  } else {
    for (i64 k = 0; k < half; k++) {
      floats* const row = (floats*)(data + k * Along);
      const floats* const later = (const floats*)(data + (k + half) * Along);
      FW_UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        row[v] = paired(k < depth ? row[v] : floats{}, k + half < depth ? later[v] : floats{});
    }
  }
}

// Where the operands of a block wait, at the start of a thread's workspace.
struct Blocks {
  float panel[BLOCK_DEPTH * 32], strip[32 * BLOCK_PITCH], left[];
};

// out[m][n] = left(top + m) . right(first + n) for the rows of `out` and for `columns`. `ahead` is like `right`, but
// only starts to fetch what that will read. Narrow says that both operands are bfloat16.
template <bool LeftAlongK, bool RightAlongK, bool Narrow, class Left, class Right, class Ahead>
FW_INLINE void blocked(Rows out, Blocks& held, i64 top, i64 first, i64 columns, i64 segments, i64 length, Left left,
                       Right right, Ahead ahead) {
  constexpr bool pairs = Narrow && HAS_PAIRS;
  const i64 total = segments * length, steps = (total + BLOCK_DEPTH - 1) / BLOCK_DEPTH;
  if (!total) return clear(out);
  const i64 step = whole_vectors((total + steps - 1) / steps), tiles = maximum(out.count / TILE_ROWS, i64(1));
  const auto columns_at = [&](i64 n, i64 k) {
    return Patch{first + n, minimum(columns - n, i64(PANEL)), k, minimum(k + step, total), length};
  };
  for (i64 k = 0; k < total; k += step) {
    const i64 depth = minimum(step, total - k), whole = whole_vectors(depth);
    const i64 multiplied = pairs ? whole_vectors((depth + 1) / 2) : depth;
    if constexpr (LeftAlongK) {
      fill<true>(held.left, BLOCK_PITCH, {top, out.count, k, k + depth, length}, left);
    } else {
      for (i64 m = 0; m < out.count; m += PANEL) {
        const i64 rows = minimum(out.count - m, i64(PANEL));
        fill<false>(held.panel, PANEL, {top + m, rows, k, k + depth, length}, left);
        transpose(held.left + m * BLOCK_PITCH, BLOCK_PITCH, held.panel, PANEL, whole, whole_vectors(rows));
      }
    }
    if constexpr (pairs) pair_up<1>(held.left, out.count, depth, multiplied);
    for (i64 n = 0; n < columns; n += PANEL) {
      if constexpr (RightAlongK) {
        fill<true>(held.strip, BLOCK_PITCH, columns_at(n, k), right);
        if constexpr (pairs) pair_up<1>(held.strip, PANEL, depth, multiplied);
        transpose(held.panel, PANEL, held.strip, BLOCK_PITCH, PANEL, whole_vectors(multiplied));
      } else {
        fill<false>(held.panel, PANEL, columns_at(n, k), right);
        if constexpr (pairs) pair_up<PANEL>(held.panel, PANEL, depth, multiplied);
      }
      // The next panel comes from memory while this one is multiplied, a part before each tile.
      const Patch next = n + PANEL < columns ? columns_at(n + PANEL, k) : columns_at(0, k + step);
      const i64 segment = next.k / length, begin = next.k - segment * length, end = begin + next.end - next.k;
      const i64 count = RightAlongK ? next.lines : end - begin, share = (count + tiles - 1) / tiles;
      i64 done = 0;
      const Rows sums{out.data + n, out.count, out.pitch};
      multiply_panel<BLOCK_PITCH, 1, pairs>(sums, held.left, held.panel, multiplied, k, [&] {
        for (const i64 last = minimum(done + share, count); done < last; done++) {
          if constexpr (RightAlongK) for (i64 at = begin; at < end; at += 16) ahead(next.line + done, segment, at);
          else for (i64 at = 0; at < PANEL; at += 16) ahead(next.line + at, segment, begin + done);
        }
      });
    }
  }
}

}  // namespace fw

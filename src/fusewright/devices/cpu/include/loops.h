// Walking a task's points.
#pragma once
#include "memory.h"

// Runs the body for each vector of [begin, end), with `live` naming the lanes that count.
#define FW_LANES(i, begin, end, ...)                 \
  {                                                  \
    fw::i64 i = begin;                               \
    const fw::i64 lanes_end = end;                   \
    for (; i + fw::W <= lanes_end; i += fw::W) {     \
      [[maybe_unused]] constexpr fw::Full live;      \
      __VA_ARGS__                                    \
    }                                                \
    if (i < lanes_end) {                             \
      const fw::Part live{int(lanes_end - i)};       \
      __VA_ARGS__                                    \
    }                                                \
  }

// The same for a body with `inside` ops, none of which changes for `steady` points from `piece` on. A whole vector
// then takes their values from the start of its piece, and only one that straddles an edge works them out by lane.
#define FW_PIECES(i, begin, end, steady, ...)                            \
  for (fw::i64 i = begin; i < end;) {                                    \
    const fw::i64 piece = i, piece_end = i + fw::minimum(end - i, steady); \
    for (; i + fw::W <= piece_end; i += fw::W) {                         \
      [[maybe_unused]] constexpr fw::Full live;                          \
      __VA_ARGS__                                                        \
    }                                                                    \
    if (i == piece) {                                                    \
      const fw::Part live{int(fw::minimum(end - i, fw::i64(fw::W)))};    \
      __VA_ARGS__                                                        \
      i += fw::W;                                                        \
    }                                                                    \
  }

namespace fw {

// For how many points from `start` on a rising position stays on its side of 0 and of `bound`.
FW_INLINE i64 steady(i64 start, i64 bound) { return start < 0 ? -start : start < bound ? bound - start : 1ll << 62; }

FW_INLINE mask inside_piece(i64 start, i64 bound, Full) { return all(inside(start, bound)); }
FW_INLINE mask inside_piece(i64 start, i64 bound, Part) { return inside(start, 1, bound); }

// The points from task.begin to task.end of a box, in runs of at most `longest` along its last axis.
template <int N> struct Runs {
  i64 at[N], length;

  __attribute__((always_inline)) Runs(const Task& task, const i64 (&box)[N], i64 longest = 1)
      : left(task.end - task.begin), longest(longest) {
    u64 rest = task.begin;
    FW_UNROLL for (int axis = N - 1; axis >= 0; axis--) {
      extents[axis] = box[axis];
      at[axis] = axis ? rest % box[axis] : rest;
      rest /= box[axis];
    }
  }

  __attribute__((always_inline)) bool more() {
    length = longest == 1 ? 1 : minimum(minimum(left, longest), extents[N - 1] - at[N - 1]);
    return left > 0;
  }

  __attribute__((always_inline)) void next() {
    left -= length;
    at[N - 1] += length;
    FW_UNROLL for (int axis = N - 1; axis > 0; axis--) {
      if (at[axis] < extents[axis]) break;
      at[axis] = 0;
      at[axis - 1]++;
    }
  }

 private:
  i64 extents[N], left, longest;
};

}  // namespace fw

// A product in which an index chooses each row's matrix. The rows that chose one matrix are cut into tiles, and a block
// multiplies one tile by some columns of that matrix. A row's result does not depend on its place in a tile.
#ifndef FW_GROUPED_CUH
#define FW_GROUPED_CUH

#include "skinny.cuh"

namespace fw {

// What the sort leaves in scratch memory for the product.
template <class Body> struct Table {
  struct Span { int first, count; };
  struct Row { int number, indices[Body::indices]; };  // the first index is the group
  Span* tiles;
  Row* rows;

  FW_INLINE Table(const Body& body)
      : tiles(reinterpret_cast<Span*>(body.scratch())), rows(reinterpret_cast<Row*>(tiles + body.tiles())) {}
};

// The sum of `x` over this lane and all before it.
FW_INLINE int running_sum(int x) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = shuffle(x, (lane - distance) & 31);
    if (lane >= distance) x += earlier;
  }
  return x;
}

// A counting sort, in one block.
template <int Height, int Threads, class Body> FW_INLINE void sort_rows(const Body& body, u32) {
  using Row = typename Table<Body>::Row;
  launch_dependents();
  const Table<Body> table(body);
  const int rows = body.rows(), groups = body.groups();
  int* counts = dynamic_shared<int>();
  const auto look_up = [&](int number) {
    typename Body::Point at{};
    Row row{number};
    body.place_row(at, number);
    body.look_up(row.indices, at);
    return row;
  };
  for (int group = threadIdx.x; group < groups; group += Threads) counts[group] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  Row first{};
  for (int number = threadIdx.x; number < rows; number += Threads) {
    const Row row = look_up(number);
    if (number < Threads) first = row;
    take_next(counts + row.indices[0]);
  }
  __syncthreads();

  // One warp cuts the groups into tiles, and turns each count into the place of the group's first row.
  if (threadIdx.x < 32) {
    int placed = 0, tiled = 0;
    for (int start = 0; start < groups; start += 32) {
      const int group = start + threadIdx.x, count = group < groups ? counts[group] : 0;
      const int tiles = (count + Height - 1) / Height;
      const int end = placed + running_sum(count), last = tiled + running_sum(tiles);
      if (group < groups) counts[group] = end - count;
      for (int i = 0; i < tiles; ++i) {
        table.tiles[last - tiles + i] = {end - count + i * Height, minimum(Height, count - i * Height)};
      }
      placed = shuffle(end, 31), tiled = shuffle(last, 31);
    }
    for (int unused = tiled + threadIdx.x; unused < body.tiles(); unused += 32) table.tiles[unused] = {0, 0};
  }
  __syncthreads();
  for (int number = threadIdx.x; number < rows; number += Threads) {
    const Row row = number < Threads ? first : look_up(number);
    table.rows[take_next(counts + row.indices[0])] = row;
  }
}

// The functor as a `Panel` sees it: the left side's lines are the rows of one tile.
template <class Body> struct InTile : Body {
  const typename Body::Point* points;

  using Body::place_line;
  FW_INLINE void place_line(typename Body::Left, typename Body::Point& at, typename Body::Index line) const {
    FW_EACH(axis, Body::outer_axes) at.c[axis] = points[line].c[axis];
  }
};

// With many rows it is cheaper to scale the weights than the sums of each group, and it takes half the registers.
template <int Length, int ColumnSteps, int RowSteps, class Body>
struct ScaledShare : QuantizedShare<Length, ColumnSteps, RowSteps, Body> {
  using Share = QuantizedShare<Length, ColumnSteps, RowSteps, Body>;
  static constexpr int products = Share::products, lefts = Share::lefts, pairs = Share::pairs, unit = Share::unit;

  template <class Stage, class Fp4>
  FW_INLINE void multiply(float (&sums)[products][ColumnSteps][RowSteps][4], const Stage& stage,
                          typename Body::Index k, int rows, Fp4 fp4) {
    auto& [body, columns, factors, decoders, left_start, right_start] = static_cast<Share&>(*this);
    u32 words[products][ColumnSteps][4];
    typename GroupFactors<Body>::Values current[ColumnSteps][2];
    FW_EACH(u, Length / unit) {
      const int r = u * unit / Share::run;
      u32 w[products][ColumnSteps][2][pairs];
      FW_EACH(n, ColumnSteps) {
        if (u * unit % Share::run == 0) FW_EACH(h, 2) {
          current[n][h] = factors[r][n][h].values(body, columns[n][h], k + u * unit);
          factors[r][n][h].fetch(body, columns[n][h], k + Length + u * unit);
        }
        FW_EACH(p, products) {
          const auto* codes = stage.right.elements[p] + stage.right.moved(right_start, 16 * n, 8 * u);
          if (u % 2 == 0) load_matrices(words[p][n], codes);
          FW_EACH(h, 2) {
            const auto& [scales, zeros] = current[n][h];
            const u32 word = words[p][n][u % 2 * 2 + h];
            decoders[p].template weights<Body::narrow_scales>(w[p][n][h], word, zeros[p], scales[p], fp4);
          }
        }
      }
      FW_EACH(m, RowSteps) {
        if (m >= 4 && 32 * (m / 4) >= rows) break;
        FW_EACH(p, products) {
          const auto* from = stage.left.elements[p % lefts] + stage.left.moved(left_start, 8 * m, u * unit);
          const auto x = load<2 * pairs>(from);
          FW_EACH(n, ColumnSteps) FW_EACH(i, pairs / 2) {
            const u32 *top = w[p][n][0] + 2 * i, *bottom = w[p][n][1] + 2 * i, *b = x.words + 2 * i;
            mma<typename Body::Element>(sums[p][n][m], {top[0], bottom[0], top[1], bottom[1]}, {b[0], b[1]});
          }
        }
      }
    }
  }
};

template <int Rows, int Columns, int Depth, int Stages, int Warps, class Body>
FW_INLINE void grouped(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  using T = typename Body::Element;
  constexpr int threads = 32 * Warps, products = Body::products, lefts = Body::Left::count;
  constexpr int row_steps = Rows / 8, column_steps = Columns / 16 / Warps, stride = 2 * piece<T>;
  constexpr int codes = Body::codes_in_an_element;  // of the right panel
  struct Stage {
    Panel<T, typename Body::Left, Rows, Depth, (codes > 1)> left;
    Panel<T, typename Body::Right, Columns, Depth / codes> right;
  };
  __shared__ Point points[Rows];
  launch_dependents();
  const Table<Body> table(body);
  const u32 across = (body.columns() + Columns - 1) / Columns;
  const Index column = Index(block % across) * Columns, steps = (body.depth() + Depth - 1) / Depth;
  wait_for_previous_kernel();
  const auto tile = table.tiles[block / across];
  if (tile.count == 0) return;
  for (int line = threadIdx.x; line < tile.count; line += threads) {
    const auto row = table.rows[tile.first + line];
    Point at{};
    body.place_line(typename Body::Left{}, at, row.number);
    FW_EACH(i, Body::indices) at.c[i] = row.indices[i];
    points[line] = at;
  }
  __syncthreads();

  const InTile<Body> tiled{body, points};
  const Point corner = points[0];
  Stage* stages = dynamic_shared<Stage>();
  typename decltype(Stage::left)::template Copier<threads> left_copier;
  typename decltype(Stage::right)::template Copier<threads> right_copier;
  constexpr bool copies_left = codes > 1 && Body::Left::plain;
  if constexpr (codes > 1) right_copier.aim(tiled, corner, column, body.columns());
  if constexpr (copies_left) left_copier.aim(tiled, corner, Index(0), Index(tile.count));
  const auto fill = [&](int stage, Index step) {
    if (step < steps) {
      auto& [left, right] = stages[stage];
      const Index k = step * Depth, end = body.depth();
      if constexpr (codes > 1) right_copier.fill(right, k / codes, end / codes);
      else right.template fill<threads, false>(tiled, corner, column, body.columns(), k, end);
      if constexpr (copies_left) left_copier.fill(left, k, end);
      else left.template fill<threads, false>(tiled, corner, Index(0), Index(tile.count), k, end);
    }
    copy_async_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < Stages - 1; ++stage) fill(stage, stage);

  // The columns are the 16 rows of mma.sync, and the rows its 8 columns.
  const u32 lane = threadIdx.x % 32, own = threadIdx.x / 32 * column_steps * 16;
  float sums[products][column_steps][row_steps][4] = {};
  struct Plain { const Body& body; };
  struct Origin { Point at; Index column; };
  Choose<(codes > 1), ScaledShare<Depth, column_steps, row_steps, Body>, Plain> quantized{body};
  if constexpr (codes > 1) quantized.begin(*stages, Origin{corner, column}, 0, own, 0, 0);
  const auto each_stage = [&](auto multiply) {
    int stage = 0;
    for (Index step = 0; step < steps; ++step, stage = stage + 1 == Stages ? 0 : stage + 1) {
      copy_async_wait<Stages - 2>();
      __syncthreads();
      fill(stage ? stage - 1 : Stages - 1, step + Stages - 1);
      multiply(stage, step * Depth);
    }
  };
  if constexpr (codes > 1) with_tables(quantized.decoders, [&](auto fp4) {
    each_stage([&](int stage, Index k) { quantized.multiply(sums, stages[stage], k, tile.count, fp4); });
  });
  else each_stage([&](int stage, Index) {
    FW_EACH(i, Depth / stride) {
      u32 w[column_steps][products][4];
      FW_EACH(n, column_steps) FW_EACH(p, products) stages[stage].right.load(w[n][p], p, own + 16 * n, i * stride);
      FW_EACH(m, row_steps) {
        if (m >= 2 && 16 * (m / 2) >= tile.count) break;
        u32 x[lefts][2];
        FW_EACH(p, lefts) stages[stage].left.load(x[p], p, 8 * m, i * stride);
        FW_EACH(n, column_steps) FW_EACH(p, products) multiply_add<T>(sums[p][n][m], w[n][p], x[p % lefts]);
      }
    }
  });

  // The sums cross shared memory, so that neighbouring threads finish neighbouring columns in a short loop.
  constexpr int pitch = Columns + 4;
  float* results = dynamic_shared<float>();
  __syncthreads();
  FW_EACH(m, row_steps) FW_EACH(n, column_steps) FW_EACH(p, products) FW_EACH(i, 4) {
    const u32 line = 8 * m + lane % 4 * 2 + i % 2;
    results[(p * Rows + line) * pitch + own + 16 * n + lane / 4 + i / 2 * 8] = sums[p][n][m][i];
  }
  __syncthreads();
  constexpr int together = 8, apart = threads / Columns;
  static_assert(threads % Columns == 0);
  const int n = threadIdx.x % Columns;
  if (column + n >= body.columns()) return;
#pragma unroll 1
  for (int first = threadIdx.x / Columns; first < tile.count; first += together * apart) {
    // All loads are issued before the first store, which might otherwise be taken to change what they read.
    Point at[together];
    typename Body::Extra extras[together];
    FW_EACH(i, together) {
      at[i] = points[minimum(first + i * apart, tile.count - 1)];
      body.place_line(typename Body::Right{}, at[i], column + n);
      body.fetch(Early{}, extras[i], at[i]);
      body.fetch(Late{}, extras[i], at[i]);
    }
    FW_EACH(i, together) {
      if (first + i * apart >= tile.count) break;
      float totals[products];
      FW_EACH(p, products) totals[p] = results[(p * Rows + first + i * apart) * pitch + n];
      body.finish(totals, extras[i], at[i]);
    }
  }
}

}  // namespace fw

#endif

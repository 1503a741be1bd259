// Products with few rows, on tensor cores. Both operands go through a ring of stages in shared memory.
// K is shared out among a block's warps, the blocks of a cluster, and groups of clusters that meet in a second launch.
#ifndef FW_SKINNY_CUH
#define FW_SKINNY_CUH

#include "product.cuh"

namespace fw {

// Count operands with the same lines: rows on the left, columns on the right. Lanes run along K unless it is Transposed.
template <class HeldLoads, int Count, int Lanes, bool Transposed, bool Constant> struct Side {
  using Loads = HeldLoads;
  static constexpr int count = Count, lanes = Lanes;
  static constexpr bool transposed = Transposed, constant = Constant;
};

// One side's part of a stage. The padding spreads the rows of an 8x8 matrix over all banks.
template <class T, class S, int Lines, int Depth> struct Panel {
  static constexpr int length = S::transposed ? Lines : Depth, runs = S::transposed ? Depth : Lines;
  alignas(16) T elements[S::count][runs][length + 8];

  // Lines from `lines` on, and K from `end` on, become zeros.
  template <int Threads, class Body, class Index>
  FW_INLINE void fill(const Body& body, const typename Body::Point& tile, Index line, Index lines, Index k, Index end) {
    constexpr int across = length / S::lanes, vectors = runs * across, own = (vectors + Threads - 1) / Threads;
    constexpr int together = own < 8 ? own : 8;
#pragma unroll 1
    for (int first = 0; first < own; first += together) {
      const auto each_vector = [&](auto use) {
        FW_EACH(i, together) {
          const u32 vector = (first + i) * Threads + threadIdx.x;
          if (vectors % Threads && vector >= vectors) continue;
          const int run = vector / across, along = vector % across * S::lanes;
          const Index own_line = line + (S::transposed ? along : run), own_k = k + (S::transposed ? run : along);
          auto at = tile;
          body.place_line(S{}, at, own_line < lines ? own_line : 0);
          body.place_inner(at, own_k);
          use(i, &elements[0][run][along], at, own_line < lines && own_k < end);
        }
      };
      typename S::Loads held[together];
      each_vector([&](int i, T*, const auto& at, bool valid) {
        if (valid) body.fetch(Early{}, held[i], at), body.fetch(Late{}, held[i], at);
      });
      each_vector([&](int i, T* to, const auto& at, bool valid) { body.put(to, runs * (length + 8), held[i], at, valid); });
    }
  }

  // Each lane names one of the 8x8 matrices, by its first line and k.
  template <int Count> FW_INLINE void load(u32 (&parts)[Count], int operand, int line, int k) const {
    const int r = threadIdx.x % 8;
    load_matrices<Count, S::transposed>(parts, S::transposed ? &elements[operand][k + r][line] : &elements[operand][line + r][k]);
  }
};

// A tile's sums are numbered as mma.sync leaves them, but so that 32 neighbours are two stretches of 16 columns.
template <int Rows, int Columns> struct TileSums {
  static constexpr int count = Rows * Columns;
  static FW_INLINE int first_of_lane(int m8, int n16, int lane) {
    return (m8 * (Columns / 16) + n16) * 128 + lane % 4 * 32 + lane / 4 * 4;
  }
  static FW_INLINE int row(u32 sum) { return sum / (8 * Columns) * 8 + sum / 32 % 4 * 2 + sum % 2; }
  static FW_INLINE int column(u32 sum) { return sum / 128 % (Columns / 16) * 16 + sum / 4 % 8 + sum / 2 % 2 * 8; }
};

template <int Rows, int Columns, class Body> struct Tile {
  using Index = typename Body::Index;
  typename Body::Point at;
  Index row, column;

  FW_INLINE Tile(const Body& body, Index number) : at{} {
    body.place_tile(at, number);
    row = at.c[Body::row_axis] * Rows, column = at.c[Body::column_axis] * Columns;
  }

  // Calls `use` with the point of a sum, if it has one.
  template <class Use> FW_INLINE void at_sum(const Body& body, int sum, Use use) const {
    const Index m = row + TileSums<Rows, Columns>::row(sum), n = column + TileSums<Rows, Columns>::column(sum);
    if (m >= body.rows() || n >= body.columns()) return;
    auto point = at;
    body.place_line(typename Body::Left{}, point, m);
    body.place_line(typename Body::Right{}, point, n);
    use(point);
  }
};

// Across warps side by side take the columns; Deep such sets take turns along K. If Grouped, the sums go to scratch.
template <int Rows, int Columns, int Depth, int Stages, int Across, int Deep, int Blocks, bool Grouped, class Body>
FW_INLINE void skinny(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using T = typename Body::Element;
  using Sums = TileSums<Rows, Columns>;
  constexpr int threads = 32 * Across * Deep, products = Body::products, lefts = Body::Left::count;
  constexpr int row_steps = Rows / 8, column_steps = Columns / 16 / Across;
  constexpr int owned = Sums::count / Blocks, senders = Blocks * Deep;
  constexpr int together = owned > 2 * threads ? 4 : owned > threads ? 2 : 1;
  struct Stage {
    Panel<T, typename Body::Left, Rows, Depth> left;
    Panel<T, typename Body::Right, Columns, Depth> right;
  };
  __shared__ Mailbox mailbox;
  launch_dependents();
  if constexpr (Blocks > 1) {
    if (threadIdx.x == 0) mailbox.open();
    cluster_arrive_relaxed();
  }

  const u32 splits = Grouped ? Blocks * body.groups() : Blocks, rank = block % Blocks;
  const Tile<Rows, Columns, Body> tile(body, block / splits);
  const Index start = min(i64(block % splits) * body.share(), i64(body.depth()));
  const Index end = start + min(body.share(), body.depth() - start);
  Stage* stages = dynamic_shared<Stage>();
  const auto fill_left = [&](int stage, Index k) {
    if (k < end) stages[stage].left.template fill<threads>(body, tile.at, tile.row, body.rows(), k, end);
  };
  const auto fill_right = [&](int stage, Index k) {
    if (k < end) stages[stage].right.template fill<threads>(body, tile.at, tile.column, body.columns(), k, end);
  };
  typename Body::Extra extras[together];
  const auto each_output = [&](int first, auto use) {
    FW_EACH(i, together) {
      const int sum = first + i * threads + threadIdx.x;
      if (sum < owned) tile.at_sum(body, rank * owned + sum, [&](const auto& at) { use(extras[i], sum, at); });
    }
  };
  const auto fetch_extras = [&](int first) {
    each_output(first, [&](auto& extra, int, const auto& at) { body.fetch(Early{}, extra, at), body.fetch(Late{}, extra, at); });
  };

  if constexpr (Body::Right::constant) {
#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) fill_right(stage, start + stage * Depth);
    const Index k = start + (Stages - 1) * Depth, length = min(end - k, body.prefetched());
    if (length > 0 && threadIdx.x < Columns && tile.column + threadIdx.x < body.columns()) {
      auto at = tile.at;
      body.place_line(typename Body::Right{}, at, tile.column + threadIdx.x);
      body.place_inner(at, k);
      body.prefetch(at, length);
    }
  }
  if constexpr (Blocks > 1) cluster_wait();  // every block's mailbox is open
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < Stages - 1; ++stage) {
    fill_left(stage, start + stage * Depth);
    if constexpr (!Body::Right::constant) fill_right(stage, start + stage * Depth);
    copy_async_commit();
  }
  if constexpr (!Grouped) fetch_extras(0);

  // The columns are the 16 rows of mma.sync, and the rows its 8 columns.
  const int lane = threadIdx.x % 32, matrix = lane / 8, across = threadIdx.x / 32 % Across, deep = threadIdx.x / 32 / Across;
  float sums[products][column_steps][row_steps][4] = {};
  int stage = 0;
  for (Index k = start; k < end; k += Depth) {
    copy_async_wait<Stages - 2>();
    __syncthreads();
    const int spare = stage ? stage - 1 : Stages - 1;
    fill_left(spare, k + (Stages - 1) * Depth);
    fill_right(spare, k + (Stages - 1) * Depth);
    copy_async_commit();
    FW_EACH(step, Depth / 16 / Deep) {
      const int own_k = (step * Deep + deep) * 16;
      u32 x[lefts][row_steps][2];
      FW_EACH(p, lefts) FW_EACH(m, row_steps) stages[stage].left.load(x[p][m], p, 8 * m, own_k + matrix % 2 * 8);
      FW_EACH(p, products) FW_EACH(n, column_steps) {
        u32 w[4];
        stages[stage].right.load(w, p, (across * column_steps + n) * 16 + matrix % 2 * 8, own_k + matrix / 2 * 8);
        FW_EACH(m, row_steps) mma<T>(sums[p][n][m], w, x[p % lefts][m]);
      }
    }
    stage = stage + 1 == Stages ? 0 : stage + 1;
  }

  // Each block of the cluster collects a part of the tile. A block on its own does that where the stages were.
  auto* collected = reinterpret_cast<float(*)[senders][owned]>(stages + (Blocks > 1 ? Stages : 0));
  if constexpr (Blocks == 1) __syncthreads();
  FW_EACH(p, products) FW_EACH(n, column_steps) FW_EACH(m, row_steps) {
    const u32 sum = Sums::first_of_lane(m, across * column_steps + n, lane);
    auto* to = reinterpret_cast<Pack<float, 4>*>(&collected[p][rank * Deep + deep][sum % owned]);
    if constexpr (Blocks > 1) mailbox.send(to, sum / owned, pack<float>(sums[p][n][m]));
    else *to = pack<float>(sums[p][n][m]);
  }
  if constexpr (Blocks > 1) mailbox.receive(products * sizeof *collected);
  else __syncthreads();

#pragma unroll 1
  for (int first = 0; first < owned; first += together * threads) {
    if (!Grouped && first) fetch_extras(first);
    each_output(first, [&](const auto& extra, int sum, const auto& at) {
      float totals[products] = {};
      FW_EACH(p, products) FW_EACH(sender, senders) totals[p] += collected[p][sender][sum];
      if constexpr (Grouped) {
        FW_EACH(p, products) body.scratch()[(i64(block / Blocks) * products + p) * Sums::count + rank * owned + sum] = totals[p];
      } else {
        body.finish(totals, extra, at);
      }
    });
  }
}

// Adds up the groups' sums, and finishes. A block takes 32 sums, and its threads share out the groups.
template <int Rows, int Columns, int Threads, class Body> FW_INLINE void skinny_finish(const Body& body, u32 block) {
  constexpr int products = Body::products, count = Rows * Columns, warps = Threads / 32, together = 8;
  launch_dependents();
  const u32 number = block / (count / 32), first = block % (count / 32) * 32;
  const Tile<Rows, Columns, Body> tile(body, number);
  const float* partial = body.scratch() + i64(number) * body.groups() * products * count + first + threadIdx.x % 8 * 4;
  typename Body::Extra extra;
  const auto at_own_sum = [&](auto use) {
    if (threadIdx.x < 32) tile.at_sum(body, first + threadIdx.x, use);
  };

  at_own_sum([&](const auto& at) { body.fetch(Early{}, extra, at); });
  wait_for_previous_kernel();
  at_own_sum([&](const auto& at) { body.fetch(Late{}, extra, at); });
  __shared__ float of_warps[products][warps][32];
  FW_EACH(p, products) {
    float sums[4] = {};
    for (int group = threadIdx.x / 8; group < body.groups(); group += together * Threads / 8) {
      Pack<float, 4> loaded[together];
      FW_EACH(i, together) {
        const int own = group + i * Threads / 8;
        loaded[i] = load<4>(partial + (own * products + p) * count, own < body.groups());
      }
      FW_EACH(i, together) FW_EACH(l, 4) sums[l] += loaded[i].v[l];
    }
    FW_EACH(l, 4) {
      sums[l] += shuffle_xor(sums[l], 8);
      sums[l] += shuffle_xor(sums[l], 16);
      if (threadIdx.x % 32 < 8) of_warps[p][threadIdx.x / 32][threadIdx.x % 8 * 4 + l] = sums[l];
    }
  }
  __syncthreads();
  at_own_sum([&](const auto& at) {
    float totals[products] = {};
    FW_EACH(p, products) FW_EACH(w, warps) totals[p] += of_warps[p][w][threadIdx.x];
    body.finish(totals, extra, at);
  });
}

}  // namespace fw

#endif

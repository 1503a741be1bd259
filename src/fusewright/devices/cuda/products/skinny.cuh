// Products on the tensor cores of any card, above all those with few rows.
// Both operands go through a ring of stages in shared memory.
// K is shared out among a block's warps, the blocks of a cluster, and groups of clusters that meet in a second launch.
#ifndef FW_SKINNY_CUH
#define FW_SKINNY_CUH

#include "mma.cuh"
#include "product.cuh"
#include "quantized_stage.cuh"

namespace fw {

// Count operands with the same lines: rows on the left, columns on the right. Lanes run along K unless Transposed.
// Plain ones lie in memory as they are multiplied, in whole pieces along K.
template <class HeldLoads, int Count, int Lanes, bool Transposed, bool Constant, bool Plain> struct Side {
  using Loads = HeldLoads;
  static constexpr int count = Count, lanes = Lanes;
  static constexpr bool transposed = Transposed, constant = Constant, plain = Plain;
};

// One side's part of a stage, as runs of neighbouring elements.
template <class T, class S, int Lines, int Depth, bool ReadByLanes = false> struct Panel {
  static constexpr int length = S::transposed ? Lines : Depth, runs = S::transposed ? Depth : Lines;
  T elements[S::count][runs * length];

  // Swapping 16-byte pieces spreads the rows of an 8x8 matrix over all banks. Padding would too, but asynchronous
  // copies to lines that are not aligned read their sectors twice. Where each four lanes read several pieces of a row
  // for themselves, it is neighbouring rows that must lie furthest apart.
  static FW_INLINE u32 offset(u32 run, u32 along) {
    const u32 plain = run * length + along;
    constexpr int line = 8 * piece<T>;
    const u32 swap = ReadByLanes ? run % 2 * 4 | run & 2 : run % 8;
    return plain ^ (length < line ? plain / line % (length / piece<T>) : swap) * piece<T>;
  }

  // `offset(a + run, b + along)` from `offset(a, b)`, if neither sum has a carry. With constants it is one instruction.
  static FW_INLINE u32 moved(u32 start, u32 run, u32 along) {
    constexpr u32 swapped = 8 * piece<T> - 1;
    return (start ^ offset(run, along) & swapped) + (offset(run, along) & ~swapped);
  }

  // Lines from `lines` on, and K from `end` on, become zeros. If it Prefetches, it only starts to bring them to L2.
  template <int Threads, bool Prefetches, class Body, class Index>
  FW_INLINE void fill(const Body& body, const typename Body::Point& tile, Index line, Index lines, Index k, Index end) {
    constexpr int across = length / S::lanes, vectors = runs * across, own = (vectors + Threads - 1) / Threads;
    constexpr int together = own < 8 ? own : 8;
#pragma unroll 1
    for (int first = 0; first < own; first += together) {
      const auto each_vector = [&](auto use) {
        FW_EACH(i, together) {
          const u32 vector = (first + i) * Threads + threadIdx.x;
          if (vectors % Threads && vector >= vectors) continue;
          const u32 run = vector / across, along = vector % across * S::lanes;
          const Index own_line = line + (S::transposed ? along : run), own_k = k + (S::transposed ? run : along);
          auto at = tile;
          body.place_line(S{}, at, own_line < lines ? own_line : 0);
          body.place_inner(at, own_k);
          use(i, elements[0] + offset(run, along), at, own_line < lines && own_k < end);
        }
      };
      typename S::Loads held[together];
      each_vector([&](int i, T*, const auto& at, bool valid) {
        if (valid && Prefetches) body.fetch(Ahead{}, held[i], at);
        else if (valid) body.fetch(Early{}, held[i], at), body.fetch(Late{}, held[i], at);
      });
      if constexpr (!Prefetches) {
        each_vector([&](int i, T* to, const auto& at, bool valid) { body.put(to, runs * length, held[i], at, valid); });
      }
    }
  }

  // Fills panels of a plain side as `fill` does, from addresses that it works out once. That costs registers, and pays
  // where decoding leaves few instructions to spare. Lines from `lines` on repeat the last one.
  template <int Threads> struct Copier {
    static constexpr int across = Depth / piece<T>, apart = Threads / across, own = (Lines + apart - 1) / apart;
    const T* from[S::count][own];
    u32 along, to;

    template <class Body, class Index>
    FW_INLINE void aim(const Body& body, typename Body::Point at, Index line, Index lines) {
      along = kept(threadIdx.x % across * piece<T>), to = kept(offset(threadIdx.x / across, along));
      body.place_inner(at, along);
      FW_EACH(i, own) {
        body.place_line(S{}, at, min(line + Index(threadIdx.x / across + i * apart), lines - 1));
        FW_EACH(p, S::count) from[p][i] = (const T*)kept(u64(body.source(S{}, p, at)));
      }
    }

    template <class Index> FW_INLINE void fill(Panel& panel, Index k, Index end) const {
      const bool valid = k + Index(along) < end;
      FW_EACH(p, S::count) FW_EACH(i, own) {
        if (Lines % apart && threadIdx.x / across + i * apart >= Lines) continue;
        copy_async16(panel.elements[p] + moved(to, i * apart, 0), from[p][i] + k, valid);
      }
    }
  };

  // The fragments of one product: two for 8 lines, or four for 16.
  template <int Count> FW_INLINE void load(u32 (&parts)[Count], int operand, int line, int k) const {
    const u32 lane = threadIdx.x % 32;
    const auto line_of = [&](u32 matrix) { return line + (Count == 4 ? matrix % 2 * 8 : 0); };
    const auto k_of = [&](u32 matrix) { return k + (Count == 4 ? matrix / 2 : matrix % 2) * piece<T>; };
    if constexpr (S::transposed && !is_half<T>) {  // `load_matrices` transposes only 16-bit elements
      const T* own = elements[operand];
      FW_EACH(i, Count) parts[i] = __float_as_uint(own[offset(k_of(i) + lane % 4, line_of(i) + lane / 4)]);
    } else {
      const u32 own_line = line_of(lane / 8), own_k = k_of(lane / 8), r = lane % 8;
      const u32 row = S::transposed ? offset(own_k + r, own_line) : offset(own_line + r, own_k);
      load_matrices<Count, S::transposed>(parts, elements[operand] + row);
    }
  }
};

// A tile's sums are numbered in fours, as the lanes of mma.sync hold them: by lane, 16 columns, and then 8 rows.
template <int Rows, int Columns, class Body> struct Tile {
  using Index = typename Body::Index;
  typename Body::Point at;
  Index row, column;

  FW_INLINE Tile(const Body& body, Index number) : at{} {
    body.place_tile(at, number);
    row = at.c[Body::row_axis] * Rows, column = at.c[Body::column_axis] * Columns;
  }

  // Calls `use` with the point of sum `i` in a four, if it has one.
  template <class Use> FW_INLINE void at_sum(const Body& body, u32 four, u32 i, Use use) const {
    const Index m = row + four / (2 * Columns) * 8 + four % 4 * 2 + i % 2;
    const Index n = column + four / 32 % (Columns / 16) * 16 + four / 4 % 8 + i / 2 * 8;
    if (m >= body.rows() || n >= body.columns()) return;
    auto point = at;
    body.place_line(typename Body::Left{}, point, m);
    body.place_line(typename Body::Right{}, point, n);
    use(point);
  }
};

// Down x Across warps share a tile; Deep such sets take turns along K. If Grouped, the sums go to scratch.
template <int Rows, int Columns, int Depth, int Stages, int Across, int Deep, int Down, int Blocks, bool Grouped,
          class Body>
FW_INLINE void skinny(const Body& body, u32 block, bool held_back = false) {
  using Index = typename Body::Index;
  using T = typename Body::Element;
  using Four = Pack<float, 4>;
  constexpr int threads = 32 * Across * Deep * Down, products = Body::products, lefts = Body::Left::count;
  constexpr int row_steps = Rows / 8 / Down, column_steps = Columns / 16 / Across, stride = 2 * piece<T>;
  constexpr int owned = Rows * Columns / 4 / Blocks, senders = Blocks * Deep;
  constexpr int codes = Body::codes_in_an_element;  // of the right panel
  struct Stage {
    Panel<T, typename Body::Left, Rows, Depth, (codes > 1)> left;
    Panel<T, typename Body::Right, Columns, Depth / codes> right;
  };
  __shared__ Mailbox mailbox;
  if constexpr (Blocks > 1) {
    if (threadIdx.x == 0) mailbox.open();
    cluster_arrive_relaxed();
  }

  const u32 splits = Grouped ? Blocks * body.groups() : Blocks, rank = block % Blocks;
  const Tile<Rows, Columns, Body> tile(body, block / splits);
  const Index start = min(i64(block % splits) * body.share(), i64(body.depth()));
  const Index end = start + min(body.share(), body.depth() - start);
  Stage* stages = dynamic_shared<Stage>();
  const Index steps = (end - start + Depth - 1) / Depth;
  typename decltype(Stage::left)::template Copier<threads> left_copier;
  typename decltype(Stage::right)::template Copier<threads> right_copier;
  constexpr bool copies_left = codes > 1 && Body::Left::plain;
  const auto fill_left = [&](int stage, Index step) {
    if (step >= steps) return;
    const Index k = start + step * Depth;
    if constexpr (copies_left) left_copier.fill(stages[stage].left, k, end);
    else stages[stage].left.template fill<threads, false>(body, tile.at, tile.row, body.rows(), k, end);
  };
  const auto fill_right = [&](int stage, Index step) {
    if (step >= steps) return;
    const Index k = start / codes + step * (Depth / codes);
    if constexpr (codes > 1) right_copier.fill(stages[stage].right, k, end / codes);
    else stages[stage].right.template fill<threads, false>(body, tile.at, tile.column, body.columns(), k, end);
  };
  typename Body::Extra extras[4];
  const auto fetch_extras = [&](u32 four) {
    if (Grouped || four >= owned) return;
    FW_EACH(i, 4) {
      tile.at_sum(body, rank * owned + four, i, [&](const auto& at) {
        body.fetch(Early{}, extras[i], at);
        body.fetch(Late{}, extras[i], at);
      });
    }
  };

  if constexpr (codes > 1) {
    GroupFactors<Body>{}.prefetch(body, min(Index(Columns), body.columns() - tile.column), [&](int number) {
      auto at = tile.at;
      body.place_line(typename Body::Right{}, at, tile.column + number);
      return at;
    });
  }
  if (held_back) {
#pragma unroll 1
    for (Index k = start; k < minimum<Index>(end, start + (Stages - 1) * Depth); k += Depth) {
      stages->left.template fill<threads, true>(body, tile.at, tile.row, body.rows(), k, end);
      stages->right.template fill<threads, true>(body, tile.at, tile.column, body.columns(), k / codes, end / codes);
    }
    wait_for_previous_kernel();
  }
  launch_dependents();
  // A thread's copies complete in order, so the first step waits for all that start early.
  constexpr int early = Body::Right::constant ? (Stages > 2 ? 2 : 1) : 0;
  if constexpr (codes > 1 && early) right_copier.aim(body, tile.at, tile.column, body.columns());
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) fill_right(stage, stage);
  if constexpr (Blocks > 1) cluster_wait();  // every block's mailbox is open
  wait_for_previous_kernel();
  if constexpr (codes > 1 && !early) right_copier.aim(body, tile.at, tile.column, body.columns());
  if constexpr (copies_left) left_copier.aim(body, tile.at, tile.row, body.rows());
#pragma unroll 1
  for (int stage = 0; stage < Stages - 1; ++stage) {
    fill_left(stage, stage);
    if (stage >= early) fill_right(stage, stage);
    copy_async_commit();
  }
  fetch_extras(threadIdx.x);

  // The columns are the 16 rows of mma.sync, and the rows its 8 columns.
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 across = warp % Across, deep = warp / Across % Deep, top = Down > 1 ? warp / Across / Deep * row_steps : 0;
  float sums[products][column_steps][row_steps][4] = {};
  struct Plain { const Body& body; };
  Choose<(codes > 1), QuantizedShare<Depth / Deep, column_steps, row_steps, Body>, Plain> quantized{body};
  const int own_column = across * column_steps * 16, along = deep * (Depth / Deep);
  if constexpr (codes > 1) quantized.begin(*stages, tile, 8 * top, own_column, along, start + along);
  int stage = 0;
  for (Index step = 0; step < steps; ++step) {
    copy_async_wait<Stages - 2>();
    __syncthreads();
    const int spare = stage ? stage - 1 : Stages - 1;
    fill_left(spare, step + Stages - 1);
    fill_right(spare, step + Stages - 1);
    copy_async_commit();
    if constexpr (codes > 1) {
      const Index k = start + step * Depth + along;
      quantized.multiply(sums, stages[stage], k, k + Depth);
    } else FW_EACH(i, Depth / stride / Deep) {
      const int own_k = (i * Deep + deep) * stride;
      u32 x[lefts][row_steps][2];
      FW_EACH(p, lefts) FW_EACH(m, row_steps) stages[stage].left.load(x[p][m], p, 8 * (top + m), own_k);
      FW_EACH(p, products) FW_EACH(n, column_steps) {
        u32 w[4];
        stages[stage].right.load(w, p, own_column + 16 * n, own_k);
        FW_EACH(m, row_steps) multiply_add<T>(sums[p][n][m], w, x[p % lefts][m]);
      }
    }
    stage = stage + 1 == Stages ? 0 : stage + 1;
  }

  // Each block of the cluster collects a part of the tile. A block on its own does that where the stages were.
  auto* collected = reinterpret_cast<Four(*)[senders][owned]>(stages + (Blocks > 1 ? Stages : 0));
  if constexpr (Blocks == 1) __syncthreads();
  FW_EACH(p, products) FW_EACH(n, column_steps) FW_EACH(m, row_steps) {
    const u32 four = ((top + m) * (Columns / 16) + across * column_steps + n) * 32 + lane;
    Four* to = &collected[p][rank * Deep + deep][four % owned];
    if constexpr (Blocks > 1) mailbox.send(to, four / owned, pack<float>(sums[p][n][m]));
    else *to = pack<float>(sums[p][n][m]);
  }
  if constexpr (Blocks > 1) mailbox.receive(products * sizeof *collected);
  else __syncthreads();

#pragma unroll 1
  for (u32 four = threadIdx.x; four < owned; four += threads) {
    if (four >= threads) fetch_extras(four);
    float totals[4][products] = {};
    FW_EACH(p, products) {
      FW_EACH(sender, senders) {
        const Four sent = collected[p][sender][four];
        FW_EACH(i, 4) totals[i][p] += sent.v[i];
      }
      if constexpr (Grouped) {
        const float own[] = {totals[0][p], totals[1][p], totals[2][p], totals[3][p]};
        store(body.scratch() + (i64(block / Blocks) * products + p) * Rows * Columns + (rank * owned + four) * 4, own);
      }
    }
    if constexpr (!Grouped) {
      FW_EACH(i, 4) {
        tile.at_sum(body, rank * owned + four, i, [&](const auto& at) { body.finish(totals[i], extras[i], at); });
      }
    }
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
    if (threadIdx.x < 32) tile.at_sum(body, (first + threadIdx.x) / 4, threadIdx.x % 4, use);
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

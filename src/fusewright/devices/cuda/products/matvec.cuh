// A matrix times a vector. A block takes one tile of neighbouring outputs.
#ifndef FW_MATVEC_CUH
#define FW_MATVEC_CUH

#include "folding.cuh"
#include "product.cuh"

namespace fw {

// One thread's share of the vector: Chunks pieces at a time. If it Holds all of its pieces, it loads them once.
template <int Threads, int Chunks, bool Holds, class Body> struct VectorShare {
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  static constexpr int reach = Threads * Chunks * Body::lanes;

  const Body& body;
  Point tile;
  typename Body::Row row;
  typename Body::Vector held[Chunks];

  template <class Use> FW_INLINE void each_chunk(Index first, Use use) {
    FW_EACH(c, Chunks) {
      const Index k = first + (c * Threads + threadIdx.x) * Body::lanes;
      if (k < body.depth()) {
        Point at = tile;
        body.place_inner(at, k);
        use(c, k, at);
      }
    }
  }

  template <class Phase> FW_INLINE void fetch(Phase phase, Index first = 0) {
    each_chunk(first, [&](int c, Index, const Point& at) { body.fetch(phase, held[c], at); });
  }

  template <class Pass> FW_INLINE void each_pass(Pass pass) {
    Index first = 0;
    do {
      if constexpr (!Holds) {
        fetch(Early{}, first);
        fetch(Late{}, first);
      }
      pass(first);
      first += reach;
    } while (!Holds && first < body.depth());
  }

  template <int R = 0> FW_INLINE void reduce() {
    if constexpr (R < Body::rounds) {
      each_pass([&](Index first) {
        each_chunk(first, [&](int c, Index, const Point& at) { body.fold(Round<R>{}, held[c], row, at); });
      });
      body.each_fold(Round<R>{}, row, [&](auto fold, auto& x, auto step) {
        x = RowTeam<32, 32, 1>::across_lanes<32>(x, step);
        auto* results = partial_results<Body, decltype(fold), decltype(+x), Threads / 32>();
        if (threadIdx.x % 32 == 0) results[threadIdx.x / 32] = x;
      });
      __syncthreads();
      body.each_fold(Round<R>{}, row, [&](auto fold, auto& x, auto step) {
        const auto* results = partial_results<Body, decltype(fold), decltype(+x), Threads / 32>();
        x = results[0];
        FW_EACH(w, Threads / 32 - 1) x = step(x, results[w + 1]);
      });
      reduce<R + 1>();
    }
  }
};

// Sums each of Count values over the warp. At each step a lane hands half of its values over, so that lane
// i * 32 / Count ends with the sum of value i.
template <int Count, int Distance = 16> FW_INLINE float sum_across_warp(const float (&values)[Count]) {
  if constexpr (Count == 1) {
    return RowTeam<32, 32, 1>::across_lanes<2 * Distance>(values[0], [](float a, float b) { return a + b; });
  } else {
    const bool upper = threadIdx.x & Distance;
    float kept[Count / 2];
    FW_EACH(i, Count / 2) {
      const float low = values[i], high = values[i + Count / 2];
      kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, Distance);
    }
    return sum_across_warp<Count / 2, Distance / 2>(kept);
  }
}

// For a matrix that is contiguous along K. The threads share out K, so each needs only its own piece of the vector.
template <int Threads, int Chunks, bool Holds, int Columns, class Body>
FW_INLINE void matvec(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  constexpr int axis = Body::column_axis, products = Body::products, warps = Threads / 32;
  launch_dependents();

  VectorShare<Threads, Chunks, Holds, Body> vector{body};
  body.place_tile(vector.tile, block);
  // Columns past the end repeat the last one.
  const auto column = [&](Point at, int n) {
    at.c[axis] = min(at.c[axis] * Columns + n, body.columns() - 1);
    return at;
  };
  typename Body::Matrix matrix[Chunks][Columns];
  const auto fetch_matrix = [&](auto phase, Index first) {
    vector.each_chunk(first, [&](int c, Index, const Point& at) {
      FW_EACH(n, Columns) body.fetch(phase, matrix[c][n], column(at, n), vector.row);
    });
  };
  const Point output = column(vector.tile, threadIdx.x);
  const bool finishes = threadIdx.x < Columns && vector.tile.c[axis] * Columns + threadIdx.x < body.columns();
  typename Body::Extra extra;

  if constexpr (Holds) vector.fetch(Early{});
  fetch_matrix(Early{}, 0);
  if (finishes) body.fetch(Early{}, extra, output);
  wait_for_previous_kernel();
  body.choose(vector.row, vector.tile);
  fetch_matrix(Late{}, 0);
  if constexpr (Holds) vector.fetch(Late{});
  if (finishes) body.fetch(Late{}, extra, output);

  vector.reduce();
  float sums[Columns][products][1] = {};
  vector.each_pass([&](Index first) {
    if (first) {
      fetch_matrix(Early{}, first);
      fetch_matrix(Late{}, first);
    }
    vector.each_chunk(first, [&](int c, Index, const Point& at) {
      float x[Body::vectors][Body::lanes];
      body.vector(x, vector.held[c], vector.row, at);
      FW_EACH(n, Columns) body.multiply(sums[n], x, matrix[c][n], vector.row, column(at, n));
    });
  });

  __shared__ float partial[products][warps][Columns];
  FW_EACH(p, products) {
    float own[Columns];
    FW_EACH(n, Columns) own[n] = sums[n][p][0];
    const float sum = sum_across_warp(own);
    if (threadIdx.x % (32 / Columns) == 0) partial[p][threadIdx.x / 32][threadIdx.x % 32 / (32 / Columns)] = sum;
  }
  __syncthreads();
  if (finishes) {
    float totals[products] = {};
    FW_EACH(p, products) FW_EACH(w, warps) totals[p] += partial[p][w][threadIdx.x];
    body.finish(totals, extra, output, vector.row);
  }
}

// For a matrix that is contiguous along N. SideBySide threads cover the tile; such groups, in each of the Blocks of a
// cluster, share out K. The vector goes through shared memory.
template <int Threads, int Chunks, bool Holds, int SideBySide, int InFlight, int Blocks, class Body>
FW_INLINE void matvec_by_columns(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  constexpr int axis = Body::column_axis, products = Body::products, V = Body::matrix_lanes;
  constexpr int columns = SideBySide * V, groups = Threads / SideBySide, warps = Threads / 32;
  launch_dependents();
  if constexpr (Blocks > 1) cluster_arrive_relaxed();

  VectorShare<Threads, Chunks, Holds, Body> vector{body};
  body.place_tile(vector.tile, block / Blocks);
  const int rank = block % Blocks, own = threadIdx.x % SideBySide * V;
  const Index start = rank * body.share(), end = min(start + body.share(), body.depth());
  Point output = vector.tile, mine = vector.tile;
  output.c[axis] = vector.tile.c[axis] * columns + threadIdx.x;
  mine.c[axis] = min(vector.tile.c[axis] * columns + own, body.columns() - V);
  const bool finishes = rank == 0 && threadIdx.x < columns && output.c[axis] < body.columns();
  typename Body::Matrix matrix[InFlight];
  typename Body::Extra extra;
  const auto each_step = [&](Index first, auto use) {
    FW_EACH(i, InFlight) {
      const Index k = first + i * groups + threadIdx.x / SideBySide;
      if (k < end) {
        body.place_inner(mine, k);
        use(i, k);
      }
    }
  };
  const auto fetch_matrix = [&](auto phase, Index first) {
    each_step(first, [&](int i, Index) { body.fetch(phase, matrix[i], mine, vector.row); });
  };

  if constexpr (Holds) vector.fetch(Early{});
  fetch_matrix(Early{}, start);
  if (finishes) body.fetch(Early{}, extra, output);
  if constexpr (Blocks > 1) cluster_wait();  // every block has started
  wait_for_previous_kernel();
  if constexpr (Holds) vector.fetch(Late{});
  body.choose(vector.row, vector.tile);
  fetch_matrix(Late{}, start);
  if (finishes) body.fetch(Late{}, extra, output);

  vector.reduce();
  float* staged = dynamic_shared<float>();
  vector.each_pass([&](Index first) {
    vector.each_chunk(first, [&](int c, Index k, const Point& at) {
      if (k < start || k >= end) return;
      float x[Body::vectors][Body::lanes];
      body.vector(x, vector.held[c], vector.row, at);
      FW_EACH(v, Body::vectors) store(staged + v * body.share() + (k - start), x[v]);
    });
  });
  __syncthreads();

  float sums[products][V] = {};
  for (Index first = start; first < end; first += InFlight * groups) {
    if (first != start) {
      fetch_matrix(Early{}, first);
      fetch_matrix(Late{}, first);
    }
    each_step(first, [&](int i, Index k) {
      float x[Body::vectors][1];
      FW_EACH(v, Body::vectors) x[v][0] = staged[v * body.share() + (k - start)];
      body.multiply(sums, x, matrix[i], vector.row, mine);
    });
  }

  __shared__ float partial[products][warps][columns], of_blocks[products][Blocks][columns];
  FW_EACH(p, products) FW_EACH(l, V) {
#pragma unroll
    for (int distance = 16; distance >= SideBySide; distance /= 2) sums[p][l] += shuffle_xor(sums[p][l], distance);
    if (threadIdx.x % 32 < SideBySide) partial[p][threadIdx.x / 32][own + l] = sums[p][l];
  }
  __syncthreads();
  float totals[products] = {};
  if (threadIdx.x < columns) {
    FW_EACH(p, products) {
      FW_EACH(w, warps) totals[p] += partial[p][w][threadIdx.x];
      if (rank) store_to_block(&of_blocks[p][rank][threadIdx.x], 0, totals[p]);
    }
  }
  if constexpr (Blocks > 1) cluster_sync();
  if (finishes) {
    FW_EACH(p, products) FW_EACH(b, Blocks - 1) totals[p] += of_blocks[p][b + 1][threadIdx.x];
    body.finish(totals, extra, output, vector.row);
  }
}

}  // namespace fw

#endif

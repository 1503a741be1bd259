#ifndef FW_TRANSPOSE_CUH
#define FW_TRANSPOSE_CUH

#include "body.cuh"

namespace fw {

constexpr int tile_side = 64;

// Filled along its rows, N elements at a time, and read down its columns by threads that are ReaderLanes rows apart.
// Each row's packs are permuted so that those threads meet different banks.
template <class T, int N, int ReaderLanes> struct Tile {
  static constexpr int packs = tile_side / N;
  Pack<T, N> data[tile_side][packs];

  static FW_INLINE int place(int row, int pack) {
    constexpr int step = sizeof(T) * N < 4 ? 4 / (sizeof(T) * N) : 1;
    return pack ^ (row / ReaderLanes * step % packs);
  }

  template <int Threads, class Index> FW_INLINE void fill(const T* corner, Index stride, Index rows, Index columns) {
    constexpr int count = tile_side * packs / Threads;
    const int pack = threadIdx.x % packs, first = threadIdx.x / packs;
    Pack<T, N> loaded[count];
    FW_EACH(u, count) {
      const int row = first + u * (Threads / packs);
      loaded[u] = load<N>(corner + (row * stride + pack * N), row < rows && pack * N < columns);
    }
    FW_EACH(u, count) {
      const int row = first + u * (Threads / packs);
      data[row][place(row, pack)] = loaded[u];
    }
  }

  template <class Index> FW_INLINE Held<T> read(Index along, Index across) const {
    const int row = along & (tile_side - 1), column = across & (tile_side - 1);
    return widen(data[row][place(row, column / N)].v[column % N]);
  }
};

template <int Threads, int Group, class Body> FW_INLINE void transpose(const Body& body, u32 block) {
  constexpr int V = Body::lanes, side_by_side = tile_side / V, count = tile_side * side_by_side / Threads;
  __shared__ typename Body::Tiles tiles;
  launch_dependents();

  typename Body::Point corner, at[count];
  body.place(corner, block / Group);
  corner.c[Body::along] *= tile_side;
  corner.c[Body::across] = (corner.c[Body::across] * Group + block % Group) * tile_side;
  bool exists[count];
  FW_EACH(u, count) {
    at[u] = corner;
    at[u].c[Body::along] += threadIdx.x % side_by_side * V;
    at[u].c[Body::across] += threadIdx.x / side_by_side + u * (Threads / side_by_side);
    exists[u] = at[u].c[Body::along] < body.along_extent() && at[u].c[Body::across] < body.across_extent();
  }

  wait_for_previous_kernel();
  typename Body::template Held<V> held[count];
  FW_EACH(u, count) if (exists[u]) body.load(held[u], at[u]);
  body.stage(tiles, corner, body.along_extent() - corner.c[Body::along], body.across_extent() - corner.c[Body::across]);
  __syncthreads();
  FW_EACH(u, count) if (exists[u]) body.store(held[u], tiles, at[u]);
}

}  // namespace fw

#endif

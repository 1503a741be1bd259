// Prefixes of rows. The order of the operations follows from the sizes alone, so every run gives the same bits.
#ifndef FW_SCAN_CUH
#define FW_SCAN_CUH

#include "body.cuh"

namespace fw {

// A row that is cut into pieces takes two launches.
enum class ScanPhase { whole, totals, after_totals };

// Size neighbouring threads hold Count tiles, each thread one value of each. A value is replaced by the fold of `carry`
// and of all the values before it. Gives the fold of everything. All threads of the block must call this together.
template <int Size, class Body, class T, int Count> FW_INLINE T exclusive_prefixes(T (&x)[Count], T carry) {
  constexpr int width = Size < 32 ? Size : 32, warps = Size / 32;
  const int lane = threadIdx.x % 32, member = lane % width;
  T totals[Count];
  FW_EACH(u, Count) {
    T upto = x[u];
#pragma unroll
    for (int distance = 1; distance < width; distance *= 2) {
      const T earlier = shuffle(upto, (lane - distance) & 31);
      if (member >= distance) upto = Body::step(earlier, upto);
    }
    x[u] = width > 1 ? shuffle(upto, (lane - 1) & 31) : upto;
    if (member == 0) x[u] = Body::identity();
    totals[u] = width > 1 ? shuffle(upto, lane - member + width - 1) : upto;
  }
  if constexpr (warps > 1) {
    __shared__ T of_warps[Count][warps];
    const int warp = threadIdx.x / 32;
    if (lane == 0) FW_EACH(u, Count) of_warps[u][warp] = totals[u];
    __syncthreads();
    FW_EACH(u, Count) {
      totals[u] = Body::identity();
      FW_EACH(w, warps) {
        if (w == warp) x[u] = Body::step(totals[u], x[u]);
        totals[u] = Body::step(totals[u], of_warps[u][w]);
      }
    }
    __syncthreads();
  }
  FW_EACH(u, Count) {
    x[u] = Body::step(carry, x[u]);
    carry = Body::step(carry, totals[u]);
  }
  return carry;
}

template <int Size, class Body, class T> FW_INLINE T team_total(T own) {
  T values[] = {own};
  return exclusive_prefixes<Size, Body>(values, Body::identity());
}

template <int Threads, int Size, int Vectors, ScanPhase Phase, class Body>
FW_INLINE void scan(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using T = typename Body::T;
  constexpr int V = Body::lanes;
  launch_dependents();

  // A team past the end still meets the shuffles, with no points of its own.
  const Index team = Index(block) * (Threads / Size) + threadIdx.x / Size, member = threadIdx.x % Size;
  const bool exists = team < body.rows() * body.pieces();
  const Index piece = Phase == ScanPhase::whole || !exists ? 0 : team / body.rows();
  const Index row = exists ? team - piece * body.rows() : 0, begin = piece * body.piece();
  const Index length = exists ? body.count() - begin : 0;
  typename Body::Point at;
  body.place_outer(at, row);
  const auto point = [&](Index vector) -> const typename Body::Point& {
    body.place_inner(at, (begin + vector) * V);
    return at;
  };

  wait_for_previous_kernel();
  T carry = Body::identity();
  if constexpr (Phase == ScanPhase::after_totals) {
#pragma unroll 8
    for (Index other = member; other < piece; other += Size) {
      carry = Body::step(carry, body.totals()[other * body.rows() + row]);
    }
    carry = team_total<Size, Body>(carry);
  }

  for (Index first = 0; first < body.piece(); first += Vectors * Size) {
    typename Body::template Held<V> held[Vectors];
    T x[Vectors][V], before[Vectors];
    const auto vector = [&](int u) { return first + u * Size + member; };
    FW_EACH(u, Vectors) if (vector(u) < length) body.load(held[u], point(vector(u)));
    FW_EACH(u, Vectors) {
      FW_EACH(l, V) x[u][l] = Body::identity();
      if (vector(u) < length) body.terms(held[u], point(vector(u)), x[u]);
      FW_EACH(l, V - 1) x[u][l + 1] = Body::step(x[u][l], x[u][l + 1]);
      before[u] = x[u][V - 1];
    }
    if constexpr (Phase == ScanPhase::totals) {
      FW_EACH(u, Vectors) carry = Body::step(carry, before[u]);
    } else {
      carry = exclusive_prefixes<Size, Body>(before, carry);
      FW_EACH(u, Vectors) {
        FW_EACH(l, V) x[u][l] = Body::step(before[u], x[u][l]);
        if (vector(u) < length) body.store(held[u], point(vector(u)), x[u]);
      }
    }
  }

  if constexpr (Phase == ScanPhase::totals) {
    carry = team_total<Size, Body>(carry);
    if (exists && member == 0) body.totals()[team] = carry;
  } else if (exists && piece == 0 && member == 0) {
    body.store_outer(at);
  }
}

}  // namespace fw

#endif

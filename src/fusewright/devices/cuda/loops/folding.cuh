// Teams of threads that fold together. Every member ends a round with the same result, summed in a fixed order.
#ifndef FW_FOLDING_CUH
#define FW_FOLDING_CUH

#include "body.cuh"

namespace fw {

template <int Number> struct Round {};

// Each fold has shared memory of its own, so that one barrier a round is enough.
template <class Owner, class Fold, class T, int Count> FW_INLINE T* partial_results() {
  __shared__ T results[Count];
  return results;
}

// Size neighbouring threads, in each of the Blocks of a cluster, share a row.
template <int Threads, int Size, int Blocks> struct RowTeam {
  static constexpr bool inner_lanes = true;
  static constexpr int members = Size * Blocks, warps = Size / 32;

  static FW_INLINE int member() { return threadIdx.x % Size + (Blocks > 1 ? cluster_rank() * Size : 0); }
  template <class Index> static FW_INLINE Index group(u32 block) {
    return Index(block / Blocks) * (Threads / Size) + threadIdx.x / Size;
  }
  template <class Body> static FW_INLINE Mailbox* mailboxes() { return partial_results<Body, void, Mailbox, Body::rounds>(); }
  template <class Body> static FW_INLINE void start() {
    if constexpr (Blocks > 1) {
      if (threadIdx.x < Body::rounds) mailboxes<Body>()[threadIdx.x].open();
      cluster_arrive_relaxed();
    }
  }

  template <int Width, class T, class Step> static FW_INLINE T across_lanes(T x, Step step) {
#pragma unroll
    for (int distance = Width / 2; distance; distance /= 2) x = step(x, shuffle_xor(x, distance));
    return x;
  }

  template <int R, class Body> static FW_INLINE void combine(const Body& body, typename Body::Row& row) {
    constexpr int count = warps * Blocks, slots = Threads / 32 * Blocks;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if constexpr (Blocks > 1 && R == 0) cluster_wait();  // every block's mailboxes are open
    u32 bytes = 0;
    body.each_fold(Round<R>{}, row, [&](auto fold, auto& x, auto step) {
      x = across_lanes<(Size < 32 ? Size : 32)>(x, step);
      if constexpr (count > 1) {
        auto* results = partial_results<Body, decltype(fold), decltype(+x), slots>();
        if constexpr (Blocks > 1) {
          if (lane < Blocks) mailboxes<Body>()[R].send(results + cluster_rank() * warps + warp, lane, x);
          bytes += count * sizeof x;
        } else if (lane == 0) {
          results[warp] = x;
        }
      }
    });
    if constexpr (count > 1) {
      if constexpr (Blocks > 1) mailboxes<Body>()[R].receive(bytes);
      else __syncthreads();
      body.each_fold(Round<R>{}, row, [&](auto fold, auto& x, auto step) {
        const auto* results = partial_results<Body, decltype(fold), decltype(+x), slots>() + warp / warps * count;
        x = results[lane % count];
        FW_EACH(i, count / 32 - 1) x = step(x, results[lane + 32 * (i + 1)]);
        x = across_lanes<(count < 32 ? count : 32)>(x, step);
      });
    }
  }
};

// Threads that are SideBySide apart share a vector of columns.
template <int Threads, int SideBySide> struct ColumnTeam {
  static constexpr bool inner_lanes = false;
  static constexpr int members = Threads / SideBySide, warps = Threads / 32;

  static FW_INLINE int member() { return threadIdx.x / SideBySide; }
  template <class Index> static FW_INLINE Index group(u32 block) {
    return Index(block) * SideBySide + threadIdx.x % SideBySide;
  }
  template <class Body> static FW_INLINE void start() {}

  template <int R, class Body> static FW_INLINE void combine(const Body& body, typename Body::Row& row) {
    if constexpr (members > 1) {
      const int column = threadIdx.x % SideBySide, warp = threadIdx.x / 32;
      body.each_fold(Round<R>{}, row, [&](auto, auto& x, auto step) {
        // A vector of results takes much room, so the folds take turns.
        auto* results = partial_results<Body, void, decltype(+x[0]), Body::lanes * warps * SideBySide>();
        __syncthreads();
        FW_EACH(l, Body::lanes) {
#pragma unroll
          for (int distance = 16; distance >= SideBySide; distance /= 2) x[l] = step(x[l], shuffle_xor(x[l], distance));
          if (threadIdx.x % 32 < SideBySide) results[(l * warps + warp) * SideBySide + column] = x[l];
        }
        __syncthreads();
        FW_EACH(l, Body::lanes) {
          x[l] = results[l * warps * SideBySide + column];
          FW_EACH(w, warps - 1) x[l] = step(x[l], results[(l * warps + w + 1) * SideBySide + column]);
        }
      });
    }
  }
};

// One thread's share of a row. If it Holds the row, that is Vectors vectors, which it loads once.
template <class Team, int Vectors, bool Holds, class Body> struct Share {
  using Index = typename Body::Index;
  static constexpr int V = Body::lanes, stride = Team::inner_lanes ? V : 1;

  const Body& body;
  typename Body::Point at;
  typename Body::Row row;
  typename Body::template Held<V> held[Vectors];
  typename Body::template Held<1> end_held;
  Index head, count;  // the points before the first vector, and the vectors
  Index end;          // this thread's point at a ragged end, or -1
  bool exists;

  FW_INLINE const typename Body::Point& point(Index inner) {
    body.place_inner(at, inner);
    return at;
  }

  template <bool Loads, class Use> FW_INLINE void visit(Use use) {
    if constexpr (Body::ragged && Loads) {
      if (end >= 0) body.load(end_held, point(end), row);
    }
    Index first = Team::member();
    do {
      if constexpr (Loads) {
        FW_EACH(u, Vectors) {
          const Index vector = first + u * Team::members;
          if (vector < count) body.load(held[u], point(head + vector * stride), row);
        }
      }
      FW_EACH(u, Vectors) {
        const Index vector = first + u * Team::members;
        if (vector < count) use(held[u], point(head + vector * stride));
      }
      first += Vectors * Team::members;
    } while (!Holds && first < count);
    if constexpr (Body::ragged) {
      if (end >= 0) use(end_held, point(end));
    }
  }

  template <int R> FW_INLINE void rounds() {
    // A team past the end has folded nothing, and an index that it made of that would trap.
    if (exists || !Body::checks_indices) body.begin(Round<R>{}, row, at);
    if constexpr (R < Body::rounds) {
      visit<R == 0 || !Holds>([&](auto& values, const auto& where) { body.fold(Round<R>{}, values, row, where); });
      Team::template combine<R>(body, row);
      rounds<R + 1>();
    } else if constexpr (Body::stores_inner) {
      visit<!Holds>([&](auto& values, const auto& where) { body.store(values, row, where); });
    }
  }
};

template <class Team, int Vectors, bool Holds, class Body> FW_INLINE void folding(const Body& body, u32 block) {
  using Index = typename Body::Index;
  using Mine = Share<Team, Vectors, Holds, Body>;
  launch_dependents();
  Team::template start<Body>();

  // A team past the end still meets the barriers. It repeats the first group, with no inner points and no stores.
  const Index group = Team::template group<Index>(block);
  const bool exists = group < body.groups();
  Mine mine{body};
  body.place_outer(mine.at, exists ? group * (Team::inner_lanes ? 1 : Body::lanes) : 0);
  const Index length = exists ? body.length() : 0;
  mine.exists = exists;
  mine.head = 0;
  if constexpr (Body::ragged) mine.head = exists ? -body.shift(mine.at) & (Body::lanes - 1) : 0;
  mine.count = (length - mine.head) / Mine::stride;
  if constexpr (Body::ragged) {
    const Index end = Team::member() + (Team::member() < mine.head ? 0 : mine.count * Body::lanes);
    mine.end = end < length ? end : -1;
  }

  wait_for_previous_kernel();
  mine.template rounds<0>();
  if (exists && Team::member() == 0) body.store_outer(mine.row, mine.at);
}

}  // namespace fw

#endif

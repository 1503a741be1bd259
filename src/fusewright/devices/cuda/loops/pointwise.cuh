#ifndef FW_POINTWISE_CUH
#define FW_POINTWISE_CUH

#include "body.cuh"

namespace fw {

template <int Threads, int Vectors, class Body> FW_INLINE void pointwise(const Body& body, u32 block) {
  using Index = typename Body::Index;
  constexpr int V = Body::lanes, axis = Body::lane_axis;
  launch_dependents();

  typename Body::Point at[Vectors];
  bool exists[Vectors], whole[Vectors];
  FW_EACH(u, Vectors) {
    const Index slot = (Index(block) * Vectors + u) * Threads + threadIdx.x;
    body.place(at[u], slot);
    at[u].c[axis] *= V;
    whole[u] = exists[u] = slot < body.slots();
    if constexpr (Body::ragged) {
      at[u].c[axis] -= body.shift(at[u]);
      whole[u] = exists[u] && at[u].c[axis] >= 0 && at[u].c[axis] + V <= body.run();
    }
  }

  wait_for_previous_kernel();
  typename Body::template Held<V> held[Vectors];
  FW_EACH(u, Vectors) if (whole[u]) body.load(held[u], at[u]);
  FW_EACH(u, Vectors) if (whole[u]) body.store(held[u], at[u]);

  if constexpr (Body::ragged) {
    FW_EACH(u, Vectors) {
      if (whole[u] || !exists[u]) continue;
#pragma unroll 1
      for (int l = 0; l < V; ++l, ++at[u].c[axis]) {
        if (!inside(at[u].c[axis], body.run())) continue;
        typename Body::template Held<1> one;
        body.load(one, at[u]);
        body.store(one, at[u]);
      }
    }
  }
}

}  // namespace fw

#endif

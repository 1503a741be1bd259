// Hopper's copy engine for tiles, and the barriers in shared memory on which its copies complete.
#ifndef FW_TMA_CUH
#define FW_TMA_CUH

#include "ptx.cuh"

namespace fw {

// True in one lane of a whole warp, the same each time. Unlike a test of the lane, this lets the compiler see that a
// copy is issued once.
FW_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// ---- Barriers. A phase ends when the set number of threads have arrived and all expected bytes have landed.

struct Barrier { u64 state; };

FW_INLINE void barrier_init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Between the initialisation and the block's or the cluster's synchronisation.
FW_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

FW_INLINE void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives at the same barrier of a block of the cluster. This publishes no stores to that block.
FW_INLINE void barrier_arrive_at(Barrier* barrier, int rank) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
               " mbarrier.arrive.shared::cluster.b64 _, [there]; }"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}

// Arrives when this thread's calls of `copy_async16` so far have landed, and does not wait for that.
FW_INLINE void barrier_arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

FW_INLINE void barrier_arrive_expecting(Barrier* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Waits for the end of the latest phase of this parity. On a new barrier, parity 1 counts as ended.
FW_INLINE void barrier_wait(Barrier* barrier, u32 parity) {
  u32 ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  } while (!ended);
}

// ---- Tiles of a tensor of three dimensions, the fastest first. Beyond its ends loads give zeros.

// The launcher encodes it. It must stay among the kernel's arguments.
struct alignas(64) TensorMap { u64 opaque[16]; };

// How soon L2 gives up the lines that a copy touches. A normal copy carries no hint at all: with any hint, blocks that
// load the same tile at the same time get it about a quarter more slowly.
enum class Eviction { normal, first, last };

template <Eviction When> FW_INLINE u64 cache_policy() {
  u64 policy = 0;
  if constexpr (When == Eviction::first) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  if constexpr (When == Eviction::last) asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#define FW_COPY(instruction, operands, ...)                                                            \
  if constexpr (When == Eviction::normal) {                                                            \
    asm volatile(instruction " " operands ";" ::"l"(u64(0)), __VA_ARGS__ : "memory");                  \
  } else {                                                                                             \
    asm volatile(instruction ".L2::cache_hint " operands ", %0;"                                       \
                 ::"l"(cache_policy<When>()), __VA_ARGS__ : "memory");                                 \
  }

FW_INLINE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// The tile lands at the same place in each of the cluster's first `Blocks` blocks, and counts on each one's barrier.
template <Eviction When, int Blocks = 1>
FW_INLINE void load_tile(void* shared, const TensorMap* map, int x, int y, int z, Barrier* barrier) {
  const u32 to = shared_address(shared), counter = shared_address(barrier);
  if constexpr (Blocks == 1) {
    FW_COPY("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[%1], [%2, {%3, %4, %5}], [%6]", "r"(to), "l"(map), "r"(x), "r"(y), "r"(z), "r"(counter))
  } else {
    FW_COPY("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
            "[%1], [%2, {%3, %4, %5}], [%6], %7", "r"(to), "l"(map), "r"(x), "r"(y), "r"(z), "r"(counter),
            "h"(u16((1 << Blocks) - 1)))
  }
}

// Must come between a thread's write to shared memory and a wgmma that reads it, on either side of their barrier.
FW_INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#undef FW_COPY

}  // namespace fw

#endif

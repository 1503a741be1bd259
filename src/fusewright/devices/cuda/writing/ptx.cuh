// Primitives that reach beyond one thread: other kernels, the warp, the cluster, caches and tensor cores.
// Each has a twin in tests/emulation.
#ifndef FW_PTX_CUH
#define FW_PTX_CUH

#include "types.cuh"

namespace fw {

// Before this, a kernel stores nothing and loads only buffers that no step writes.
FW_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
FW_INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Does not return, so the caller keeps nothing alive across the call.
FW_INLINE void trap_out_of_range() {
  __assertfail("index out of range", "fusewright", 0, "a gather or a scatter", 1);
  __trap();
}

template <class T> FW_INLINE void atomic_add(T* target, T x) {
  if constexpr (same<T, i64>) atomicAdd(reinterpret_cast<u64*>(target), u64(x));
  else atomicAdd(target, x);
}

// Adds one, and gives the number from before.
FW_INLINE int take_next(int* counter) { return atomicAdd(counter, 1); }

// ---- The warp. All of its lanes that have not returned must make the same call.

template <class T> FW_INLINE T shuffle(T x, int lane) { return T(__shfl_sync(~0u, x, lane)); }
template <class T> FW_INLINE T shuffle_xor(T x, int mask) { return T(__shfl_xor_sync(~0u, x, mask)); }
FW_INLINE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
FW_INLINE bool any(bool vote) { return __any_sync(~0u, vote); }

// ---- The cluster. Below sm_90 it is one block.
// A block's shared memory may be touched only after a barrier shows that it has started, and until it ends.

#if __CUDA_ARCH__ >= 900
FW_INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread alternates between an arrival and a wait. A relaxed arrival publishes none of its stores.
FW_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
FW_INLINE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FW_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

template <class T> FW_INLINE T* in_block(T* shared, int rank) {
  T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}
#else
FW_INLINE int cluster_rank() { return 0; }
FW_INLINE void cluster_arrive() {}
FW_INLINE void cluster_arrive_relaxed() {}
FW_INLINE void cluster_wait() { __syncthreads(); }
template <class T> FW_INLINE T* in_block(T* shared, int) { return shared; }
#endif

FW_INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

template <class T> FW_INLINE void store_to_block(T* shared, int rank, T x) { *in_block(shared, rank) = x; }

// ---- Memory.

// Aligned to 128 bytes.
template <class T = u8> FW_INLINE T* dynamic_shared() {
  extern __shared__ __align__(128) u8 dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

FW_INLINE u32 shared_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// Counts the bytes that the blocks of a cluster send to this one, for one exchange. A cluster barrier would do too,
// but its fence waits for all of a thread's global accesses. Needs sm_90.
struct Mailbox {
  u64 state;

  // By one thread, before the cluster barrier that precedes any send. That barrier may be relaxed.
  FW_INLINE void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n fence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(this)) : "memory");
  }

  // Stores 4, 8 or 16 bytes at `shared` in the block of this rank.
  template <class T> FW_INLINE void send(T* shared, int rank, T x) {
    u32 to, box;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(shared_address(shared)), "r"(rank));
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(box) : "r"(shared_address(this)), "r"(rank));
    if constexpr (sizeof(T) == 4) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   ::"r"(to), "r"(reinterpret_cast<u32&>(x)), "r"(box) : "memory");
    } else if constexpr (sizeof(T) == 16) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                   ::"r"(to), "r"(x.words[0]), "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), "r"(box) : "memory");
    } else {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                   ::"r"(to), "l"(reinterpret_cast<u64&>(x)), "r"(box) : "memory");
    }
  }

  // By every thread of the cluster.
  FW_INLINE void receive(u32 bytes) {
    const u32 box = shared_address(this);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(box), "r"(bytes) : "memory");
    }
    for (u32 done = 0; !done;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(box) : "memory");
    }
  }
};

// For global memory that is read once and that no running kernel writes. The load is issued where it stands.
template <class T, int N> FW_INLINE Pack<T, N> load_streaming(const Pack<T, N>* global) {
  using P = Pack<T, N>;
  P loaded;
#pragma unroll
  for (int i = 0; i < P::word_count; i += P::width / sizeof(typename P::Word)) {
    auto* w = loaded.words + i;
    const auto from = __cvta_generic_to_global(global->words + i);
    if constexpr (P::width == 16) {
      u64 policy;  // what is read again, such as activations and code, then stays in L2
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from), "l"(policy));
    } else if constexpr (P::width == 8) {
      asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
    } else if constexpr (P::width == 4) {
      asm volatile("ld.global.nc.L1::no_allocate.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
    } else if constexpr (P::width == 2) {
      asm volatile("ld.global.nc.L1::no_allocate.b16 %0, [%1];" : "=h"(w[0]) : "l"(from));
    } else {
      u32 byte;
      asm volatile("ld.global.nc.L1::no_allocate.u8 %0, [%1];" : "=r"(byte) : "l"(from));
      w[0] = u8(byte);
    }
  }
  return loaded;
}

FW_INLINE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Unless `valid`, reads nothing and writes zeros.
template <bool ThroughL1 = false> FW_INLINE void copy_async16(void* shared, const void* global, bool valid) {
  const u32 to = shared_address(shared), bytes = valid ? 16 : 0;
  const u64 from = __cvta_generic_to_global(global);
  if (ThroughL1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

FW_INLINE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's `Pending` latest groups. Other threads see the data after a barrier.
template <int Pending> FW_INLINE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ---- Tensor cores. All 32 lanes take part. Below, g = lane / 4 and t = lane % 4.

// Loads 8x8 matrices of 16-bit elements. Lane 8 * i + r names row r of matrix i, and parts[i] gets its elements
// (g, 2t) and (g, 2t + 1), or those of its transpose.
template <int Count, bool Transposed = false> FW_INLINE void load_matrices(u32 (&parts)[Count], const void* shared) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  const u32 row = shared_address(shared);
#define FW_LOAD_MATRICES(shape, operands, ...)                                                           \
  if constexpr (Transposed) {                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 " operands                       \
                 : __VA_ARGS__ : "r"(row) : "memory");                                                   \
  } else {                                                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " operands                             \
                 : __VA_ARGS__ : "r"(row) : "memory");                                                   \
  }
  if constexpr (Count == 1) {
    FW_LOAD_MATRICES("x1", "{%0}, [%1];", "=r"(parts[0]))
  } else if constexpr (Count == 2) {
    FW_LOAD_MATRICES("x2", "{%0, %1}, [%2];", "=r"(parts[0]), "=r"(parts[1]))
  } else {
    FW_LOAD_MATRICES("x4", "{%0, %1, %2, %3}, [%4];", "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]))
  }
#undef FW_LOAD_MATRICES
}

// C[16][8] += A[16][16] * B[16][8]. a[i] is A[g + 8 * (i % 2)][2t + 8 * (i / 2)] and the next in its row,
// b[i] is B[2t + 8 * i][g] and the next in its column, and c[i] is C[g + 8 * (i / 2)][2t + i % 2].
// With e4m3, which needs sm_89, K is 32 and a register has four neighbours. With tf32, K is 8 and it has one.
template <class T> FW_INLINE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(is_narrow<T> || same<T, tf32>);
#define FW_MMA(k, type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k" k ".row.col.f32." type "." type ".f32 "      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same<T, bf16>) FW_MMA("16", "bf16");
  else if constexpr (same<T, f16>) FW_MMA("16", "f16");
  else if constexpr (same<T, e4m3>) FW_MMA("32", "e4m3");
  else FW_MMA("8", "tf32");
#undef FW_MMA
}

}  // namespace fw

#endif

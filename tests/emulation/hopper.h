// CPU twins of tma.cuh and wgmma.cuh. A load lands at once. A product reads shared memory only at the wait
// that covers it, so that a buffer which is given back too soon shows.
#pragma once

#define FW_TMA_CUH
#define FW_WGMMA_CUH

namespace fw {

struct Barrier { i32 bytes; u32 arrivals : 12, missing : 12, parity : 1; };
// As EmulatedCard packs it.
struct alignas(64) TensorMap { u16* data; i64 offset, sizes[3], strides[2], box[2], swizzled, unused[6]; };
enum class Eviction { normal, first, last };

// The emulator aligns shared memory to less than the card does, so addresses count from the start of the dynamic part.
inline u32 shared_address(const void* shared) { return u32(static_cast<const u8*>(shared) - dynamic_shared()) + 16; }

namespace twin {

inline void* shared_at(u32 address, int rank, bool swizzled = false) {
  return emulation::in_block(dynamic_shared() + ((address ^ swizzled * (address >> 3 & 0x70)) - 16), 2, rank);
}

inline void count(Barrier* own, int rank, int arrivals, int bytes) {
  Barrier& barrier = *static_cast<Barrier*>(emulation::in_block(own, sizeof *own, rank));
  if (barrier.missing < arrivals) emulation::fail("too many arrivals at a barrier");
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing || barrier.bytes) return;
  barrier.missing = barrier.arrivals, barrier.parity ^= 1;
  emulation::wake_sleepers();
}

inline void load_box(u32 address, int rank, const TensorMap& map, int x, int y, int z) {
  if (address % (map.swizzled ? 1024 : 128)) emulation::fail("a tile at shared address %u", address);
  require_aligned(map.data + map.offset, 16);
  for (i64 row = y; row < y + map.box[1]; ++row) {
    for (i64 column = x; column < x + map.box[0]; ++column, address += 2) {
      const bool exists = column < map.sizes[0] && row < map.sizes[1] && z < map.sizes[2];
      u16* global = map.data + map.offset + column + row * map.strides[0] + z * map.strides[1];
      *static_cast<u16*>(shared_at(address, rank, map.swizzled)) = exists ? *global : 0;
    }
  }
}

template <class Work> void defer(const Work& work) {
  static_assert(sizeof work <= emulation::MAX_DEFERRED_BYTES);
  emulation::defer([](const void* own) { (*static_cast<const Work*>(own))(); }, &work, sizeof work);
}

}  // namespace twin

inline bool elect_one() { return twin::lane() == 0; }
inline void barrier_init(Barrier* barrier, int arrivals) { *barrier = {0, u32(arrivals), u32(arrivals), 0}; }
inline void barrier_arrive_at(Barrier* barrier, int rank) { twin::count(barrier, rank, 1, 0); }
inline void barrier_arrive(Barrier* barrier) { barrier_arrive_at(barrier, cluster_rank()); }
inline void barrier_arrive_after_copies(Barrier* barrier) { copy_async_commit(), copy_async_wait<0>(), barrier_arrive(barrier); }
inline void barrier_arrive_expecting(Barrier* barrier, u32 bytes) { twin::count(barrier, cluster_rank(), 1, bytes); }

inline void barrier_wait(Barrier* barrier, u32 parity) {
  while (barrier->parity == parity) emulation::sleep("an mbarrier");
}

inline void fence_barrier_init() {}
inline void fence_async_shared() {}
inline void prefetch_map(const TensorMap*) {}

template <Eviction When, int Blocks = 1>
void load_tile(void* shared, const TensorMap* map, int x, int y, int z, Barrier* barrier) {
  for (int i = 0; i < Blocks; ++i) {
    const int rank = Blocks == 1 ? cluster_rank() : i;
    twin::load_box(shared_address(shared), rank, *map, x, y, z);
    twin::count(barrier, rank, 0, -2 * map->box[0] * map->box[1]);
  }
}

template <int Count> void release_registers() {}
template <int Count> void claim_registers() {}
template <int Count> void wgmma_settle(float (&)[Count]) {}
inline u32 describe(const void* shared) { return shared_address(shared) / 16; }
inline void wgmma_fence() {}
inline void wgmma_commit() { emulation::commit_deferred(); }

template <int Pending> void wgmma_wait() {
  emulation::finish_deferred(Pending);
  __syncwarp();
}

template <class T, bool AcrossA, bool AcrossB, int Count> void wgmma(float (&c)[Count], u32 a, u32 b, bool adds) {
  twin::defer([&c, a, b, adds] {
    const u8* memory = dynamic_shared() - 16;
    const auto element = [=](u32 address, bool across, int line, int k) {
      address += across ? (line / 64 * 64 + k) * 128 + line % 64 * 2 : line * 128 + 2 * k;
      return widen(*reinterpret_cast<const T*>(memory + (address ^ (address >> 3 & 0x70))));
    };
    for (int i = 0; i < Count; ++i) {
      const int row = threadIdx.x / 32 % 4 * 16 + twin::lane() / 4 + i / 2 % 2 * 8;
      const int column = i / 4 * 8 + twin::lane() % 4 * 2 + i % 2;
      c[i] = adds ? c[i] : 0.0f;
      for (int k = 0; k < 16; ++k) c[i] += element(16 * a, AcrossA, row, k) * element(16 * b, AcrossB, column, k);
    }
  });
}

template <class T, int Count> void wgmma_from_registers(float (&c)[Count], const u32 (&a)[4], u32 b) {
  // One piece of work for each of the lane's two rows, whose 16 elements the lanes of its quad hold.
  for (int r = 0; r < 2; ++r) {
    struct { u32 words[8]; } row;
    for (int i = 0; i < 8; ++i) row.words[i] = shuffle(a[i / 4 * 2 + r], twin::lane() / 4 * 4 + i % 4);
    twin::defer([&c, row, b, r] {
      const u8* memory = dynamic_shared() - 16;
      for (int i = 0; i < Count / 2; ++i) {
        const int column = i / 2 * 8 + twin::lane() % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k) {
          const u32 address = 16 * b + (column / 64 * 64 + k) * 128 + column % 64 * 2;
          const float right = widen(*reinterpret_cast<const T*>(memory + (address ^ (address >> 3 & 0x70))));
          c[i / 2 * 4 + 2 * r + i % 2] += widen_half<T>(row.words[k / 2], k % 2) * right;
        }
      }
    });
  }
}

}  // namespace fw

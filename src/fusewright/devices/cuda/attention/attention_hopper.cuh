// Attention for many queries on Hopper. One warpgroup copies tiles of keys and of values into a ring in shared memory.
// Two others take 64 rows each. While the tensor cores add one step's values, they work out the next step's weights.
//
// The copies take their addresses from the functor, a row at a time, so they serve any strides and pages of any size.
#ifndef FW_ATTENTION_HOPPER_CUH
#define FW_ATTENTION_HOPPER_CUH

#include "rows.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace fw {

template <int Keys, int Slots, class Body> struct Ring {
  using T = typename Body::Element;
  static constexpr int rows = 128, depths = (Body::depth + 63) / 64, widths = (Body::width + 63) / 64;
  // The lines of wgmma.cuh. A tile has the first 64 columns of all its rows, then the next 64, and so on.
  using Line = Pack<T, 8>[8];

  struct Shared {
    Line queries[depths][rows];
    Line slots[Slots][(depths > widths ? depths : widths) * Keys];
    Barrier full[Slots], empty[Slots], queries_full[2];
  };

  Shared& shared;
  int slot = 0;
  u32 parity = 0;

  static FW_INLINE Shared& allocate() {
    u8* start = dynamic_shared();
    return *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));
  }

  FW_INLINE void advance() {
    if (++slot == Slots) slot = 0, parity ^= 1;
  }

  // Eight threads copy a row, whose pieces of 64 columns lie `gap` lines apart. Past Length, the row gets zeros.
  template <int Length> static FW_INLINE void copy_row(Line* tile, int line, int gap, const T* from, bool valid) {
    const int piece = threadIdx.x % 8;
    FW_EACH(c, (Length + 63) / 64) {
      const bool inside = 64 * c + 64 <= Length || 64 * c + 8 * piece < Length;
      copy_async16(&tile[c * gap + line][piece ^ line % 8], from + 64 * c + 8 * piece, valid && inside);
    }
  }

  // By a whole warp, once its copies have landed.
  static FW_INLINE void announce(Barrier* barrier) {
    fence_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
  }

  // By a consumer's warp: waits for the next tile, and gives its slot.
  FW_INLINE int take() {
    const int taken = slot;
    barrier_wait(&shared.full[slot], parity);
    advance();
    return taken;
  }

  FW_INLINE void give_back(int taken) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(&shared.empty[taken]);
  }
};

// The tiles go round in the order of their use: the first keys, then each step's keys before the last step's values.
template <int Keys, int Slots, class Body, class Block>
FW_INLINE void copy_tiles(Ring<Keys, Slots, Body> ring, const Block& block, Span keys, Span seen) {
  using Tiles = Ring<Keys, Slots, Body>;
  const Body& body = block.body;
  const auto at = block.at(0);
  int landing = -1;
  const auto copy = [&](int first, bool values) {
    typename Body::Page pages[Keys / 16];
    FW_EACH(i, Keys / 16) pages[i] = body.page(at, minimum<int>(first + 16 * i + threadIdx.x / 8, keys.end - 1));
    barrier_wait(&ring.shared.empty[ring.slot], ring.parity ^ 1);
    auto* tile = ring.shared.slots[ring.slot];
    FW_EACH(i, Keys / 16) {
      const int row = 16 * i + threadIdx.x / 8, key = first + row, page = body.checked(pages[i]);
      const int line = LaneRows<1, Keys, Body>::place_of_key(row);
      const bool valid = key < keys.end && page >= 0 && (!Body::has_begin || key >= seen.begin);
      // The lines of values run across the sum, so their columns go on after every 64 keys.
      const int value_line = line / 64 * 64 * Tiles::widths + line % 64;
      if (values) Tiles::template copy_row<Body::width>(tile, value_line, 64, body.value(at, key, 0, page), valid);
      else Tiles::template copy_row<Body::depth>(tile, line, Keys, body.key(at, key, 0, page), valid);
    }
    copy_async_commit();
    copy_async_wait<1>();
    if (landing >= 0) Tiles::announce(&ring.shared.full[landing]);
    landing = ring.slot;
    ring.advance();
  };
#pragma unroll 1
  for (int first = keys.begin; first < keys.end + Keys; first += Keys) {
    if (first < keys.end) copy(first, false);
    if (first > keys.begin) copy(first - Keys, true);
  }
  copy_async_wait<0>();
  Tiles::announce(&ring.shared.full[landing]);
}

template <bool Split, int Keys, int Slots, class Body, class Block>
FW_INLINE void attend_to_tiles(Ring<Keys, Slots, Body> ring, const Block& block, Span keys, int group) {
  using T = typename Body::Element;
  using Tiles = Ring<Keys, Slots, Body>;
  using Lane = LaneRows<1, Keys, Body>;
  constexpr int line = 128 / 16;  // in the units of a descriptor
  FW_EACH(i, 4) {
    const int row = 64 * group + 16 * i + threadIdx.x % 128 / 8;
    Tiles::template copy_row<Body::depth>(ring.shared.queries[0], row, Tiles::rows, block.body.query(block.at(row)), true);
  }
  copy_async_commit();
  Lane lane(block, 64 * group + threadIdx.x / 32 % 4 * 16);
  float sums[1][8 * Tiles::widths][4] = {};
  typename Lane::Scores scores;
  u32 weights[Keys / 16][4];
  auto& all_sums = reinterpret_cast<float (&)[32 * Tiles::widths]>(sums);
  auto& all_scores = reinterpret_cast<float (&)[Keys / 2]>(scores);

  const u32 queries = describe(ring.shared.queries[0][64 * group]);
  const auto start_scores = [&] {
    const int slot = ring.take();
    const u32 tile = describe(ring.shared.slots[slot]);
    wgmma_fence();
    FW_EACH(d, (Body::depth + 15) / 16) {
      const u32 left = queries + d / 4 * Tiles::rows * line + d % 4 * 2, right = tile + d / 4 * Keys * line + d % 4 * 2;
      wgmma<T, false, false>(all_scores, left, right, d > 0);
    }
    wgmma_commit();
    return slot;
  };
  const auto start_sums = [&] {
    const int slot = ring.take();
    const u32 tile = describe(ring.shared.slots[slot]);
    wgmma_fence();
    FW_EACH(n, Keys / 16) wgmma_from_registers<T>(all_sums, weights[n], tile + (n / 4 * 64 * Tiles::widths + n % 4 * 16) * line);
    wgmma_commit();
    return slot;
  };
  const auto weigh = [&](int slot, int first, auto fade) {
    wgmma_settle(all_scores);
    ring.give_back(slot);
    lane.adjust(scores, first, [&] { return lane.masks(first); });
    lane.weigh(scores, fade);
  };
  const auto end_sums = [&](int slot) {
    wgmma_wait<0>();
    wgmma_settle(all_sums);
    ring.give_back(slot);
  };
  const auto round_weights = [&] {
    FW_EACH(n, Keys / 16) FW_EACH(i, 4) weights[n][i] = narrow_pair<T>(all_scores[8 * n + 2 * i], all_scores[8 * n + 2 * i + 1]);
  };

  copy_async_wait<0>();
  Tiles::announce(&ring.shared.queries_full[group]);
  barrier_wait(&ring.shared.queries_full[group], 0);
  if (keys.begin < keys.end) {
    const int first_slot = start_scores();
    wgmma_wait<0>();
    weigh(first_slot, keys.begin, [](int, int, float) {});
    round_weights();
#pragma unroll 1
    for (int first = keys.begin + Keys; first < keys.end; first += Keys) {
      const int keys_slot = start_scores(), values_slot = start_sums();
      wgmma_wait<1>();
      float fades[2];
      bool fading = false;
      weigh(keys_slot, first, [&](int, int r, float factor) { fades[r] = factor, fading = true; });
      end_sums(values_slot);
      if (fading) FW_EACH(i, 32 * Tiles::widths) all_sums[i] *= fades[i / 2 % 2];
      round_weights();
    }
    end_sums(start_sums());
  }
  lane.template write<Split>(block, sums, 0);
}

// If Split, the keys may be split, and the sums then go to scratch.
template <int Keys, int Slots, int Together, bool Split, class Body>
FW_INLINE void attention_hopper(const Body& body, u32 number) {
  using Tiles = Ring<Keys, Slots, Body>;
  launch_dependents();
  wait_for_previous_kernel();
  const RowBlock<Tiles::rows, Together, Body> block(body, number, Split ? body.splits() : 1);
  if (!block.has(0)) return;
  const Span seen = block.template seen_by_any<Tiles::rows>(0), keys = block.template share<Keys>(seen);
  const Tiles ring{Tiles::allocate()};
  const int group = shuffle(int(threadIdx.x / 128), 0), consumers = block.has(64) ? 2 : 1;
  if (threadIdx.x == 0) {
    FW_EACH(i, Slots) barrier_init(&ring.shared.full[i], 4), barrier_init(&ring.shared.empty[i], 4 * consumers);
    FW_EACH(i, 2) barrier_init(&ring.shared.queries_full[i], 4);
    fence_barrier_init();
  }
  __syncthreads();
  if (group == 0) {
    release_registers<56>();
    if (keys.begin < keys.end) copy_tiles(ring, block, keys, seen);
  } else {
    claim_registers<224>();
    if (group <= consumers) attend_to_tiles<Split>(ring, block, keys, group - 1);
  }
}

}  // namespace fw

#endif

// Attention for many queries on Hopper. A block stays on its multiprocessor, and takes one tile of 128 rows after another.
//
// One warp plans the next tile, one has the copy engine bring keys and values into a ring in shared memory, and two copy
// queries. All four run ahead. Two warpgroups take 64 rows each. While the tensor cores add one step's values, a warpgroup
// works out the next step's weights.
#ifndef FW_ATTENTION_HOPPER_CUH
#define FW_ATTENTION_HOPPER_CUH

#include "rows.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace fw {

// With two Seats for queries, those of the next rows arrive while the present ones are still needed.
template <int Keys, int Slots, int Seats, class Body> struct Ring {
  using T = typename Body::Element;
  static constexpr int rows = 128, depths = (Body::depth + 63) / 64, widths = (Body::width + 63) / 64;
  // The lines of wgmma.cuh. Queries and keys have the first 64 columns of all their rows, then the next 64, and so on.
  // The lines of values run across the sum, so their columns go on after every 64 keys.
  using Line = Pack<T, 8>[8];
  static_assert(!Body::crossed || Keys == 64, "keys that are weighted must also lie as values do");
  static_assert(!Body::crossed || Slots % 2 == 0, "a step's values must follow its keys");

  struct Handover { Barrier full, empty; };
  struct Shared {
    Line queries[Seats][1 + Body::crossed][depths][rows];
    Line slots[Slots][(depths > widths ? depths : widths) * Keys];
    Barrier full[Slots], empty[Slots], turns[2];
    Handover handovers[Seats][2];
    // The next tile. Rows that have no splits mean that there are no more.
    Handover plan;
    RowPlace<typename Body::Index> planned_rows;
    StepPlace planned_step;
    u32 unread[32];  // see `prefetch_l1`
  };

  Shared& shared;
  int slot = 0, seat = 0;
  u32 parity = 0, queries_parity = 0, turn_parity = 0;

  static FW_INLINE Shared& allocate() {
    u8* start = dynamic_shared();
    return *reinterpret_cast<Shared*>(start + (-shared_address(start) & 1023));
  }

  FW_INLINE void open() const {
    FW_EACH(i, Slots) barrier_init(&shared.full[i], 1), barrier_init(&shared.empty[i], 8);
    FW_EACH(i, 2) {
      FW_EACH(s, Seats) barrier_init(&shared.handovers[s][i].full, 1), barrier_init(&shared.handovers[s][i].empty, 4);
      barrier_init(&shared.turns[i], 4);
    }
    // Every lane that reads the plan arrives for itself. Racecheck reports a race if one arrives for its warp.
    barrier_init(&shared.plan.full, 1), barrier_init(&shared.plan.empty, 11 * 32);
    fence_barrier_init();
  }

  FW_INLINE void advance() {
    if (++slot == Slots) slot = 0, parity ^= 1;
  }

  FW_INLINE Handover& handover(int group) const { return shared.handovers[seat][group]; }

  FW_INLINE void change_seats() {
    if (++seat == Seats) seat = 0, queries_parity ^= 1;
  }

  // By a consumer's warp: waits for the next tile, and gives its slot.
  FW_INLINE int take() {
    const int taken = slot;
    barrier_wait(&shared.full[slot], parity);
    advance();
    return taken;
  }

  static FW_INLINE void arrive(Barrier& barrier) {
    if (threadIdx.x % 32 == 0) barrier_arrive(&barrier);
  }
};

// By a whole warp. A lane copies one box of keys, which lies within a page. The tiles go round in the order of their use:
// each step's keys before the values of the step before, or if `crossed` before its own.
//
// A map has the rows of one head, or of one page. Its third dimension steps by 16 bytes, so it reaches any of those. A
// box that is not needed, or whose page does not exist, is taken from below the map, which gives zeros.
template <class Tiles, int Keys, class Body> FW_INLINE void copy_tiles(Tiles& ring, Steps<Keys, Body> step) {
  constexpr int box = Body::box;
  const Body& body = step.body;
  const int lane = threadIdx.x % 32, row = lane * box;
  const auto page_of = [&](int first) { return body.page(step.at, minimum(first + row, step.end - 1)); };
  const auto copy = [&](int first, int page, bool values) {
    const int key = first + row, height = Body::paged ? Body::page_size : int(body.keys());
    const int y = page < 0 || key >= step.end ? height : Body::paged ? key % height : key;
    const int z = values ? body.value_place(step.at, maximum(page, 0)) : body.key_place(step.at, maximum(page, 0));
    const bool across = values && !Body::crossed;
    const int pieces = values ? Tiles::widths : Tiles::depths;
    auto* to = ring.shared.slots[ring.slot] + (across ? row / 64 * 64 * pieces + row % 64 : row);
    Barrier* full = &ring.shared.full[ring.slot];
    barrier_wait(&ring.shared.empty[ring.slot], ring.parity ^ 1);
    if (row == 0) barrier_arrive_expecting(full, pieces * Keys * sizeof *to);
    __syncwarp();
    if (row < Keys) {
      FW_EACH(c, pieces) {
        load_tile<Eviction::normal>(to + c * (across ? 64 : Keys), body.maps + values, 64 * c, y, z, full);
      }
    }
    ring.advance();
  };
  int before = -1, page_before = 0;
  auto listed = page_of(step.first);
#pragma unroll 1
  while (step.more()) {
    const int first = step.first, page = body.checked(listed);
    step.next();
    listed = page_of(step.first);
    copy(first, page, false);
    if (Body::crossed) copy(first, page, true);
    else if (before >= 0) copy(before, page_before, true);
    body.prefetch(step.at, minimum<int>(first + lane * (Keys / 32), step.end - 1), ring.shared.unread + lane);
    before = first, page_before = page;
  }
  if (!Body::crossed) copy(before, page_before, true);
}

// By a whole warp: the 64 rows of one warpgroup. Eight lanes copy a row.
template <class Body, class Tiles, class Block> FW_INLINE void copy_queries(Tiles& ring, const Block& block, int group) {
  const int piece = threadIdx.x % 8;
  auto& handover = ring.handover(group);
  barrier_wait(&handover.empty, ring.queries_parity ^ 1);
#pragma unroll 4
  for (int row = 64 * group + threadIdx.x % 32 / 8; row < 64 * group + 64; row += 4) {
    const auto at = block.at(row);
    FW_EACH(which, 1 + Body::crossed) FW_EACH(c, (Body::depth + 63) / 64) {
      const auto* from = (which ? block.body.crossing(at) : block.body.query(at)) + 64 * c + 8 * piece;
      const bool inside = 64 * c + 64 <= Body::depth || 64 * c + 8 * piece < Body::depth;
      copy_async16(&ring.shared.queries[ring.seat][which][c][row][piece ^ row % 8], from, inside);
    }
  }
  copy_async_commit();
  copy_async_wait<0>();
  fence_async_shared();
  __syncwarp();
  ring.arrive(handover.full);
  ring.change_seats();
}

// The warpgroups start their products in turn, so that one works out weights while the other's are running.
template <bool Split, class Tiles, class Block, int Keys, class Body>
FW_INLINE void attend_to_tiles(Tiles& ring, const Block& block, Steps<Keys, Body> step, int group) {
  using T = typename Body::Element;
  using Lane = LaneRows<1, Keys, false, Body>;
  using Flat = float[Keys / 2];
  constexpr int line = 128 / 16;  // in the units of a descriptor
  auto& shared = ring.shared;
  Lane lane(block, 64 * group + threadIdx.x / 32 % 4 * 16);
  lane.load_rows();
  float sums[1][8 * Tiles::widths][4] = {};
  typename Lane::Scores scores, crosses;
  u32 weights[Keys / 16][4];
  auto& all_sums = reinterpret_cast<float (&)[32 * Tiles::widths]>(sums);
  Flat &all_scores = reinterpret_cast<Flat&>(scores), &all_crosses = reinterpret_cast<Flat&>(crosses);
  int keys_slot, values_slot;

  const auto multiply = [&](Flat& products, int which, int slot) {
    const u32 queries = describe(shared.queries[ring.seat][which][0][64 * group]), tile = describe(shared.slots[slot]);
    FW_EACH(d, (Body::depth + 15) / 16) {
      const u32 left = queries + d / 4 * Tiles::rows * line + d % 4 * 2, right = tile + d / 4 * Keys * line + d % 4 * 2;
      wgmma<T, false, false>(products, left, right, d > 0);
    }
  };
  const auto start_scores = [&] {
    keys_slot = ring.take();
    // A shuffle tells the compiler that the lanes agree, so that it does not move each descriptor between registers.
    if constexpr (Body::crossed) keys_slot = shuffle(keys_slot, 0), ring.take();
    wgmma_fence();
    multiply(all_scores, 0, keys_slot);
    if constexpr (Body::crossed) multiply(all_crosses, 1, keys_slot + 1);
    wgmma_commit();
  };
  // The rest of a sequence's last page may hold anything, and even a weight of 0 would not hide a NaN. Every warp clears
  // all of it, so that none waits for another.
  const auto clear_rest_of_page = [&] {
    const int length = block.span(block.at(block.end - block.first - 1)).end - (step.first - Keys);
    if (length >= Keys || length % Body::box == 0) return;
    for (int row = length + threadIdx.x % 32 / 8; row < (length / Body::box + 1) * Body::box; row += 4) {
      FW_EACH(c, Tiles::widths) shared.slots[values_slot][(row / 64 * Tiles::widths + c) * 64 + row % 64][threadIdx.x % 8] = {};
    }
    fence_async_shared();
    __syncwarp();
  };
  const auto start_sums = [&](bool is_last) {
    if constexpr (!Body::crossed) values_slot = ring.take();
    if (Body::paged && is_last) clear_rest_of_page();
    const u32 tile = describe(shared.slots[values_slot]);
    wgmma_fence();
    FW_EACH(n, Keys / 16) wgmma_from_registers<T>(all_sums, weights[n], tile + (n / 4 * 64 * Tiles::widths + n % 4 * 16) * line);
    wgmma_commit();
  };
  const auto weigh = [&](auto fade) {
    wgmma_settle(all_scores);
    if constexpr (Body::crossed) wgmma_settle(all_crosses);
    ring.arrive(shared.empty[keys_slot + Body::crossed]);
    const int first = step.first;
    const bool needs_mask = step.needs_mask();
    step.next();
    if (!step.more()) ring.arrive(ring.handover(group).empty);
    lane.adjust(scores, Body::crossed ? crosses : scores, first, needs_mask, [&] { return lane.masks(first); });
    lane.weigh(scores, fade);
  };
  const auto end_sums = [&] {
    wgmma_wait<0>();
    wgmma_settle(all_sums);
    ring.arrive(shared.empty[values_slot]);
  };
  const auto round_weights = [&] {
    FW_EACH(n, Keys / 16) FW_EACH(i, 4) weights[n][i] = narrow_pair<T>(all_scores[8 * n + 2 * i], all_scores[8 * n + 2 * i + 1]);
    if constexpr (Body::crossed) values_slot = keys_slot;
  };

  barrier_wait(&ring.handover(group).full, ring.queries_parity);
  if (!step.more()) {
    ring.arrive(ring.handover(group).empty);
  } else {
    start_scores();
    wgmma_wait<0>();
    weigh([](int, int, float) {});
    round_weights();
#pragma unroll 1
    while (step.more()) {
      barrier_wait(&shared.turns[group], (ring.turn_parity ^= 1) ^ group);
      start_scores(), start_sums(false);
      ring.arrive(shared.turns[group ^ 1]);
      wgmma_wait<1>();
      float fades[2];
      bool fading = false;
      weigh([&](int, int r, float factor) { fades[r] = factor, fading = true; });
      end_sums();
      if (fading) FW_EACH(i, 32 * Tiles::widths) all_sums[i] *= fades[i / 2 % 2];
      round_weights();
    }
    start_sums(true), end_sums();
  }
  ring.change_seats();
  lane.template write<Split>(block, sums, 0);
}

// By a whole warp. The tiles of rows come last first, which is longest first under a causal mask, and are dealt out back
// and forth. Where their lengths follow no such rule, a block draws the next from a counter when it begins the one before.
template <int Keys, bool Split, class Block, class Tiles, class Body>
FW_INLINE void plan_tiles(Tiles& ring, const Body& body, u32 own) {
  auto& shared = ring.shared;
  const bool leads = threadIdx.x % 32 == 0;
  const u32 resident = body.resident();
  u32 parity = 1;
#pragma unroll 1
  for (u32 round = 0, number = own; number < u32(body.blocks()); ++round) {
    Block block(body, number, Split ? body.splits() : 1);
    const Span keys = block.template share<Keys, Body::paged ? Body::box : 1>(block.template seen_by_any<Tiles::rows>(0));
    if (block.has(0)) {
      const Steps<Keys, Body> step(body, block.at(0), keys);
      barrier_wait(&shared.plan.empty, parity);
      if (leads) shared.planned_rows = block, shared.planned_step = step;
      __syncwarp();
      ring.arrive(shared.plan.full);
      parity ^= 1;
    }
    if constexpr (Body::draws) {
      barrier_wait(&shared.plan.empty, parity);
      number = shuffle(leads ? take_next(reinterpret_cast<int*>(body.scratch())) : 0, 0);
    } else {
      number = (round + 1) * resident + (round % 2 ? own : resident - 1 - own);
    }
  }
  barrier_wait(&shared.plan.empty, parity);
  if (leads) shared.planned_rows.splits = 0;
  ring.arrive(shared.plan.full);
}

// The launch before one whose blocks draw their rows. Each block begins with the rows of its own number.
template <class Body> FW_INLINE void start_drawing(const Body& body, u32) {
  launch_dependents();
  wait_for_previous_kernel();
  *reinterpret_cast<int*>(body.scratch()) = body.resident();
}

// If Split, the keys may be split, and the sums then go to scratch.
template <int Keys, int Slots, int Seats, int Together, bool Split, class Body>
FW_INLINE void attention_hopper(const Body& body, u32 own) {
  using Tiles = Ring<Keys, Slots, Seats, Body>;
  using Block = RowBlock<Tiles::rows, Together, Body>;
  Tiles ring{Tiles::allocate()};
  if (threadIdx.x == 0) ring.open();
  if (threadIdx.x < 2) prefetch_map(body.maps + threadIdx.x);
  __syncthreads();
  launch_dependents();
  wait_for_previous_kernel();

  const auto each_tile = [&](auto visit) {
#pragma unroll 1
    for (u32 parity = 0;; parity ^= 1) {
      barrier_wait(&ring.shared.plan.full, parity);
      const Block block(body, ring.shared.planned_rows);
      const StepPlace step = ring.shared.planned_step;
      if (any(block.splits == 0)) break;
      barrier_arrive(&ring.shared.plan.empty);
      visit(block, Steps<Keys, Body>(body, block.at(0), step));
    }
  };
  const int warp = shuffle(int(threadIdx.x / 32), 0);
  if (warp < 4) {
    release_registers<56>();
    if (warp == 3) plan_tiles<Keys, Split, Block>(ring, body, own);
    else each_tile([&](const Block& block, const auto& step) {
      if (warp < 2) copy_queries<Body>(ring, block, warp);
      else if (step.more()) copy_tiles(ring, step);
    });
  } else {
    claim_registers<224>();
    each_tile([&](const Block& block, const auto& step) { attend_to_tiles<Split>(ring, block, step, warp / 4 - 1); });
  }
}

}  // namespace fw

#endif

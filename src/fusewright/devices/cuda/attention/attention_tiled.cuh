// Attention for many queries, or over many keys, on any card.
#ifndef FW_ATTENTION_TILED_CUH
#define FW_ATTENTION_TILED_CUH

#include "flash.cuh"

namespace fw {

// If Split, the keys may be split, and the sums then go to scratch.
template <int Teams, int Sets, int Slices, int Keys, int Stages, int Together, bool Split, class Body>
FW_INLINE void attention_tiled(const Body& body, u32 number) {
  using Tiles = Flash<Teams, Sets, Slices, Keys, Stages, Body>;
  launch_dependents();
  if constexpr (!Body::settled) wait_for_previous_kernel();
  RowBlock<Tiles::rows, Together, Body> block(body, number, Split ? body.splits() : 1);
  const Span seen = block.template seen_by_any<Tiles::rows>(0), keys = block.template share<Keys>(seen);
  if (Body::paged && !block.has(0)) return wait_for_previous_kernel();
  Tiles own;
  typename Tiles::Lane lane(block, 16 * Sets * own.team);
  const Span needed = block.template seen_by_any<16 * Sets>(lane.first_row);
  const auto at = block.at(0);

  // Each step's pages are loaded a step before it is fetched, and nothing waits for them until then.
  typename Body::Page pages[Tiles::passes] = {};
  const auto look_up = [&](int first) {
    FW_EACH(i, Tiles::passes) {
      if (const int key = first + Tiles::copied_row(i); Body::paged && key < keys.end) pages[i] = body.page(at, key);
    }
  };
  look_up(keys.begin);

  wait_for_previous_kernel();
  for (int row = threadIdx.x / 8; row < Tiles::rows; row += Tiles::rows_a_pass) {
    const auto query = block.at(row);
    own.copy_query(0, row, [&](int column) { return body.query(query, column); });
    if constexpr (Body::crossed) own.copy_query(1, row, [&](int column) { return body.crossing(query, column); });
  }
  lane.load_rows();
  const auto fetch = [&](int stage, int first) {
    FW_EACH(i, Tiles::passes) {
      const int row = Tiles::copied_row(i), key = minimum(first + row, keys.end - 1), found = body.checked(pages[i]);
      const bool valid = first + row < keys.end && found >= 0 && (!Body::has_begin || key >= seen.begin);
      const auto from_key = [&](int column) { return body.key(at, key, column, maximum(found, 0)); };
      own.copy_key(stage, row, valid, from_key, [&](int column) { return body.value(at, key, column, maximum(found, 0)); });
    }
    look_up(first + Keys);
  };
  own.stream({body, at, keys}, fetch, [&](int stage, const Steps<Keys, Body>& step) {
    const int first = step.first;
    if (Slices == 1 && (first >= needed.end || (Body::has_begin && first + Keys <= needed.begin))) return;
    // A mask in memory is loaded while the tensor cores work.
    typename Tiles::Lane::Masks loaded;
    if constexpr (Body::mask_is_loaded) loaded = lane.masks(first);
    typename Tiles::Scores scores = {}, crosses = {};
    own.score(stage, false, scores);
    if constexpr (Body::crossed) own.score(stage, true, crosses);
    lane.adjust(scores, crosses, first, step.needs_mask(), [&] { return Body::mask_is_loaded ? loaded : lane.masks(first); });
    lane.weigh(scores, [&](int s, int r, float factor) { own.fade(s, r, factor); });
    own.add_values(stage, scores);
  });
  lane.template write<Split>(block, own.sums, 16 * Tiles::widths * own.slice);
}

}  // namespace fw

#endif

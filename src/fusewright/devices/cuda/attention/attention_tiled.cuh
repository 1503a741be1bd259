// Attention for many queries, or over many keys. A block takes neighbouring rows that share a key head, and all of that
// head's keys or one split of them.
#ifndef FW_ATTENTION_TILED_CUH
#define FW_ATTENTION_TILED_CUH

#include "flash.cuh"

namespace fw {

// The keys that some neighbouring rows see: those that all of them do, and those that any does.
struct Sight { int fewest, most; };

template <class Body> FW_INLINE Sight sight_of(const Body& body, typename Body::Index row, int count) {
  using Index = typename Body::Index;
  const Index keys = body.keys(), queries = body.queries();
  if (row >= body.rows()) return {0, 0};
  if constexpr (!Body::causal) return {int(keys), int(keys)};
  const Index first = row % queries, end = first + minimum<Index>(count, body.rows() - row);
  return {int(minimum<Index>(end > queries ? 1 : first + 1, keys)), int(minimum(minimum(end, queries), keys))};
}

// If Split, the sums go to scratch.
template <int Teams, int Sets, int Slices, int Keys, int Stages, bool Split, class Body>
FW_INLINE void attention_tiled(const Body& body, u32 block) {
  using Tiles = Flash<Teams, Sets, Slices, Keys, Stages, Body>;
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  constexpr int L = Body::mask_lanes;
  // Otherwise the scale is applied before the mask.
  constexpr bool plain = same<typename Body::Mask, bool> && Body::positive;
  launch_dependents();

  // Later rows may have more keys, so they go first.
  const Index splits = Split ? body.splits() : 1, number = body.blocks() - 1 - block, split = number % splits;
  const Index head = number / splits / body.tiles(), first_row = number / splits % body.tiles() * Tiles::rows;
  // Rows past the last repeat it.
  const auto at_row = [&](int row) {
    Point at{};
    body.place_head(at, head);
    body.place_row(at, minimum<Index>(first_row + row, body.rows() - 1));
    return at;
  };
  Tiles own;
  const Point at = at_row(0);
  const int keys = sight_of(body, first_row, Tiles::rows).most;
  const int share = (keys + Keys * splits - 1) / (Keys * splits) * Keys;
  const int begin = split * share, end = minimum(begin + share, keys);
  const Sight seen = sight_of(body, first_row + 16 * Sets * own.team, 16 * Sets);
  Point rows[Sets][2];
  int ends[Sets][2];
  FW_EACH(s, Sets) FW_EACH(r, 2) {
    rows[s][r] = at_row(own.own_row(s, r));
    ends[s][r] = Body::causal ? minimum<Index>(rows[s][r].c[Body::query_axis] + 1, body.keys()) : body.keys();
  }

  wait_for_previous_kernel();
  for (int row = threadIdx.x / 8; row < Tiles::rows; row += Tiles::rows_a_pass) {
    const Point query = at_row(row);
    own.copy_query(row, [&](int column) { return body.query(query, column); });
  }
  const auto fetch = [&](int stage, int first) {
    FW_EACH(i, Tiles::passes) {
      const int row = Tiles::copied_row(i), key = minimum(first + row, end - 1);
      const auto from_key = [&](int column) { return body.key(at, key, column); };
      own.copy_key(stage, row, first + row < end, from_key, [&](int column) { return body.value(at, key, column); });
    }
  };
  own.stream(begin, end, fetch, [&](int stage, int first) {
    if (Slices == 1 && first >= seen.most) return;
    Pack<typename Body::Mask, L> mask[Sets][2][Tiles::run / L];
    if constexpr (Body::masked) {
      FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, Tiles::run / L) {
        const int key = first + own.own_keys() + j * L;
        mask[s][r][j] = load<L>(body.mask(rows[s][r], key), key < body.keys());
      }
    }
    typename Tiles::Scores scores = {};
    own.score(stage, scores);
    const float scale = Body::scale() * LOG2_E;
    Tiles::each(scores, [&](float& score, int s, int r, int j) {
      const float term = Body::masked ? as_power(lane(mask[s][r][j / L], j % L)) : 0.0f;
      if constexpr (!plain) score = ::fmaf(score, scale, term);
      else if (term != 0.0f) score = term;
    });
    if (first + Keys > seen.fewest) own.cut(scores, ends, first);
    own.weigh(scores, plain ? scale : 1.0f);
    own.add_values(stage, scores);
  });

  FW_EACH(s, Sets) FW_EACH(r, 2) {
    const float weight = own.total_of(s, r);
    const Index row = first_row + own.own_row(s, r);
    if (row >= body.rows()) continue;
    if constexpr (Split) own.write_partial(partial_of(body, head, row, split), s, r, weight);
    else own.write(body.result(rows[s][r]), s, r, inverse_of(weight));
  }
}

}  // namespace fw

#endif

// Paged attention on the tensor cores. A block takes neighbouring rows of one sequence that share a head of the cache,
// and all of that head's keys or one split of them.
#ifndef FW_PAGED_TILED_CUH
#define FW_PAGED_TILED_CUH

#include "paged.cuh"

namespace fw {

// A sequence's blocks begin at (its first row + Slack * its number) / rows. That leaves room for a ragged last block of
// each, so the host needs no lengths.
template <int Teams, int Sets, int Slices, int Keys, int Stages, int Slack, class P>
FW_INLINE void paged_tiled(const P& p) {
  using Tiles = Flash<Teams, Sets, Slices, Keys, Stages, P>;
  launch_dependents();
  wait_for_previous_kernel();

  // Later rows have more keys, so they go first.
  const u32 block = gridDim.x - 1 - blockIdx.x, splits = p.splits;
  const int head = block % P::heads, split = block / P::heads % splits, tile = block / P::heads / splits;
  const auto first_tile = [&](int sequence) {
    return int((i64(p.start(sequence)) * P::group + i64(sequence) * Slack) / Tiles::rows);
  };
  const int sequence = find_sequence(p, [&](int other) { return first_tile(other) <= tile; });
  const int start = p.start(sequence), first_row = (tile - first_tile(sequence)) * Tiles::rows;
  const int last_row = (p.start(sequence + 1) - start) * P::group - 1;
  if (first_row < 0 || first_row > last_row) return;
  // Rows past the last repeat it.
  const auto token_of = [&](int row) { return start + minimum(row, last_row) / P::group; };
  const auto head_of = [&](int row) { return head * P::group + row % P::group; };

  Tiles own;
  for (int row = threadIdx.x / 8; row < Tiles::rows; row += Tiles::rows_a_pass) {
    const int token = token_of(first_row + row), query_head = head_of(first_row + row);
    own.copy_query(row, [&](int column) { return p.query(token, query_head, column); });
  }

  const int keys = p.visible(sequence, token_of(first_row + Tiles::rows - 1));
  const int share = (keys + Keys * splits - 1) / (Keys * splits) * Keys;
  const int begin = split * share, end = minimum(begin + share, keys);
  // Each tile's pages are loaded a step before it is fetched, and nothing waits for them until then.
  typename P::Page pages[Tiles::passes];
  const auto look_up = [&](int first) {
    FW_EACH(i, Tiles::passes) {
      const int key = first + Tiles::copied_row(i);
      pages[i] = -1;
      if (key < end) pages[i] = *p.entry(sequence, key);
    }
  };
  const auto fetch = [&](int stage, int first) {
    FW_EACH(i, Tiles::passes) {
      const int row = Tiles::copied_row(i), found = p.checked(pages[i]), page = maximum(found, 0);
      const auto *key = p.cached_k(page, first + row, head), *value = p.value(page, first + row, head);
      const auto from_key = [&](int column) { return key + column; };
      own.copy_key(stage, row, found >= 0, from_key, [&](int column) { return value + column; });
    }
    look_up(first + Keys);
  };
  look_up(begin);

  const int team_row = first_row + 16 * Sets * own.team;
  int ends[Sets][2];
  FW_EACH(s, Sets) FW_EACH(r, 2) ends[s][r] = p.visible(sequence, token_of(first_row + own.own_row(s, r)));
  const int unmasked = p.visible(sequence, token_of(team_row));
  const int needed = team_row > last_row ? 0 : p.visible(sequence, token_of(team_row + 16 * Sets - 1));
  const float scale = float(p.scale) * LOG2_E;
  own.stream(begin, end, fetch, [&](int stage, int first) {
    if (Slices == 1 && first >= needed) return;
    typename Tiles::Scores scores = {};
    own.score(stage, scores);
    if (first + Keys > unmasked) own.cut(scores, ends, first);
    own.weigh(scores, scale);
    own.add_values(stage, scores);
  });

  FW_EACH(s, Sets) FW_EACH(r, 2) {
    const float weight = own.total_of(s, r);
    const int row = first_row + own.own_row(s, r);
    if (row > last_row) continue;
    if (splits == 1) own.write(p.result(token_of(row), head_of(row)), s, r, inverse_of(weight));
    else own.write_partial(partial(p, token_of(row), head_of(row), split), s, r, weight);
  }
}

}  // namespace fw

#endif

// What the templates for many queries share: which rows a block takes, and the softmax of a lane's rows. A row is one
// query of one head.
#ifndef FW_ROWS_CUH
#define FW_ROWS_CUH

#include "softmax.cuh"

namespace fw {

// Sums are rescaled only once a weight would pass 2 to this power, which is rare after the first keys.
constexpr float MAX_LOG_WEIGHT = 8.0f;

// Neighbouring rows that share their keys, and all of those keys or one split of them. Neighbouring blocks take the same
// rows of Together heads. Over a paged cache, a whole warp must construct this, after the previous kernel has ended.
template <int Rows, int Together, class Body> struct RowBlock {
  using Index = typename Body::Index;
  using Point = typename Body::Point;

  const Body& body;
  Index splits, split, head, first, end;
  int sequence = 0;
  bool is_padding = false;  // no sequence owns the rows, so they see no key

  FW_INLINE RowBlock(const Body& of, u32 block, Index all_splits) : body(of), splits(all_splits) {
    // Later rows may have more keys, so they go first.
    const Index number = body.blocks() - 1 - block, rest = number / splits / Together, tile = rest % body.tiles();
    split = number % splits, head = rest / body.tiles() * Together + number / splits % Together;
    if constexpr (Body::paged) {
      // The tokens fall into runs: the padding before the sequences, each sequence, and the padding after them. Each run
      // is given slack for a last tile that is not full, so the host can count the tiles without knowing the lengths.
      const int runs = body.sequences() + 2;
      const auto row_of = [&](int run) { return run == 0 ? 0 : run == runs ? body.rows() : body.start(run - 1) * Body::group; };
      const auto tile_of = [&](int run) { return (row_of(run) + i64(run) * Body::slack) / Rows; };
      const int run = last_reached(runs, [&](int other) { return tile_of(other) <= tile; });
      first = row_of(run) + (tile - tile_of(run)) * Rows, end = tile < tile_of(run) ? first : row_of(run + 1);
      is_padding = run == 0 || run == runs - 1, sequence = is_padding ? 0 : run - 1;
    } else {
      first = tile * Rows, end = body.rows();
    }
  }

  FW_INLINE bool has(int row) const { return first + row < end; }

  // Rows past the last repeat it.
  FW_INLINE Point at(int row) const {
    Point found{};
    found.c[BATCH_AXIS] = sequence;
    body.place_head(found, head);
    body.place_row(found, minimum<Index>(first + row, end - 1));
    return found;
  }

  FW_INLINE Span span(const Point& row) const { return is_padding ? Span{0, 0} : body.span(row); }

  // By a whole warp: the keys that any of `Count` rows sees.
  template <int Count> FW_INLINE Span seen_by_any(int row) const {
    if (!has(row)) return {0, 0};
    if constexpr (!Body::has_begin && !Body::has_end) return span(at(0));
    Span all{0x7fffffff, 0};
    FW_EACH(i, (Count + 31) / 32) {
      const Span own = span(at(row + minimum<int>(32 * i + threadIdx.x % 32, Count - 1)));
      if (own.begin < own.end) all = {minimum(all.begin, own.begin), maximum(all.end, own.end)};
    }
    return hull(all);
  }

  // This split's share of `seen`, in steps of Keys. It begins where the functor's vectors may.
  template <int Keys> FW_INLINE Span share(Span seen) const {
    const int begin = Body::has_begin ? seen.begin / Body::lanes * Body::lanes : 0;
    const int length = (seen.end - begin + Keys * splits - 1) / (Keys * splits) * Keys, own = begin + split * length;
    return {own, minimum(own + length, seen.end)};
  }
};

// In a step of Keys keys, a lane has the scores of two rows in each of Sets sets of 16, as the tensor cores leave them.
// The keys lie in shared memory in such an order that the lane's are neighbours, so it reads a mask in wide accesses.
template <int Sets, int Keys, class Body> struct LaneRows {
  static constexpr int run = Keys / 4, L = Body::lanes;
  // Whether the scale can wait for the exponential, where it costs nothing.
  static constexpr bool scales_late = same<typename Body::Mask, bool> && (Body::rescored ? Body::moderate : Body::positive);
  using Scores = float[Sets][Keys / 8][4];
  struct Masks { Pack<typename Body::Mask, L> of[Sets][2][run / L]; };

  const Body& body;
  int first_row;  // of the warp, within the block
  typename Body::Point rows[Sets][2];
  Span spans[Sets][2];
  Span uncut, unmasked;  // the keys that lie in the spans of all the warp's rows, and those that the mask leaves them all
  float top[Sets][2], total[Sets][2] = {};  // tops are in powers of two

  static FW_INLINE int place_of_key(u32 key) { return key % run / 2 * 8 + key / run * 2 + key % 2; }
  static FW_INLINE int own_keys() { return threadIdx.x % 4 * run; }
  FW_INLINE int own_row(int s, int r) const { return first_row + 16 * s + 8 * r + threadIdx.x % 32 / 4; }

  template <class Block> FW_INLINE LaneRows(const Block& block, int first) : body(block.body), first_row(first) {
    uncut = unmasked = {0, 0x7fffffff};
    const auto both = [](Span a, Span b) { return Span{maximum(a.begin, b.begin), minimum(a.end, b.end)}; };
    FW_EACH(s, Sets) FW_EACH(r, 2) {
      rows[s][r] = block.at(own_row(s, r));
      spans[s][r] = block.span(rows[s][r]);
      top[s][r] = -infinity<float>();
      uncut = both(uncut, spans[s][r]);
      if constexpr (Body::has_unmasked) unmasked = both(unmasked, body.unmasked(rows[s][r]));
    }
    if constexpr (Body::has_begin || Body::has_end) uncut = overlap(uncut);
    if constexpr (Body::has_unmasked) unmasked = overlap(unmasked);
  }

  // Calls `use(score, s, r, j)` for row `own_row(s, r)` and key `own_keys() + j` of the step.
  template <class Use> static FW_INLINE void each(Scores& scores, Use use) {
    FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, run) use(scores[s][j / 2][2 * r + j % 2], s, r, j);
  }

  FW_INLINE bool needs_mask(int first) const { return Body::masked && !(Body::has_unmasked && unmasked.covers(first, Keys)); }

  FW_INLINE Masks masks(int first) const {
    Masks found;
    FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, run / L) {
      const int key = first + own_keys() + j * L;
      found.of[s][r][j] = body.template mask<L>(rows[s][r], key, key < body.keys());
    }
    return found;
  }

  // Applies the score function, the mask that `get_masks` gives, and the spans.
  template <class GetMasks> FW_INLINE void adjust(Scores& scores, int first, GetMasks get_masks) const {
    if constexpr (Body::rescored) {
      FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, run / L) {
        float x[L];
        FW_EACH(l, L) x[l] = scores[s][(j * L + l) / 2][2 * r + (j * L + l) % 2] * Body::scale();
        body.rescore(rows[s][r], first + own_keys() + j * L, x);
        FW_EACH(l, L) scores[s][(j * L + l) / 2][2 * r + (j * L + l) % 2] = Body::moderate ? x[l] : as_power(x[l]);
      }
    }
    const float scale = Body::rescored ? (Body::moderate ? LOG2_E : 1.0f) : Body::scale() * LOG2_E;
    if (needs_mask(first)) {
      const Masks mask = get_masks();
      each(scores, [&](float& score, int s, int r, int j) {
        const float term = as_power(lane(mask.of[s][r][j / L], j % L));
        if constexpr (!same<typename Body::Mask, bool>) score = ::fmaf(score, scale, term);
        else score = term != 0.0f ? term : scales_late ? score : score * scale;
      });
    } else if constexpr (!scales_late) {
      each(scores, [&](float& score, int, int, int) { score *= scale; });
    }
    if (!uncut.covers(first, Keys)) {
      each(scores, [&](float& score, int s, int r, int j) {
        const int key = first + own_keys();
        if (j >= spans[s][r].end - key || (Body::has_begin && j < spans[s][r].begin - key)) score = -infinity<float>();
      });
    }
  }

  // Turns adjusted scores into weights. Where a row's top grows, it calls `fade(s, r, factor)` to rescale the sums.
  template <class Fade> FW_INLINE void weigh(Scores& scores, Fade fade) {
    const float scale = !scales_late ? 1.0f : Body::rescored ? LOG2_E : Body::scale() * LOG2_E;
    float highest[Sets][2] = {};
    bool grows = false;
    each(scores, [&](float& score, int s, int r, int j) { highest[s][r] = j ? ::fmaxf(highest[s][r], score) : score; });
    FW_EACH(s, Sets) FW_EACH(r, 2) grows |= (highest[s][r] *= scale) > top[s][r] + MAX_LOG_WEIGHT;
    if (any(grows)) FW_EACH(s, Sets) FW_EACH(r, 2) {
      float x = ::fmaxf(highest[s][r], top[s][r]);
      FW_EACH(i, 2) x = ::fmaxf(x, shuffle_xor(x, 1 << i));
      const float factor = fast_exp2(top[s][r] - shift_for(x));
      top[s][r] = x, total[s][r] *= factor;
      fade(s, r, factor);
    }
    each(scores, [&](float& score, int s, int r, int) {
      total[s][r] += score = fast_exp2(::fmaf(score, scale, -shift_for(top[s][r])));
    });
  }

  // By the whole warp. `sums` holds its rows' columns from `first_column` on. With several splits they go to scratch.
  template <bool Split, class Block, int Eights>
  FW_INLINE void write(const Block& block, const float (&sums)[Sets][Eights][4], int first_column) const {
    FW_EACH(s, Sets) FW_EACH(r, 2) {
      float weight = total[s][r];
      FW_EACH(i, 2) weight += shuffle_xor(weight, 1 << i);
      if (!block.has(own_row(s, r))) continue;
      const auto each_pair = [&](float factor, auto use) {
        FW_EACH(w, Eights) {
          const int column = first_column + 8 * w + threadIdx.x % 4 * 2;
          const float pair[2] = {sums[s][w][2 * r] * factor, sums[s][w][2 * r + 1] * factor};
          if constexpr (Body::width % 2) {
            FW_EACH(i, 2) if (const float one[1] = {pair[i]}; column + i < Body::width) use(column + i, one);
          } else if (column < Body::width) {
            use(column, pair);
          }
        }
      };
      if (Split && block.splits > 1) {
        float* to = partial_of(body, block.head, block.first + own_row(s, r), block.split);
        each_pair(1.0f, [&](int column, const auto& x) { store(to + column, x); });
        if (first_column == 0 && threadIdx.x % 4 == 0) to[Body::width] = top[s][r], to[Body::width + 1] = weight;
      } else {
        const float log_total = log_of_total(top[s][r], weight);
        each_pair(inverse_of(weight), [&](int column, const auto& x) { body.finish(rows[s][r], column, x, log_total); });
      }
    }
  }
};

}  // namespace fw

#endif

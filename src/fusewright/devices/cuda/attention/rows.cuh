// What the templates for many queries share: which rows a block takes, and the softmax of a lane's rows. A row is one
// query of one head.
#ifndef FW_ROWS_CUH
#define FW_ROWS_CUH

#include "softmax.cuh"

namespace fw {

// Sums are rescaled only once a weight would pass 2 to this power, which is rare after the first keys.
constexpr float MAX_LOG_WEIGHT = 8.0f;

// Splitting the keys of many rows pays only if each split gets this many.
constexpr int MANY_ROWS = 64, MIN_KEYS_OF_MANY_ROWS = 1024;

template <class Index> struct RowPlace {
  Index splits, split, head, first, end;
  int sequence;
  bool is_padding;  // no sequence owns the rows, so they see no key
};

// Neighbouring rows that share their keys, and all of those keys or one split of them. Neighbouring blocks take the same
// rows of Together heads. Over a paged cache, a whole warp must construct this, after the previous kernel has ended.
template <int Rows, int Together, class Body> struct RowBlock : RowPlace<typename Body::Index> {
  using Place = RowPlace<typename Body::Index>;
  using Place::splits, Place::split, Place::head, Place::first, Place::end, Place::sequence, Place::is_padding;
  using Index = typename Body::Index;
  using Point = typename Body::Point;

  const Body& body;

  FW_INLINE RowBlock(const Body& of, const Place& place) : Place(place), body(of) {}

  FW_INLINE RowBlock(const Body& of, u32 block, Index all_splits) : Place{all_splits}, body(of) {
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

  // This split's share of `seen`, in steps of Keys. It begins at a multiple of Grain, where the functor's vectors may.
  // If there are too few keys to split, the first split takes them all, and the others are left with no rows.
  template <int Keys, int Grain = 1> FW_INLINE Span share(Span seen) {
    if (Body::paged && Rows >= MANY_ROWS && splits > 1 && seen.end - seen.begin <= MIN_KEYS_OF_MANY_ROWS) {
      splits = 1, end = split ? first : end;
    }
    constexpr int grain = Body::sighted || Body::whole_steps ? Keys : Grain > Body::lanes ? Grain : Body::lanes;
    const int begin = Body::has_begin ? seen.begin / grain * grain : 0;
    const int length = (seen.end - begin + Keys * splits - 1) / (Keys * splits) * Keys, own = begin + split * length;
    return {own, minimum(own + length, seen.end)};
  }
};

struct StepPlace {
  int first, end;
  u32 wanted, whole;  // for this step and those after it, as far as they are known
  int known;
};

// By a whole warp: walks a block's keys in steps, and leaves out the steps that the mask hides.
template <int Keys, class Body> struct Steps : StepPlace {
  const Body& body;
  typename Body::Point at;

  FW_INLINE Steps(const Body& of, const typename Body::Point& row, const StepPlace& place)
      : StepPlace(place), body(of), at(row) {}

  FW_INLINE Steps(const Body& of, const typename Body::Point& row, Span keys)
      : StepPlace{keys.begin, keys.end}, body(of), at(row) { skip_hidden(); }

  FW_INLINE bool more() const { return first < end; }
  FW_INLINE bool needs_mask() const { return Body::masked && !(whole & 1); }
  FW_INLINE void next() { move(), skip_hidden(); }
  FW_INLINE void move() { first += Keys, wanted >>= 1, whole >>= 1, --known; }

  FW_INLINE void skip_hidden() {
    if constexpr (Body::sighted) {
      for (; more(); move()) {
        if (known == 0) {
          const int sight = body.sight(at, minimum<int>(first + threadIdx.x % 32 * Keys, end - 1));
          wanted = ballot(sight != 0), whole = ballot(sight == 2), known = 32;
        }
        if (wanted & 1) break;
      }
    }
  }
};

// In a step of Keys keys, a lane has the scores of two rows in each of Sets sets of 16, as the tensor cores leave them.
// With Runs, the keys lie in shared memory in such an order that the lane's are neighbours, so it reads a mask in wide
// accesses. Otherwise it has two of every eight.
template <int Sets, int Keys, bool Runs, class Body> struct LaneRows {
  static constexpr int run = Keys / 4, L = Body::lanes;
  // Whether the scale can wait for the exponential, where it costs nothing.
  static constexpr bool scales_late = same<typename Body::Mask, bool> && (Body::rescored ? Body::moderate : Body::positive);
  using Scores = float[Sets][Keys / 8][4];
  struct Masks { Pack<typename Body::Mask, L> of[Sets][2][run / L]; };

  const Body& body;
  int first_row;  // of the warp, within the block
  typename Body::Row rows[Sets][2];
  Span spans[Sets][2];
  Span uncut;  // the keys that lie in the spans of all the warp's rows
  float top[Sets][2], total[Sets][2] = {};  // tops are in powers of two

  static FW_INLINE int place_of_key(u32 key) { return key % run / 2 * 8 + key / run * 2 + key % 2; }
  // The lane's key number j of a step is `own_keys() + key_after(j)`.
  static FW_INLINE int own_keys() { return threadIdx.x % 4 * (Runs ? run : 2); }
  static FW_INLINE int key_after(int j) { return Runs ? j : j / 2 * 8 + j % 2; }
  FW_INLINE int own_row(int s, int r) const { return first_row + 16 * s + 8 * r + threadIdx.x % 32 / 4; }

  template <class Block> FW_INLINE LaneRows(const Block& block, int first) : body(block.body), first_row(first) {
    uncut = {0, 0x7fffffff};
    FW_EACH(s, Sets) FW_EACH(r, 2) {
      rows[s][r] = {block.at(own_row(s, r))};
      spans[s][r] = block.span(rows[s][r]);
      top[s][r] = -infinity<float>();
      uncut = {maximum(uncut.begin, spans[s][r].begin), minimum(uncut.end, spans[s][r].end)};
    }
    if constexpr (Body::has_begin || Body::has_end) uncut = overlap(uncut);
  }

  // After the previous kernel has ended.
  FW_INLINE void load_rows() { FW_EACH(s, Sets) FW_EACH(r, 2) rows[s][r] = body.row(rows[s][r]); }

  static FW_INLINE float& score_at(Scores& scores, int s, int r, int j) { return scores[s][j / 2][2 * r + j % 2]; }

  // Calls `use(score, s, r, j)` for row `own_row(s, r)` and the lane's key number j.
  template <class Use> static FW_INLINE void each(Scores& scores, Use use) {
    FW_EACH(s, Sets) FW_EACH(r, 2) FW_EACH(j, run) use(score_at(scores, s, r, j), s, r, j);
  }

  FW_INLINE Masks masks(int first) const {
    Masks found;
    FW_EACH(j, run / L) FW_EACH(s, Sets) FW_EACH(r, 2) {
      const int key = first + own_keys() + key_after(j * L);
      found.of[s][r][j] = body.template mask<L>(rows[s][r], key, Body::whole_steps || key < body.keys());
    }
    return found;
  }

  // Applies the score function, the mask that `get_masks` gives, and the spans. Without a softmax this leaves weights.
  template <class GetMasks>
  FW_INLINE void adjust(Scores& scores, Scores& crosses, int first, bool needs_mask, GetMasks get_masks) const {
    const float hidden = Body::softmax ? -infinity<float>() : 0.0f;
    if constexpr (Body::rescored) {
      FW_EACH(j, run / L) FW_EACH(s, Sets) FW_EACH(r, 2) {
        float x[L], y[L];
        FW_EACH(l, L) x[l] = score_at(scores, s, r, j * L + l) * Body::scale(), y[l] = score_at(crosses, s, r, j * L + l);
        body.rescore(rows[s][r], first + own_keys() + key_after(j * L), x, y);
        FW_EACH(l, L) score_at(scores, s, r, j * L + l) = Body::moderate || !Body::softmax ? x[l] : as_power(x[l]);
      }
    }
    constexpr bool scales = Body::softmax && !scales_late;
    const float scale = Body::rescored ? (Body::moderate ? LOG2_E : 1.0f) : Body::scale() * LOG2_E;
    if (needs_mask) {
      const Masks mask = get_masks();
      each(scores, [&](float& score, int s, int r, int j) {
        const auto term = lane(mask.of[s][r][j / L], j % L);
        if constexpr (same<typename Body::Mask, bool>) score = !term ? hidden : scales ? score * scale : score;
        else score = ::fmaf(score, scale, as_power(term));
      });
    } else if constexpr (scales) {
      each(scores, [&](float& score, int, int, int) { score *= scale; });
    }
    if (!uncut.covers(first, Keys)) {
      each(scores, [&](float& score, int s, int r, int j) {
        const int key = first + own_keys(), after = key_after(j);
        if (after >= spans[s][r].end - key || (Body::has_begin && after < spans[s][r].begin - key)) score = hidden;
      });
    }
  }

  // Turns adjusted scores into weights. Where a row's top grows, it calls `fade(s, r, factor)` to rescale the sums.
  template <class Fade> FW_INLINE void weigh(Scores& scores, Fade fade) {
    if constexpr (!Body::softmax) return;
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
      const bool exists = block.has(own_row(s, r));
      const auto each_pair = [&](float factor, auto use) {
        if (exists) FW_EACH(w, Eights) {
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
        if (exists && first_column == 0 && threadIdx.x % 4 == 0) to[Body::width] = top[s][r], to[Body::width + 1] = weight;
      } else {
        if (Split && body.splits() > 1 && exists && first_column == 0 && threadIdx.x % 4 == 0) {
          partial_of(body, block.head, block.first + own_row(s, r), 0)[Body::width + 1] = FINISHED;
        }
        const float log_total = log_of_total(top[s][r], weight), factor = Body::softmax ? inverse_of(weight) : 1.0f;
        const auto finish = [&](int column, const auto& x) { body.finish(rows[s][r], column, x, log_total); };
        if constexpr (Body::width % 4) each_pair(factor, finish);
        else each_four(sums[s], r, factor, [&](int column, const auto& x) {
          if (exists && first_column + column < Body::width) finish(first_column + column, x);
        });
      }
    }
  }

  // Neighbouring lanes swap pairs of columns, so that the four lanes of a row store a whole sector of 16-bit results.
  template <int Eights, class Use> static FW_INLINE void each_four(const float (&sums)[Eights][4], int r, float factor, Use use) {
    const bool odd = threadIdx.x % 2;
    FW_EACH(w, Eights / 2) {
      float four[4];
      FW_EACH(i, 2) {
        const float low = sums[2 * w][2 * r + i] * factor, high = sums[2 * w + 1][2 * r + i] * factor;
        const float other = shuffle_xor(odd ? low : high, 1);
        four[i] = odd ? other : low, four[2 + i] = odd ? high : other;
      }
      use(16 * w + 8 * odd + threadIdx.x % 4 / 2 * 4, four);
    }
  }
};

}  // namespace fw

#endif

// Attention of a block of queries that share their keys and values, with the softmax kept up as the keys come.
//
// The queries are the columns of both products. So keys and values are multiplied as they lie, and each lane has the
// softmax of one query.
#pragma once
#include "attention.h"
#include "blocked.h"

namespace fw {

// As in attention.py. Both are whole tiles and whole vectors on every target.
constexpr int FLASH_QUERIES = 128, FLASH_KEYS = 96, SIGHTED_KEYS = 64;

namespace {  // kernels differ in their vectors, so they must not share these functions

// Lies in a thread's workspace. Keys, values, the mask and the score function are reached through functions, as in attention.h.
template <int Depth, int Width> struct Flash {
  static constexpr int depth = (Depth + 15) / 16 * 16, width = (Width + 15) / 16 * 16, panels = FLASH_QUERIES / PANEL;
  static constexpr int pitch = depth > FLASH_KEYS ? depth : FLASH_KEYS;

  float keys[FLASH_KEYS][depth], values[FLASH_KEYS][width], strip[PANEL][pitch];
  floats queries[panels][depth][TILE_VECTORS], sums[panels][width][TILE_VECTORS];
  floats scores[FLASH_KEYS][TILE_VECTORS], terms[FLASH_KEYS][TILE_VECTORS];
  floats top[panels][TILE_VECTORS], total[panels][TILE_VECTORS];

  enum class Sight { none, some, all };

  // Leaves what is added to some queries' scores in `terms`, unless all of it is 0 or all of it hides its key.
  template <class Bias> __attribute__((always_inline)) Sight look(const Patch& patch, const Span* spans, Bias bias) {
    bool outside = true, inside = true;
    for (const Span* own = spans + patch.line; own < spans + patch.line + patch.lines; own++) {
      outside &= own->end <= patch.k || own->begin >= patch.end;
      inside &= own->begin <= patch.k && own->end >= patch.end;
    }
    if (outside || (inside && same<Bias, Absent>)) return outside ? Sight::none : Sight::all;
    mask seen{}, biased{};
    fill<true>(strip[0], pitch, patch, [&](i64 row, i64, i64 key, auto live) FW_LAMBDA {
      const floats term = term_at(bias, row, spans[row], key, live);
      seen |= lanes(live) & (mask)(term != MASKED), biased |= lanes(live) & (mask)(term != 0);
      return term;
    });
    if (!any(seen) || !any(biased)) return any(seen) ? Sight::all : Sight::none;
    transpose((float*)terms, PANEL, strip[0], pitch, PANEL, whole_vectors(patch.end - patch.k));
    return Sight::some;
  }

  __attribute__((noinline)) void score(int panel, i64 count) {
    multiply_panel<depth, 1>({(float*)scores, count, PANEL}, keys[0], (float*)queries[panel], Depth, false, [] {});
  }

  __attribute__((noinline)) void add_values(int panel, i64 count, float scale, bool biased) {
    for (int v = 0; v < TILE_VECTORS; v++) {
      floats highest = top[panel][v], weights{};
      for (i64 key = 0; key < count; key++) {
        floats score = scores[key][v] * scale;
        if (biased) score = terms[key][v] == MASKED ? terms[key][v] : score + terms[key][v];
        scores[key][v] = score;
        highest = score > highest ? score : highest;
      }
      const floats shift = highest == MASKED ? floats{} : highest, fade = exp(top[panel][v] - shift);
      for (i64 key = 0; key < count; key++) weights += scores[key][v] = exp(scores[key][v] - shift);
      top[panel][v] = highest, total[panel][v] = fma(total[panel][v], fade, weights);
      for (int column = 0; column < Width; column++) sums[panel][column][v] *= fade;
    }
    multiply_panel<1, width>({(float*)sums[panel], Width, PANEL}, values[0], (float*)scores, count, true, [] {});
  }

  // For the rows of `out`, whose memory reaches to a whole panel, as does that of `log_totals`. If there is a
  // `block_sight`, it gives the attention's `sight`, which is the same for all rows and for SIGHTED_KEYS keys.
  template <class Query, class Key, class Value, class Bias, class Rescore, class BlockSight>
  __attribute__((always_inline)) void attend(Rows out, float* log_totals, const Span* spans, float scale, Query query,
                                             Key key, Value value, Bias bias, Rescore rescore, BlockSight block_sight) {
    const auto [begin, end] = hull(spans, out.count);
    const int used = (out.count + PANEL - 1) / PANEL;
    const auto rows_of = [&](int panel) { return minimum(out.count - panel * PANEL, i64(PANEL)); };
    for (int panel = 0; panel < used; panel++) {
      clear({strip[0], PANEL, pitch});
      fill<true>(strip[0], pitch, {panel * PANEL, rows_of(panel), 0, Depth, Depth}, query);
      transpose((float*)queries[panel], PANEL, strip[0], pitch, PANEL, depth);
      clear({(float*)sums[panel], width, PANEL});
      for (int v = 0; v < TILE_VECTORS; v++) top[panel][v] = all(MASKED), total[panel][v] = floats{};
    }
    constexpr bool sighted = !same<BlockSight, Absent>;
    constexpr int step = sighted ? SIGHTED_KEYS : FLASH_KEYS;
    for (i64 first = sighted ? begin / step * step : begin; first < end; first += step) {
      const i64 last = minimum(first + step, end);
      Sight known = Sight::some;
      if constexpr (sighted) known = Sight(int(block_sight(0, first, Part{1})[0]));
      if (known == Sight::none) continue;
      bool filled = false;
      for (int panel = 0; panel < used; panel++) {
        const Patch patch{panel * PANEL, rows_of(panel), first, last, end};
        const Sight sight = known == Sight::all ? look(patch, spans, Absent{}) : look(patch, spans, bias);
        if (sight == Sight::none) continue;
        if (!filled) {
          fill<true>(keys[0], depth, {first, last - first, 0, Depth, Depth}, key);
          fill<false>(values[0], width, {0, Width, first, last, end}, value);
          filled = true;
        }
        score(panel, last - first);
        if constexpr (!same<Rescore, Absent>) {
          for (i64 at = first; at < last; at++) {
            floats* const own = scores[at - first];
            FW_LANES(row, 0, rows_of(panel), own[row / W] = rescore(panel * PANEL + row, at, own[row / W] * scale, live);)
          }
        }
        add_values(panel, last - first, same<Rescore, Absent> ? scale : 1.0f, sight == Sight::some);
      }
    }
    for (int panel = 0; panel < used; panel++) {
      for (int v = 0; v < TILE_VECTORS; v++) {
        const floats factor = total[panel][v] == 0 ? floats{} : 1 / total[panel][v];
        for (int column = 0; column < Width; column++) sums[panel][column][v] *= factor;
        store(log_totals + panel * PANEL + v * W, top[panel][v] + log(total[panel][v]), Full{});
      }
      transpose(out[panel * PANEL], out.pitch, (float*)sums[panel], PANEL, width, PANEL);
    }
  }
};

}  // namespace
}  // namespace fw

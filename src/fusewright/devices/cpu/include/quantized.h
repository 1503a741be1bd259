// A few rows of floats times a quantized matrix, whose codes are unpacked in registers.
//
// Each lane takes a word of codes, so a step gives one vector for each field of a word. The rows are rearranged once to
// match. No code is moved to the low end of its word or centred: the rows make up for its place, and their sums for the
// offset and the zero.
#pragma once
#include "product.h"

namespace fw {

enum class Code { integer, e4m3, table };

// The fields of `Coding`. Order has a hexadecimal digit for each code of a word, and Group is 0 if there is only one.
template <Code Kind, int Bits, bool Signed, int Offset, u32 Order, int Group, bool Zeros, bool Shifts> struct Decoder {
  static constexpr int fields = 32 / Bits, step = W * fields, group = Group;
  static constexpr bool has_zeros = Zeros;
  // Aligned runs of this many elements lie in one group.
  static constexpr int run = Group ? Group & -Group : 1 << 30;
  // What `field` leaves to be added to each value.
  static constexpr int offset = Kind != Code::integer ? 0 : Offset - (Signed << Bits - 1);
  static constexpr bool needs_sums = Zeros || offset;

  float table[16];
  int shifts[fields];  // for each element of a word
  bool in_order = true;

  void set_shift(int j, u64 shift) { shifts[j] = shift < 31 ? shift : 31, in_order &= shift == j * Bits; }

  __attribute__((always_inline)) ints ordered(ints words) const {
    if (!Shifts || __builtin_expect(in_order, 1)) return words;
    ints result{};
    for (int j = 0; j < fields; j++) result |= (words >> shifts[j] & (1 << Bits) - 1) << j * Bits;
    return result;
  }

  static constexpr int element(int j) { return Order >> 4 * j & 15; }
  // How many bits too high `field` leaves a value.
  static constexpr int place(int j) { return Kind == Code::integer ? j * Bits % 16 : 0; }

  __attribute__((always_inline)) floats field(ints words, int j) const {
    if constexpr (Kind == Code::table) {
      return look_up(words >> 4 * j);
    } else if constexpr (Kind == Code::e4m3) {
      const floats value = bits<floats>(words << 24 - 8 * j >> 4 & i32(0x87f00000)) * 0x1p120f;
      // One NaN among the word's codes spoils the sum, wherever it stands.
      return j ? value : bits<floats>(bits<ints>(value) | ((words & 0x7f7f7f7f) + 0x01010101 & i32(0x80808080)) != 0);
    } else {
      const ints codes = Signed ? words ^ i32(Bits == 4 ? 0x88888888 : 0x80808080) : words;
      return convert<float>(codes >> j * Bits - place(j) & (1 << Bits) - 1 << place(j));
    }
  }

  // Only the low four bits of a code count.
  __attribute__((always_inline)) floats look_up(ints codes) const {
    floats found;
#if FW_X86
    if constexpr (W >= 8) {
      const auto permuted = [&](const float* entries) {
        asm("vpermps %2, %1, %0" : "=v"(found) : "v"(codes), "vm"(load(entries, Full{})));
        return found;
      };
      return W == 16 ? permuted(table) : codes << 28 < 0 ? permuted(table + 16 - W) : permuted(table);
    }
#endif
    FW_UNROLL for (int i = 0; i < W; i++) found[i] = table[codes[i] & 15];
    return found;
  }
};

// Each step of a row becomes a vector for each field, and one with the sum of each word's elements.
template <class D> FW_INLINE void arrange(Rows to, Rows from, i64 length) {
  for (i64 row = 0; row < from.count; row++) {
    floats* out = (floats*)to[row];
    for (i64 k = 0; k < length; k += D::step, out += D::fields + 1) {
      const Part live{int(minimum((length - k) / D::fields, i64(W)))};
      floats sum{};
      FW_UNROLL for (int j = 0; j < D::fields; j++) {
        const floats x = gather(from[row] + k + D::element(j), D::fields, live);
        out[j] = x * (1.0f / (1 << D::place(j))), sum += x;
      }
      out[D::fields] = D::has_zeros ? sum : sum * float(D::offset);
    }
  }
}

template <class T> struct Factors { T scale, zero; };

// For each lane of the step at `k`. The lanes past the end of the sum repeat the last group.
template <class D, class Live, class Scales>
FW_INLINE Factors<floats> lane_factors(Scales scales, i64 column, i64 k, i64 length, Live) {
  const auto of = [&](i64 at) FW_LAMBDA {
    const Factors<float> own = scales(column, D::group ? i64(u64(at) / (D::group + !D::group)) : 0);
    return Factors<floats>{all(own.scale), all(own.zero)};
  };
  Factors<floats> found = of(k);
  FW_UNROLL for (int first = D::run; first < D::step; first += D::run) {
    const Factors<floats> own = of(same<Live, Full> ? k + first : minimum(k + first, length - 1));
    const auto later = iota() >= first / D::fields;
    found = {later ? own.scale : found.scale, later ? own.zero : found.zero};
  }
  return found;
}

// Left alone, the compiler finishes one sum before it starts the next, and each multiplication waits for the last.
FW_INLINE floats in_turn(floats sum) {
#if FW_X86
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

// How far ahead of its place in a column a thread fetches, in words.
constexpr int CODES_AHEAD = 128;

// As `dots`. `codes(column)` gives the address of a column's words, and `scales(column, group)` its Factors.
template <int M, class D, class Codes, class Scales>
FW_INLINE void quantized_dots(Rows out, Rows x, i64 begin, i64 end, i64 length, const D& decoder, Codes codes,
                              Scales scales) {
  // One row is scaled once for each word. With more, it costs less to scale the weights.
  constexpr bool scales_sums = M == 1;
  constexpr int R = FW_BYTES == 64 || M == 1 ? 4 : M == 2 ? 3 : 2;
  const i64 apart = (end - begin + R - 1) / R;
  for (i64 first = begin; first < begin + apart; first++) {
    i64 columns[R];
    const i32* lines[R];
    FW_UNROLL for (int r = 0; r < R; r++) lines[r] = codes(columns[r] = minimum(first + r * apart, end - 1));
    for (i64 top = 0; top < x.count; top += M) {
      floats sums[M][R] = {};
      const floats* rows[M];
      FW_UNROLL for (int m = 0; m < M; m++) rows[m] = (const floats*)x[minimum(top + m, x.count - 1)];
      FW_LANES(word, 0, length / D::fields, {
        ints words[R];
        FW_UNROLL for (int r = 0; r < R; r++) {
          __builtin_prefetch(lines[r] + word + CODES_AHEAD);
          words[r] = decoder.ordered(load(lines[r] + word, live));
        }
        const auto factors = [&](int r) FW_LAMBDA {
          return lane_factors<D>(scales, columns[r], word * D::fields, length, live);
        };
        const auto excess = [&](int m, int r) FW_LAMBDA {
          return D::has_zeros ? rows[m][D::fields] * (float(D::offset) - factors(r).zero) : rows[m][D::fields];
        };
        if constexpr (scales_sums) {
          floats own[R];
          FW_UNROLL for (int r = 0; r < R; r++) own[r] = D::needs_sums ? excess(0, r) : floats{};
          FW_UNROLL for (int j = 0; j < D::fields; j++) {
            FW_UNROLL for (int r = 0; r < R; r++) own[r] = in_turn(fma(decoder.field(words[r], j), rows[0][j], own[r]));
          }
          FW_UNROLL for (int r = 0; r < R; r++) sums[0][r] = fma(own[r], factors(r).scale, sums[0][r]);
        } else {
          floats scale[R];
          FW_UNROLL for (int r = 0; r < R; r++) scale[r] = factors(r).scale;
          FW_UNROLL for (int j = 0; j < D::fields; j++) {
            FW_UNROLL for (int r = 0; r < R; r++) {
              const floats weights = decoder.field(words[r], j) * scale[r];
              FW_UNROLL for (int m = 0; m < M; m++) sums[m][r] = in_turn(fma(weights, rows[m][j], sums[m][r]));
            }
          }
          FW_UNROLL for (int m = 0; m < M * D::needs_sums; m++) {
            FW_UNROLL for (int r = 0; r < R; r++) sums[m][r] = fma(excess(m, r), scale[r], sums[m][r]);
          }
        }
        FW_UNROLL for (int m = 0; m < M; m++) rows[m] += D::fields + 1;
      })
      FW_UNROLL for (int m = 0; m < M; m++) {
        FW_UNROLL for (int r = 0; r < R; r++) out[top + m][columns[r] - begin] = across<sum<float>>(sums[m][r]);
      }
    }
  }
}

}  // namespace fw

// Quantized weights: from a word of codes to pairs of 16-bit floats, which is what the tensor cores take.
#ifndef FW_CODES_CUH
#define FW_CODES_CUH

#include "product.cuh"

namespace fw {

enum class Code { integer, e4m3, table };

template <bool Holds> struct Known {};

template <class T> FW_INLINE u32 both(float x) { return narrow_pair<T>(x, x); }

template <class T> FW_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  return same<T, bf16> ? fma_bf16x2(a, b, c) : fma_f16x2(a, b, c);
}

template <class T> FW_INLINE u32 add_pairs(u32 a, u32 b) {
  return fma_pairs<T>(a, same<T, bf16> ? 0x3f803f80 : 0x3c003c00, b);
}

template <class T> FW_INLINE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<T>(a, b, 0x80008000); }

template <int Bits> __device__ __noinline__ u32 reordered(u32 word, u64 shifts) {
  u32 result = 0;
  FW_EACH(j, 32 / Bits) result |= (i32(word) >> (shifts >> 8 * j & 31) & (1 << Bits) - 1) << j * Bits;
  return result;
}

// The fields of `Coding`. Order has a hexadecimal digit for each code of a word, and Group is 0 if there is only one.
// SmallZeros are integers that stay exact when they are added to the offset.
template <class T, Code Kind, int Bits, bool Signed, int Offset, u32 Order, int Group, bool Zeros, bool Shifts,
          bool SmallZeros>
struct Decoder {
  static constexpr int bits = Bits, fields = 32 / Bits, pairs = fields / 2;
  static constexpr bool has_zeros = Zeros, may_be_fp4 = Kind == Code::table && same<T, bf16>;
  // Aligned runs of this many elements lie in one group.
  static constexpr int run = Group ? Group & -Group : 1 << 30;

  u32 low_bytes[4], high_bytes[4];  // of the table's entries
  u64 shifts;                       // a byte for each element of a word, or 0 if its codes are in order already

  template <class Index> static FW_INLINE Index group_of(Index k) {
    return Group ? Index(u32(k) / (Group + !Group)) : 0;
  }

  // Which of a word's elements `decode` puts in a half of a pair. It pairs the codes that are cheapest to pair.
  static FW_INLINE int element(int pair, int half) {
    return Order >> 4 * (Kind == Code::integer ? pair + half * pairs : 2 * pair + half) & 15;
  }

  // Where `decode` puts an element, in halves.
  static FW_INLINE int place_of(int wanted) {
    int found = 0;
    FW_EACH(place, fields) found += place * (element(place / 2, place % 2) == wanted);
    return found;
  }

  template <class Body> FW_INLINE void prepare(const Body& body, int product) {
    if constexpr (Shifts) {
      bool in_order = true;
      shifts = 1ull << 63;
      FW_EACH(j, fields) {
        const u64 shift = body.shift(product, j);
        in_order &= shift == j * Bits, shifts |= (shift < 31 ? shift : 31) << 8 * j;
      }
      if (in_order) shifts = 0;
    }
    if constexpr (Kind == Code::table) {
      FW_EACH(i, 4) {
        const u32 first = narrow_pair<T>(body.entry(product, 4 * i), body.entry(product, 4 * i + 1));
        const u32 second = narrow_pair<T>(body.entry(product, 4 * i + 2), body.entry(product, 4 * i + 3));
        low_bytes[i] = __byte_perm(first, second, 0x6420), high_bytes[i] = __byte_perm(first, second, 0x7531);
      }
    }
  }

  // Whether the table holds the floats of 4 bits: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives.
  FW_INLINE bool is_fp4() const {
    bool found = true;
    FW_EACH(i, 4) {
      found &= low_bytes[i] == (i % 2 ? 0xc0804000 : 0xc0800000);
      found &= high_bytes[i] == ((i % 2 ? 0x40404040 : 0x3f3f3f00) | i / 2 * 0x80808080);
    }
    return found;
  }

  // The values of a word's codes, less their zero and not yet scaled.
  template <bool Fp4 = false> FW_INLINE void decode(u32 (&values)[pairs], u32 word, float zero, Known<Fp4> = {}) const {
    if (Shifts && shifts) word = reordered<Bits>(word, shifts);
    if constexpr (Fp4) {
      // A product moves the sign to the top, and the rest to the exponent's low end. That is the value times 2^-126.
      const u32 even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
      FW_EACH(i, pairs) {
        values[i] = multiply_pairs<T>(permute_bytes(even, odd, 0x8480 + 0x0101 * i) * 0x1040 & 0x81c081c0, 0x7e807e80);
      }
    } else if constexpr (Kind == Code::table) {
      FW_EACH(half, 2) {
        const u32 codes = (word & 0x77777777) >> 16 * half, sides = and_xor(word >> 1, 0x44444444, 0x32103210) >> 16 * half;
        const auto pick = [&](const u32 (&bytes)[4]) {
          return permute_bytes(permute_bytes(bytes[0], bytes[1], codes), permute_bytes(bytes[2], bytes[3], codes), sides);
        };
        const u32 low = pick(low_bytes), high = pick(high_bytes);
        values[2 * half] = __byte_perm(low, high, 0x5140), values[2 * half + 1] = __byte_perm(low, high, 0x7362);
      }
    } else {
      FW_EACH(i, pairs) {
        values[i] = Kind == Code::e4m3 ? of_float8(word >> 16 * i) : of_integers(word >> Bits * i, zero);
      }
    }
    if constexpr (Zeros && !SmallZeros) FW_EACH(i, pairs) values[i] = add_pairs<T>(values[i], both<T>(-zero));
  }

  // A word's weights in their own order, scaled and rounded. A Narrow scale is exact in 16 bits.
  template <bool Narrow, bool Fp4 = false>
  FW_INLINE void weights(u32* out, u32 word, float zero, float scale, Known<Fp4> fp4 = {}) const {
    u32 values[pairs];
    decode(values, word, zero, fp4);
    const auto scaled = [&](int place) { return widen_half<T>(values[place / 2], place % 2) * scale; };
    FW_EACH(i, pairs) {
      const int low = place_of(2 * i), high = place_of(2 * i + 1);
      if constexpr (Narrow) out[i] = multiply_pairs<T>(join(values, low, high), both<T>(scale));
      else out[i] = narrow_pair<T>(scaled(low), scaled(high));
    }
  }

  // The two halves of pairs at these places, as one pair.
  static FW_INLINE u32 join(const u32* from, int low, int high) {
    return __byte_perm(from[low / 2], from[high / 2], (low % 2 ? 0x32 : 0x10) | (high % 2 ? 0x7600 : 0x5400));
  }

 private:
  // Placed at the low end of the fraction of 128 or 1024, a code adds its value to that.
  static FW_INLINE u32 of_integers(u32 word, float zero) {
    constexpr u32 twice = 0x10001, top = 1 << Bits - 1;
    if constexpr (same<T, bf16> && Bits == 8) {  // the fraction has seven bits, so the eighth turns -128 into -256
      const u32 low = and_xor(word, 0x7f * twice, 0x4300 * twice);
      const u32 value = add_pairs<T>(low, and_xor(word, top * twice, (Signed ? 0xc300 : 0xc380) * twice));
      constexpr int rest = Offset + (Signed ? 0 : 128);
      return rest ? add_pairs<T>(value, both<T>(rest)) : value;
    } else {
      constexpr u32 base = same<T, bf16> ? 0x4300 : 0x6400;
      constexpr int excess = (same<T, bf16> ? 128 : 1024) + Signed * top;
      const u32 rest = both<T>(SmallZeros ? Offset - excess - zero : Offset - excess);
      return add_pairs<T>(and_xor(word, (2 * top - 1) * twice, (base | Signed * top) * twice), rest);
    }
  }

  static FW_INLINE u32 of_float8(u32 word) {
#if __CUDA_ARCH__ >= 890
    const u32 halves = from_e4m3x2(u16(word));
#else
    // As in `from_e4m3`. Only the magnitude that stands for NaN carries into the exponent's top bit.
    const u32 spread = __byte_perm(word, 0, 0x1404), size = spread >> 1 & 0x3f803f80;
    const u32 halves = multiply_pairs<f16>(spread & 0x80008000 | size | size + 0x00800080 & 0x40004000, 0x5c005c00);
#endif
    if constexpr (same<T, f16>) return halves;
    const u32 low = __float_as_uint(widen_half<f16>(halves, 0)), high = __float_as_uint(widen_half<f16>(halves, 1));
    return __byte_perm(low, high, 0x7632);
  }
};

// Calls `work` with what to tell `decode`. Floats of 4 bits take under half the instructions of any other table.
template <class Decoder, int Count, class Work> FW_INLINE void with_tables(const Decoder (&decoders)[Count], Work work) {
  if constexpr (Decoder::may_be_fp4) {
    bool all = true;
    FW_EACH(p, Count) all &= decoders[p].is_fp4();
    if (!any(!all)) return work(Known<true>{});
  }
  work(Known<false>{});
}

// The scale and the zero of one group of one column, for each product. They are loaded well before they are needed.
template <class Body> struct GroupFactors {
  typename Body::FactorLoads held;

  // Past the end of the sum, the last group stands in.
  static FW_INLINE auto place(const Body& body, typename Body::Point column, typename Body::Index k) {
    column.c[Body::depth_axis] = Body::Decoder::group_of(min(k, body.depth() - 1));
    return column;
  }

  FW_INLINE void fetch(const Body& body, const typename Body::Point& column, typename Body::Index k) {
    body.fetch(Early{}, held, place(body, column, k));
    body.fetch(Late{}, held, place(body, column, k));
  }

  // Memory answers in order, so a scale that came from it would wait behind all the codes that are on their way. The
  // block's threads therefore bring the factors of `count` columns to L2 first.
  template <class Column> FW_INLINE void prefetch(const Body& body, int count, Column column) {
    constexpr u32 in_a_sector = 8;
    const u32 sectors = Body::Decoder::group_of(body.depth() - 1) / in_a_sector + 1;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count * sectors; i += blockDim.x) {
      auto at = column(i / sectors);
      at.c[Body::depth_axis] = i % sectors * in_a_sector;
      body.fetch(Ahead{}, held, at);
    }
  }

  struct Values { float scales[Body::products], zeros[Body::products]; };

  FW_INLINE Values values(const Body& body, const typename Body::Point& column, typename Body::Index k) const {
    Values found;
    body.factors(found.scales, found.zeros, held, place(body, column, k));
    return found;
  }
};

}  // namespace fw

#endif

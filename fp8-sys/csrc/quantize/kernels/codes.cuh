// Conversions between chunks of values and their codes.
#pragma once

#include <type_traits>

#include "common/numbers.cuh"
#include "quantize/params.h"

namespace fp8::quantize {

constexpr uint32_t kInfinityBits = 0x7F800000;
// Masks for four codes packed in one word.
constexpr uint32_t kSigns = 0x80808080, kMagnitudes = ~kSigns;

struct Chunk {
  float values[kChunk];

  FP8_DEVICE float& operator[](int i) { return values[i]; }
  FP8_DEVICE float operator[](int i) const { return values[i]; }
};

// The 8 codes of a chunk, with the first in the low byte of `x`.
using Codes = uint2;

// Code i, in the low byte.
FP8_DEVICE uint32_t code_at(Codes codes, int i) { return (i < 4 ? codes.x : codes.y) >> i % 4 * 8; }

// The hardware's cast, cvt.rn.satfinite, to E4M3 or E5M2.
template <fp8_dtype kFormat>
FP8_DEVICE Codes encode_natively(const Chunk& chunk) {
  const auto four = [&](int i) {
    // With this mov, ptxas folds the packing into the second cvt.
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};"
        : "=r"(word)
        : "h"(pack_codes(chunk[i], chunk[i + 1], kFormat)),
          "h"(pack_codes(chunk[i + 2], chunk[i + 3], kFormat)));
    return word;
  };
  return {four(0), four(4)};
}

// The cast in software, for any format and overflow mode. It rounds to nearest even.
FP8_DEVICE uint32_t encode_by_bits(float value, fp8_dtype format, bool saturates) {
  const bool fnuz = is_fnuz(format);
  const int mantissa_bits = format == FP8_DTYPE_E4M3 || format == FP8_DTYPE_E4M3FNUZ ? 3 : 2;
  const uint32_t bias = (mantissa_bits == 3 ? 7 : 15) + fnuz;
  const uint32_t largest = fnuz ? 0x7F : mantissa_bits == 3 ? 0x7E : 0x7B;
  const uint32_t nan = fnuz ? 0x80 : 0x7F;
  const uint32_t bits = magnitude_bits(value);

  const int dropped = 23 - mantissa_bits;
  const uint32_t rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  uint32_t code = rounded - ((127 - bias) << mantissa_bits);
  if (bits < (128 - bias) << 23) {
    // A subnormal code is the value in units of 2^(1 - bias - mantissa_bits).
    code = __float2uint_rn(fabsf(value) * __uint_as_float((126 + bias + mantissa_bits) << 23));
  }

  if (bits > kInfinityBits) return nan;
  if (code > largest) {
    if (!saturates && format != FP8_DTYPE_E5M2) return nan;
    code = saturates ? largest : largest + 1;
  }
  return fnuz && code == 0 ? 0 : code | (__float_as_uint(value) >> 24 & 0x80);
}

FP8_DEVICE Codes encode_by_bits(const Chunk& chunk, fp8_dtype format, bool saturates) {
  Codes codes{};
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
    (i < 4 ? codes.x : codes.y) |= encode_by_bits(chunk[i], format, saturates) << i % 4 * 8;
  }
  return codes;
}

// prmt with sign replication: a selector digit of 8 or more fills its byte with the sign of byte
// `digit - 8`. __byte_perm does not offer that.
FP8_DEVICE uint32_t permute_with_signs(uint32_t word, uint32_t digits) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(digits));
  return word;
}

// Decodes the low or the high two codes of `word`. Shifted into the fields of a bf16, a code has
// the right value but for the exponent bias, subnormals included, and one multiply corrects that.
template <fp8_dtype kFormat>
FP8_DEVICE float2 decode_fnuz_pair(uint32_t word, bool is_high) {
  constexpr bool kIsE4M3 = kFormat == FP8_DTYPE_E4M3FNUZ;
  constexpr int kShift = kIsE4M3 ? 4 : 5;
  constexpr uint32_t kFields = (0x8000 | 0x7F << kShift) * 0x00010001u;
  constexpr float kRebias = kIsE4M3 ? 0x1p119f : 0x1p111f;
  // Only NaN, 0x80, has a sign and no magnitude.
  const uint32_t nan_signs = word & ~((word & kMagnitudes) + kMagnitudes);
  const uint32_t nans = permute_with_signs(nan_signs, is_high ? 0xBBAA : 0x9988);
  const uint32_t extended = permute_with_signs(word, is_high ? 0xB3A2 : 0x9180);
  const float2 pair = unpack_halves((extended << kShift & kFields) | nans, FP8_DTYPE_BF16);
  return {pair.x * kRebias, pair.y * kRebias};
}

template <fp8_dtype kFormat>
FP8_DEVICE Chunk decode_chunk(Codes codes) {
  Chunk chunk;
  FP8_UNROLL for (int i = 0; i < kChunk; i += 2) {
    const uint32_t word = i < 4 ? codes.x : codes.y;
    const bool is_high = i % 4 != 0;
    float2 values;
    if constexpr (is_fnuz(kFormat)) {
      values = decode_fnuz_pair<kFormat>(word, is_high);
    } else if constexpr (kFormat == FP8_DTYPE_E4M3) {
      uint16_t pairs[2];
      asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
      values = unpack_halves(unpack_codes<kFormat, FP8_DTYPE_F16>(pairs[is_high]), FP8_DTYPE_F16);
    } else {
      // An E5M2 code is the high byte of an f16.
      values = unpack_halves(__byte_perm(word, 0, is_high ? 0x3424 : 0x1404), FP8_DTYPE_F16);
    }
    chunk[i] = values.x;
    chunk[i + 1] = values.y;
  }
  return chunk;
}

// Calls visit(format), with the format as a compile-time constant.
template <class Visit>
FP8_DEVICE void with_format(fp8_dtype format, Visit visit) {
  if (format == FP8_DTYPE_E4M3) return visit(std::integral_constant<int, FP8_DTYPE_E4M3>{});
  if (format == FP8_DTYPE_E5M2) return visit(std::integral_constant<int, FP8_DTYPE_E5M2>{});
  if (format == FP8_DTYPE_E4M3FNUZ) return visit(std::integral_constant<int, FP8_DTYPE_E4M3FNUZ>{});
  visit(std::integral_constant<int, FP8_DTYPE_E5M2FNUZ>{});
}

}  // namespace fp8::quantize

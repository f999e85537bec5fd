// Decodes a word of four codes into two pairs of f16 or bf16, exactly, for the 16-bit tensor cores.
//
// Without FP8 instructions this is most of a mainloop's work, so it takes two liberties that
// `unpack_codes` cannot. The values may be short of a power of two, which the accumulators make up.
// And a NaN may spread or move to the codes beside it, which meet it in every sum anyway.
#pragma once

#include "common/numbers.cuh"

namespace fp8::gemm::sm80 {

// prmt. Unlike in __byte_perm, a digit of 8 or more fills its byte with the sign of byte digit - 8.
FP8_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t digits) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(digits));
  return low;
}

// Only E4M3's NaN has seven ones, so only its sign changes when one is added to each byte.
constexpr uint32_t kOnes = 0x01010101, kSigns = 0x80808080;

// To f16, with the same instructions for both formats, so that one kernel serves either.
class ShiftingDecoder {
 public:
  FP8_DEVICE explicit ShiftingDecoder(fp8_dtype format) : e4m3_(format == FP8_DTYPE_E4M3) {}

  // An E5M2 code is the high byte of an f16. One bit lower, an E4M3 code is 1/256 of its value.
  FP8_DEVICE float factor() const { return e4m3_ ? 256 : 1; }

  FP8_DEVICE uint2 operator()(uint32_t codes) const {
    // In E4M3, the exponent's missing top bit takes the place of the sign. It is set for NaN.
    const uint32_t fields = codes ^ ((codes + kOnes) & (e4m3_ ? kSigns : 0));
    const auto pair = [&](uint32_t digits) {
      return permute(fields, codes, digits) * (e4m3_ ? 128 : 256) &
             (e4m3_ ? 0xFF80FF80 : 0xFF00FF00);
    };
    return {pair(0xD1C0), pair(0xF3E2)};
  }

 private:
  const bool e4m3_;
};

// For weights, whose format is compiled in.
template <fp8_dtype Format, fp8_dtype Target>
struct WeightDecoder {
  static constexpr bool kConverts = kHasFp8Instructions || Format == FP8_DTYPE_E5M2;
  static constexpr bool kShifts = !kConverts && Target == FP8_DTYPE_F16;

  FP8_DEVICE static float factor() { return kShifts ? ShiftingDecoder(Format).factor() : 1; }

  FP8_DEVICE static uint2 decode(uint32_t codes) {
    if constexpr (kConverts) {
      return {unpack_codes<Format, Target>(codes), unpack_codes<Format, Target>(codes >> 16)};
    } else if constexpr (kShifts) {
      return ShiftingDecoder(Format)(codes);
    } else {
      // In the fields of a bf16, a code is 2^-120 of its value, which is too little to multiply.
      // Ampere corrects that with a multiply-add, since it has no multiply for bf16.
      const auto pair = [&](uint32_t digits) {
        constexpr uint32_t kRebias = 0x7B807B80;
        uint32_t halves = permute(codes, 0, digits) << 4 & 0x87F087F0;
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(halves) : "r"(kRebias), "r"(0));
        return halves;
      };
      const uint2 pairs{pair(0x9180), pair(0xB3A2)};
      const bool has_nan = (codes ^ (codes + kOnes)) & kSigns;
      return {has_nan ? ~0u : pairs.x, pairs.y};
    }
  }
};

}  // namespace fp8::gemm::sm80

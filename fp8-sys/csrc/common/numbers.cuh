// Conversions between f32 and the stored types. A pair has its first element in the low bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/basics.h"

namespace fp8 {

// The bits of |value|. As integers they order as the magnitudes do, with NaN above infinity.
FP8_DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }

// max(amax, |value|). Unlike fmaxf, it propagates NaN.
FP8_DEVICE float abs_max(float amax, float value) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(amax), "f"(fabsf(value)));
  return result;
}

// Rounds two values to f16 or bf16.
FP8_DEVICE uint32_t pack_halves(float first, float second, fp8_dtype dtype) {
  uint32_t pair;
  if (dtype == FP8_DTYPE_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

FP8_DEVICE float2 unpack_halves(uint32_t pair, fp8_dtype dtype) {
  if (dtype == FP8_DTYPE_BF16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
  return __half22float2(__halves2half2(__ushort_as_half(pair), __ushort_as_half(pair >> 16)));
}

// Ada is the first GPU with instructions for FP8. Ampere gets the same bits without them.
#if __CUDA_ARCH__ >= 890
constexpr bool kHasFp8Instructions = true;
#else
constexpr bool kHasFp8Instructions = false;
#endif

// What cvt.rn.satfinite gives. An addition does the rounding: its other term is a power of two so
// large that the last bit of the sum is worth one step between codes.
FP8_DEVICE uint32_t encode_by_adding(float value, fp8_dtype format) {
  const bool e4m3 = format == FP8_DTYPE_E4M3;
  const int dropped_bits = e4m3 ? 20 : 21;
  const uint32_t least_normal = __float_as_uint(e4m3 ? 0x1p-6f : 0x1p-14f);
  const float magnitude = fminf(fabsf(value), e4m3 ? 448.0f : 57344.0f);
  const uint32_t binade = max(__float_as_uint(magnitude) & 0x7F800000, least_normal);
  const float sum = fmaf(__uint_as_float(binade), float(1 << dropped_bits), magnitude);
  const uint32_t code = __float_as_uint(sum) + ((binade - least_normal) >> dropped_bits);
  return value != value ? 0x7F : (code & 0x7F) | (__float_as_uint(value) >> 24 & 0x80);
}

// Rounds two values to E4M3 or E5M2. Infinities saturate too, and NaN stays NaN.
FP8_DEVICE uint16_t pack_codes(float first, float second, fp8_dtype format) {
  uint16_t pair;
  if constexpr (!kHasFp8Instructions) {
    pair = encode_by_adding(first, format) | encode_by_adding(second, format) << 8;
  } else if (format == FP8_DTYPE_E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Two E4M3 or E5M2 codes as f16 or bf16, both of which hold every code exactly.
template <fp8_dtype Format, fp8_dtype Target>
FP8_DEVICE uint32_t unpack_codes(uint16_t codes) {
  uint32_t halves;
  if constexpr (kHasFp8Instructions && Format == FP8_DTYPE_E4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else if constexpr (kHasFp8Instructions) {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else {
    // An E5M2 code is the high byte of an f16. One bit lower, an E4M3 code is 1/256 of its value,
    // and only NaN carries into the exponent's top bit when one is added to it.
    halves = __byte_perm(codes, 0, 0x1404);
    if constexpr (Format == FP8_DTYPE_E4M3) {
      const uint32_t fields = halves >> 1 & 0x3F803F80;
      halves = (halves & 0x80008000) | ((fields + 0x00800080) & 0x40004000) | fields;
      asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));
    }
  }
  if constexpr (Target == FP8_DTYPE_F16) return halves;
  const float2 values = unpack_halves(halves, FP8_DTYPE_F16);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

// The value of a code in any of the four formats.
FP8_DEVICE float decode(uint8_t code, fp8_dtype format) {
  const bool e4m3 = format == FP8_DTYPE_E4M3 || format == FP8_DTYPE_E4M3FNUZ;
  const uint32_t magnitude = code & 0x7F;
  if (is_fnuz(format) ? code == 0x80 : e4m3 && magnitude == 0x7F) return __int_as_float(0x7FFFFFFF);
  if (format == FP8_DTYPE_E5M2) return __half2float(__ushort_as_half(code << 8));
  // Laid into the fields of an f32, the code is right but for its bias, subnormals included.
  const float unbiased = __uint_as_float((code & 0x80u) << 24 | magnitude << (e4m3 ? 20 : 21));
  return unbiased * (format == FP8_DTYPE_E4M3 ? 0x1p120f : e4m3 ? 0x1p119f : 0x1p111f);
}

// Element `index` of an array of f32, f16 or bf16.
FP8_DEVICE float load_as_float(const void* data, int64_t index, fp8_dtype dtype) {
  if (dtype == FP8_DTYPE_F32) return static_cast<const float*>(data)[index];
  return unpack_halves(static_cast<const uint16_t*>(data)[index], dtype).x;
}

FP8_DEVICE void store_from_float(void* data, int64_t index, fp8_dtype dtype, float value) {
  if (dtype == FP8_DTYPE_F32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = pack_halves(value, 0, dtype);
  }
}

}  // namespace fp8

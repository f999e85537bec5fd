// Conversions between f32 and the stored types. A pair has its first element in the low bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/basics.h"

namespace fp8 {

// The bits of |value|. As integers they order as the magnitudes do, with NaN above infinity.
FP8_DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }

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

// Rounds two values to E4M3 or E5M2. Infinities saturate too, and NaN stays NaN.
FP8_DEVICE uint16_t pack_codes(float first, float second, fp8_dtype format) {
  uint16_t pair;
  if (format == FP8_DTYPE_E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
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

// Integer helpers and facts about dtypes, for host and device code alike.
#pragma once

#include <cstdint>

#include "fp8.h"

#ifdef __CUDACC__
#define FP8_HOST_DEVICE __host__ __device__ __forceinline__
#define FP8_DEVICE __device__ __forceinline__
#define FP8_UNROLL _Pragma("unroll")
#else
#define FP8_HOST_DEVICE inline
#endif

namespace fp8 {

constexpr int kWarpSize = 32;

template <class T, class U>
FP8_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return value / divisor + (value % divisor != 0);
}

template <class T, class U>
FP8_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

FP8_HOST_DEVICE bool is_aligned(const void* pointer, uint64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Bytes in one element.
FP8_HOST_DEVICE constexpr int size_of(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_F32 ? 4 : dtype == FP8_DTYPE_F16 || dtype == FP8_DTYPE_BF16 ? 2 : 1;
}

FP8_HOST_DEVICE constexpr bool is_fnuz(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_E4M3FNUZ || dtype == FP8_DTYPE_E5M2FNUZ;
}

FP8_HOST_DEVICE constexpr bool is_fp8(fp8_dtype dtype) {
  return dtype == FP8_DTYPE_E4M3 || dtype == FP8_DTYPE_E5M2 || is_fnuz(dtype);
}

// High precision means f32, f16 or bf16.
FP8_HOST_DEVICE constexpr bool is_high_precision(fp8_dtype dtype) { return size_of(dtype) > 1; }

}  // namespace fp8

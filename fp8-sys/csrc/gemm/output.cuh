// The arithmetic that ends a GEMM, which every kernel shares.
#pragma once

#include "common/numbers.cuh"

namespace fp8::gemm {

// The two scales are multiplied first. Then one fused multiply-add applies them and the bias.
FP8_DEVICE float scale_and_bias(float accumulator, float a_scale, float b_scale, float bias) {
  return fmaf(accumulator, a_scale * b_scale, bias);
}

// A whole warp calls this with its threads' `magnitude_bits`. A maximum is the same in any order.
FP8_DEVICE void report_amax(float* amax, uint32_t bits) {
  const uint32_t largest = __reduce_max_sync(~0u, bits);
  if (threadIdx.x % kWarpSize == 0) atomicMax(reinterpret_cast<uint32_t*>(amax), largest);
}

}  // namespace fp8::gemm

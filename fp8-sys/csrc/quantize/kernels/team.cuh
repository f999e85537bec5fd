// Sums and amaxes across threads. Every thread of a block takes part, and gets the result.
#pragma once

#include "quantize/kernels/codes.cuh"

namespace fp8::quantize {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;

// max(amax, |value|). Unlike fmaxf, it keeps a NaN.
FP8_DEVICE float join_amax(float amax, float value) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(amax), "f"(fabsf(value)));
  return result;
}

FP8_DEVICE float chunk_amax(const Chunk& chunk) {
  float amax = fabsf(chunk[0]);
  FP8_UNROLL for (int i = 1; i < kChunk; ++i) amax = join_amax(amax, chunk[i]);
  return amax;
}

FP8_DEVICE float warp_amax(float amax) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(amax)));
}

// Across the half of a warp that holds one group's chunks.
FP8_DEVICE float group_amax(float amax) {
  FP8_UNROLL for (int lanes = kChunksPerGroup / 2; lanes > 0; lanes /= 2) {
    amax = join_amax(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
  }
  return amax;
}

// The blockDim.x threads that share a row: half a warp, a warp, or the whole block.
class Team {
 public:
  FP8_DEVICE float amax(float amax) {
    return blockDim.x < kWarpSize ? group_amax(amax)
           : is_block()           ? block_amax(amax)
                                  : warp_amax(amax);
  }

  // Across all the teams of the block.
  FP8_DEVICE float block_amax(float amax) { return warp_amax(gather({warp_amax(amax), 0}).x); }

  FP8_DEVICE float sum(float value) {
    value = sum_in_warp(value);
    return is_block() ? sum_in_warp(gather({value, 0}).x) : value;
  }

  FP8_DEVICE float2 sum(float2 pair) {
    pair = {sum_in_warp(pair.x), sum_in_warp(pair.y)};
    if (!is_block()) return pair;
    pair = gather(pair);
    return {sum_in_warp(pair.x), sum_in_warp(pair.y)};
  }

 private:
  static FP8_DEVICE bool is_block() { return blockDim.x > kWarpSize; }

  static FP8_DEVICE float sum_in_warp(float value) {
    const float other_half = __shfl_xor_sync(kAllLanes, value, kWarpSize / 2);
    if (blockDim.x >= kWarpSize) value += other_half;
    FP8_UNROLL for (int lanes = kWarpSize / 4; lanes > 0; lanes /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, lanes);
    }
    return value;
  }

  // Gives lane i of each warp the pair of warp i, or zeros. Two buffers take turns, so that the
  // barrier of one call also ends the reads of the call before.
  FP8_DEVICE float2 gather(float2 pair) {
    __shared__ float2 buffers[2][kMaxWarps];
    float2* slots = buffers[turn_ ^= 1];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % kWarpSize;
    if (lane == 0) slots[thread / kWarpSize] = pair;
    __syncthreads();
    return lane * kWarpSize < blockDim.x * blockDim.y ? slots[lane] : float2{};
  }

  int turn_ = 0;
};

}  // namespace fp8::quantize

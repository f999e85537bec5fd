// Sums and amaxes across threads. Every thread of a block takes part, and gets the result.
#pragma once

#include "quantize/kernels/codes.cuh"

namespace fp8::quantize {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;

FP8_DEVICE unsigned lane_id() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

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

// A team is the blockDim.x threads that share a row: half a warp, a warp, or the whole block. Each
// team_ function has its own shared memory, so a barrier must lie between two calls of the same
// one.
FP8_DEVICE bool team_is_block() { return blockDim.x > kWarpSize; }

// Gives lane i of each warp the value of warp i, or zero.
template <class Value>
FP8_DEVICE Value gather_warps(Value value, Value (&slots)[kMaxWarps]) {
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) slots[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return lane * kWarpSize < blockDim.x ? slots[lane] : Value{};
}

FP8_DEVICE float team_amax(float amax) {
  __shared__ float slots[kMaxWarps];
  if (blockDim.x < kWarpSize) return group_amax(amax);
  amax = warp_amax(amax);
  return team_is_block() ? warp_amax(gather_warps(amax, slots)) : amax;
}

// Across the team's lanes in this warp.
FP8_DEVICE float sum_lanes(float value) {
  const float other_half = __shfl_xor_sync(kAllLanes, value, kWarpSize / 2);
  if (blockDim.x >= kWarpSize) value += other_half;
  FP8_UNROLL for (int lanes = kWarpSize / 4; lanes > 0; lanes /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, lanes);
  }
  return value;
}

FP8_DEVICE float2 sum_lanes(float2 pair) { return {sum_lanes(pair.x), sum_lanes(pair.y)}; }

template <class Value>
FP8_DEVICE Value team_sum(Value value) {
  __shared__ Value slots[kMaxWarps];
  value = sum_lanes(value);
  return team_is_block() ? sum_lanes(gather_warps(value, slots)) : value;
}

// The amax of all that a block of threads sees, which is kept out of the registers meanwhile.
class BlockAmax {
 public:
  // `results` has an entry for each block, or is null if nobody asks.
  explicit FP8_DEVICE BlockAmax(float* results) : results_(results) {
    if (!results_) return;
    if (is_first()) bits() = 0;
    __syncthreads();
  }

  FP8_DEVICE void add(float amax) const {
    if (!results_) return;
    amax = warp_amax(amax);
    if (lane_id() == 0) atomicMax(&bits(), __float_as_uint(amax));
  }

  FP8_DEVICE void report() const {
    if (!results_) return;
    __syncthreads();
    if (is_first()) results_[blockIdx.x] = __uint_as_float(bits());
  }

 private:
  static FP8_DEVICE bool is_first() { return threadIdx.x == 0 && threadIdx.y == 0; }

  static FP8_DEVICE uint32_t& bits() {
    __shared__ uint32_t value;
    return value;
  }

  float* results_;
};

}  // namespace fp8::quantize

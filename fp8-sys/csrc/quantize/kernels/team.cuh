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

// The same for two pairs of f16 or bf16, but the signs of the results mean nothing.
template <fp8_dtype kDtype>
FP8_DEVICE uint32_t join_halves(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (kDtype == FP8_DTYPE_BF16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

FP8_DEVICE float chunk_amax(const Chunk& chunk) {
  const auto pair = [&](int i) { return join_amax(fabsf(chunk[i]), chunk[i + 1]); };
  return join_amax(join_amax(pair(0), pair(2)), join_amax(pair(4), pair(6)));
}

FP8_DEVICE float warp_amax(float amax) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(amax)));
}

// Half a warp holds a chunk of each of `kCount` groups, and its lane i gets the amax of group
// i % kCount. In each step two lanes share out their groups, so that the next has half as many.
template <int kCount, int kLanesApart = 1>
FP8_DEVICE float group_amax(const float (&amaxes)[kCount]) {
  if constexpr (kLanesApart == kChunksPerGroup) {
    return amaxes[0];
  } else {
    const bool is_upper = threadIdx.x & kLanesApart;
    float joined[ceil_div(kCount, 2)];
    FP8_UNROLL for (int i = 0; i < kCount; i += 2) {
      const float even = amaxes[i], odd = amaxes[(i + 1) % kCount];
      const float theirs = __shfl_xor_sync(kAllLanes, is_upper ? even : odd, kLanesApart);
      joined[i / 2] = join_amax(is_upper ? odd : even, theirs);
    }
    return group_amax<ceil_div(kCount, 2), kLanesApart * 2>(joined);
  }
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
  if (blockDim.x < kWarpSize) return group_amax({amax});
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

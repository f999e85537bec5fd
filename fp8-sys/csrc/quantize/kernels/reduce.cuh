// Reductions of sums and amaxes over a half-warp, a warp, a row's threads and a thread block. Every
// thread of the block must take part.
#pragma once

#include "quantize/kernels/codes.cuh"

namespace fp8::quantize {

constexpr uint32_t kFullMask = 0xFFFFFFFF;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;

FP8_DEVICE unsigned lane_id() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// `abs_max` for packed pairs of f16 or bf16, except that the results have arbitrary signs.
template <fp8_dtype kDtype>
FP8_DEVICE uint32_t abs_max_x2(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (!kHasFp8Instructions) {
    // The A100 lacks .xorsign.abs. Without signs, values order as integers do, with NaN on top.
    result = __vmaxu2(a & 0x7FFF7FFF, b & 0x7FFF7FFF);
  } else if constexpr (kDtype == FP8_DTYPE_BF16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

FP8_DEVICE float chunk_amax(const Chunk& chunk) {
  const auto pair = [&](int i) { return abs_max(fabsf(chunk[i]), chunk[i + 1]); };
  return abs_max(abs_max(pair(0), pair(2)), abs_max(pair(4), pair(6)));
}

FP8_DEVICE float warp_amax(float amax) {
  return __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(amax)));
}

// Each lane of a half-warp has a partial amax for each of `kCount` scale blocks, and lane i gets
// the amax of block i % kCount. It is a butterfly reduce-scatter: each step halves a lane's values.
template <int kCount, int kLanesApart = 1>
FP8_DEVICE float half_warp_amax(const float (&amaxes)[kCount]) {
  if constexpr (kLanesApart == kChunksPer128) {
    return amaxes[0];
  } else {
    const bool is_upper = threadIdx.x & kLanesApart;
    float reduced[ceil_div(kCount, 2)];
    FP8_UNROLL for (int i = 0; i < kCount; i += 2) {
      const float even = amaxes[i], odd = amaxes[(i + 1) % kCount];
      const float received = __shfl_xor_sync(kFullMask, is_upper ? even : odd, kLanesApart);
      reduced[i / 2] = abs_max(is_upper ? odd : even, received);
    }
    return half_warp_amax<ceil_div(kCount, 2), kLanesApart * 2>(reduced);
  }
}

// The blockDim.x threads that share a row are a half-warp, a warp or the whole thread block. Each
// row_reduce_ function has its own shared memory, so two calls of one need a barrier between them.
FP8_DEVICE bool row_spans_warps() { return blockDim.x > kWarpSize; }

// Gives lane i of each warp the value of warp i, or zero.
template <class Value>
FP8_DEVICE Value exchange_between_warps(Value value, Value (&per_warp)[kMaxWarps]) {
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) per_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return lane * kWarpSize < blockDim.x ? per_warp[lane] : Value{};
}

FP8_DEVICE float row_reduce_amax(float amax) {
  __shared__ float per_warp[kMaxWarps];
  if (blockDim.x < kWarpSize) return half_warp_amax({amax});
  amax = warp_amax(amax);
  return row_spans_warps() ? warp_amax(exchange_between_warps(amax, per_warp)) : amax;
}

// Sums over the lanes of this warp that share a row: 16 or all 32.
FP8_DEVICE float warp_sum(float value) {
  const float other_half = __shfl_xor_sync(kFullMask, value, kWarpSize / 2);
  if (blockDim.x >= kWarpSize) value += other_half;
  FP8_UNROLL for (int lanes = kWarpSize / 4; lanes > 0; lanes /= 2) {
    value += __shfl_xor_sync(kFullMask, value, lanes);
  }
  return value;
}

FP8_DEVICE float2 warp_sum(float2 pair) { return {warp_sum(pair.x), warp_sum(pair.y)}; }

template <class Value>
FP8_DEVICE Value row_reduce_sum(Value value) {
  __shared__ Value per_warp[kMaxWarps];
  value = warp_sum(value);
  return row_spans_warps() ? warp_sum(exchange_between_warps(value, per_warp)) : value;
}

// The running amax of all that a thread block reads. It lives in shared memory to save registers.
class BlockAmax {
 public:
  // `results` has an entry for each thread block, or is null if no amax is wanted.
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

// Inclusive scans of values that are not negative, over a warp and over a thread block.
#pragma once

#include "common/basics.h"

namespace fp8::rows {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <class Join>
FP8_DEVICE int warp_scan(int value, Join join) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value = join(earlier, value);
  }
  return value;
}

// Every thread of the block must call this, and two calls need a barrier between them.
template <class Join>
FP8_DEVICE int block_scan(int value, Join join) {
  __shared__ int totals[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  value = warp_scan(value, join);
  if (lane == kWarpSize - 1) totals[warp] = value;
  __syncthreads();
  const int earlier = warp_scan(lane < warp ? totals[lane] : 0, join);
  return join(__shfl_sync(kAllLanes, earlier, kWarpSize - 1), value);
}

}  // namespace fp8::rows

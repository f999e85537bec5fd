// Which GEMM of a batch a patch belongs to. Patches are numbered GEMM by GEMM, and a plain GEMM is
// a batch of one.
#pragma once

#include "common/overlap.cuh"
#include "gemm/params.h"

namespace fp8::gemm {

// The GEMM that holds a patch. Past the last patch, `index` is the batch's count or more.
struct Member {
  int index;
  int m_begin, m_end, m_patches;
  uint32_t patch;  // Counted from this GEMM's first.
};

// For GEMMs that all have M rows.
FP8_DEVICE Member find_in_batch(const Params& params, uint32_t patch) {
  const uint32_t index = params.by.gemm_patches.quotient(patch);
  return {int(index), 0, params.m(), params.tiling.m_patches,
          patch - index * params.by.gemm_patches.value};
}

// For GEMMs whose rows only the device knows. A warp looks at 32 at a time, one to a lane.
class Groups {
 public:
  FP8_DEVICE explicit Groups(const Params& params) : params_(params) {}

  // `patch` is no less than in the call before.
  FP8_DEVICE Member find(uint32_t patch) {
    const Batch& batch = params_.batch;
    wait_for_previous_kernel();
#pragma unroll 1
    for (; first_ < batch.count; first_ += kWarpSize) {
      int begin = 0, end = 0;
      if (first_ + lane() < batch.count)
        end = min(max(batch.ends[first_ + lane()], 0), params_.m());
      if (batch.packed) {
        end = scan(max(end, rows_before_), [](int a, int b) { return max(a, b); });
        begin = __shfl_up_sync(~0u, end, 1);
        if (lane() == 0) begin = rows_before_;
      }
      const int m_patches = params_.by.patch_m.quotient(end - begin + params_.by.patch_m.value - 1);
      const int patches = m_patches * params_.tiling.n_patches;
      const int through = patches_before_ + scan(patches, [](int a, int b) { return a + b; });

      if (const uint32_t later = __ballot_sync(~0u, patch < uint32_t(through))) {
        const int holder = __ffs(later) - 1;
        return {first_ + holder, from(holder, begin), from(holder, end), from(holder, m_patches),
                patch - from(holder, through - patches)};
      }
      rows_before_ = from(kWarpSize - 1, end);
      patches_before_ = from(kWarpSize - 1, through);
    }
    return {batch.count};
  }

  FP8_DEVICE int count_patches() {
    find(UINT32_MAX);
    return patches_before_;
  }

 private:
  FP8_DEVICE static int lane() { return threadIdx.x % kWarpSize; }
  FP8_DEVICE static int from(int lane, int value) { return __shfl_sync(~0u, value, lane); }

  // Combines the values of this lane and of those below it.
  template <class Combine>
  FP8_DEVICE static int scan(int value, Combine combine) {
#pragma unroll 1
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int below = __shfl_up_sync(~0u, value, distance);
      if (lane() >= distance) value = combine(value, below);
    }
    return value;
  }

  const Params& params_;
  // The GEMM of lane 0, and what those before it hold.
  int first_ = 0, rows_before_ = 0, patches_before_ = 0;
};

}  // namespace fp8::gemm

// Which GEMM of a batch a cluster tile belongs to. Cluster tiles are numbered GEMM by GEMM, unless
// they are interleaved.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/params.h"

namespace fp8::gemm::sm90 {

// The GEMM that holds a cluster tile. Past the last one, `index` is the batch's count or more.
struct BatchEntry {
  int index;
  int begin, end;  // Its rows of A, or for groups along K its offsets.
  int m_tiles;
  uint32_t tile;  // Counted from this GEMM's first.
};

// For GEMMs that all have M rows.
FP8_DEVICE BatchEntry find_in_batch(const Params& params, uint32_t tile) {
  if (params.tiling.interleaved && tile < params.tiling.cluster_tiles()) {
    const uint32_t turn = params.by.batches.quotient(tile);
    return {int(tile - turn * params.by.batches.value), 0, params.m(), params.tiling.m_tiles, turn};
  }
  const uint32_t index = params.by.gemm_tiles.quotient(tile);
  return {int(index), 0, params.m(), params.tiling.m_tiles,
          tile - index * params.by.gemm_tiles.value};
}

// For a grouped GEMM, whose sizes only the device knows. A warp scans 32 groups at a time.
class GroupScanner {
 public:
  FP8_DEVICE explicit GroupScanner(const Params& params) : params_(params) {}

  // `tile` is no less than in the call before.
  FP8_DEVICE BatchEntry find(uint32_t tile) {
    const Batch& batch = params_.batch;
    wait_for_previous_kernel();
#pragma unroll 1
    for (; first_ < batch.count; first_ += kWarpSize) {
      int begin = 0, end = 0;
      if (first_ + lane() < batch.count)
        end = min(max(batch.ends[first_ + lane()], 0), batch.limit);
      if (batch.contiguous) {
        end = scan(max(end, rows_before_), [](int a, int b) { return max(a, b); });
        begin = __shfl_up_sync(~0u, end, 1);
        if (lane() == 0) begin = rows_before_;
      }
      const int rows = !batch.along_k                  ? end - begin
                       : first_ + lane() < batch.count ? params_.m()
                                                       : 0;
      const int m_tiles = params_.by.cluster_m.quotient(rows + params_.by.cluster_m.value - 1);
      const int tiles = m_tiles * params_.tiling.n_tiles;
      const int through = tiles_before_ + scan(tiles, [](int a, int b) { return a + b; });

      if (const uint32_t later = __ballot_sync(~0u, tile < uint32_t(through))) {
        const int holder = __ffs(later) - 1;
        return {first_ + holder, from(holder, begin), from(holder, end), from(holder, m_tiles),
                tile - from(holder, through - tiles)};
      }
      rows_before_ = from(kWarpSize - 1, end);
      tiles_before_ = from(kWarpSize - 1, through);
    }
    return {batch.count};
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
  int first_ = 0, rows_before_ = 0, tiles_before_ = 0;
};

}  // namespace fp8::gemm::sm90

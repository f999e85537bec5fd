// Finds a tile of a grouped GEMM, whose sizes only the device knows. Every kernel shares this.
#pragma once

#include "gemm/operands.h"

namespace fp8::gemm {

// The GEMM that holds a tile. Past the last one, `index` is the batch's count or more.
struct BatchEntry {
  int index;
  int begin, end;  // Its rows of A, or for groups along K its offsets.
  int m_tiles;
  uint32_t tile;  // Counted from this GEMM's first.
};

// Tiles are numbered group by group. A warp scans 32 groups at a time.
class GroupScanner {
 public:
  // A whole warp calls this, and `tile` is no less than in the call before. Groups along K all have
  // `m` rows. `count_m_tiles` takes a group's count of rows.
  template <class CountTiles>
  FP8_DEVICE BatchEntry find(uint32_t tile, const Batch& batch, int m, int n_tiles,
                             CountTiles count_m_tiles) {
#pragma unroll 1
    for (; first_ < batch.count; first_ += kWarpSize) {
      const bool exists = first_ + lane() < batch.count;
      int begin = 0, end = exists ? min(max(batch.ends[first_ + lane()], 0), batch.limit) : 0;
      if (batch.contiguous) {
        end = scan(max(end, end_before_), [](int a, int b) { return max(a, b); });
        begin = __shfl_up_sync(~0u, end, 1);
        if (lane() == 0) begin = end_before_;
      }
      const int m_tiles = count_m_tiles(!batch.along_k ? end - begin : exists ? m : 0);
      const int tiles = m_tiles * n_tiles;
      const int through = tiles_before_ + scan(tiles, [](int a, int b) { return a + b; });

      if (const uint32_t later = __ballot_sync(~0u, tile < uint32_t(through))) {
        const int holder = __ffs(later) - 1;
        return {first_ + holder, from(holder, begin), from(holder, end), from(holder, m_tiles),
                tile - from(holder, through - tiles)};
      }
      end_before_ = from(kWarpSize - 1, end);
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

  // The group of lane 0, and what those before it hold.
  int first_ = 0, end_before_ = 0, tiles_before_ = 0;
};

}  // namespace fp8::gemm

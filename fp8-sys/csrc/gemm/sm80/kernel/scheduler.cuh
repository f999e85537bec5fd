// Which tiles a block computes. They are numbered GEMM by GEMM.
#pragma once

#include "gemm/sm80/kernel/tile.cuh"

namespace fp8::gemm::sm80 {

template <class Config>
class Scheduler {
 public:
  FP8_DEVICE explicit Scheduler(const Params& params) : params_(params) {}

  // The whole block calls this with rising numbers, while it has no other use for `shared`.
  FP8_DEVICE Tile find(uint32_t number, uint8_t* shared) {
    if (!params_.batch.grouped()) {
      const uint32_t tiles = params_.tiling.m_tiles * params_.tiling.n_tiles;
      return locate({int(number / tiles), 0, params_.a.size, 0, 0, params_.k}, number % tiles);
    }
    // If the offsets changed between the reads of two warps, those would disagree at a barrier.
    Tile& broadcast = *reinterpret_cast<Tile*>(shared);
    if (threadIdx.x < kWarpSize) find_in_groups(number, broadcast);
    __syncthreads();
    const Tile tile = broadcast;
    __syncthreads();
    return tile;
  }

 private:
  FP8_DEVICE static uint32_t count_m_tiles(const Tile& gemm) {
    return ceil_div(uint32_t(gemm.m_end - gemm.m), Config::shape().m);
  }

  // A tile of the GEMM whose first tile is `gemm`. A band of M sweeps across N before the next.
  FP8_DEVICE Tile locate(Tile gemm, uint32_t number) const {
    const uint32_t band = params_.tiling.band, band_tiles = band * params_.tiling.n_tiles;
    const uint32_t first = number / band_tiles * band, within = number % band_tiles;
    const uint32_t width = min(band, count_m_tiles(gemm) - first);
    gemm.m += (first + within % width) * Config::shape().m;
    gemm.n = within / width * Config::shape().n;
    return gemm;
  }

  // A warp scans 32 groups at a time, and the lane whose group has the tile writes it.
  FP8_DEVICE void find_in_groups(uint32_t number, Tile& tile) {
    const Batch& batch = params_.batch;
#pragma unroll 1
    for (; first_ < batch.count; first_ += kWarpSize) {
      const int index = first_ + lane();
      int begin = 0, end = index < batch.count ? min(max(batch.ends[index], 0), batch.limit) : 0;
      if (batch.contiguous) {
        end = scan(max(end, end_before_), [](int a, int b) { return max(a, b); });
        begin = __shfl_up_sync(~0u, end, 1);
        if (lane() == 0) begin = end_before_;
      }
      Tile gemm{index, begin, end, 0, 0, params_.k};
      if (batch.along_k) {
        const int k = Batch::first_block(min(index, batch.count), begin) * kBlockK;
        gemm = {index, 0, index < batch.count ? params_.a.size : 0, 0, k, k + end - begin};
      }
      const uint32_t tiles = count_m_tiles(gemm) * params_.tiling.n_tiles;
      const uint32_t through = tiles_before_ + scan(tiles, [](int a, int b) { return a + b; });
      if (number < through && number >= through - tiles)
        tile = locate(gemm, number - (through - tiles));
      if (__any_sync(~0u, number < through)) return;
      end_before_ = __shfl_sync(~0u, end, kWarpSize - 1);
      tiles_before_ = __shfl_sync(~0u, through, kWarpSize - 1);
    }
    if (lane() == 0) tile.batch = batch.count;
  }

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
  // The group of lane 0, and what those before it hold.
  int first_ = 0, end_before_ = 0;
  uint32_t tiles_before_ = 0;
};

}  // namespace fp8::gemm::sm80

// Which tiles a block computes. They are numbered GEMM by GEMM.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/sm80/kernel/tile.cuh"

namespace fp8::gemm::sm80 {

template <class Config>
class Scheduler {
 public:
  FP8_DEVICE explicit Scheduler(const Params& params) : params_(params) {}

  // The whole block calls this with rising numbers, while it has no other use for `shared`.
  FP8_DEVICE Tile find(uint32_t number, uint8_t* shared) {
    const Tiling& tiling = params_.tiling;
    const Batch& batch = params_.batch;
    const int m = params_.a.size;
    // Nothing overlaps a block's first call, so a decode step is spared the divisions.
    if (tiling.is_one_row)
      return {int(number) >= tiling.n_tiles, 0, m, int(number * kShape.n), 0, params_.k};
    BatchEntry entry;
    if (batch.grouped()) {
      entry = find_in_groups(number, *reinterpret_cast<BatchEntry*>(shared));
    } else {
      const uint32_t tiles = tiling.m_tiles * tiling.n_tiles;
      entry = {int(number / tiles), 0, m, tiling.m_tiles, number % tiles};
    }
    return entry.index < batch.count ? locate(entry) : Tile{entry.index};
  }

 private:
  static constexpr KernelShape kShape = Config::shape();

  // One warp reads the offsets. If they changed between the reads of two, those would disagree at a
  // barrier.
  FP8_DEVICE BatchEntry find_in_groups(uint32_t number, BatchEntry& broadcast) {
    if (threadIdx.x < kWarpSize) {
      const BatchEntry found =
          groups_.find(number, params_.batch, params_.a.size, params_.tiling.n_tiles,
                       [](uint32_t rows) { return ceil_div(rows, Config::shape().m); });
      if (lane() == 0) broadcast = found;
    }
    __syncthreads();
    const BatchEntry entry = broadcast;
    __syncthreads();
    return entry;
  }

  // A band of M sweeps across N before the next.
  FP8_DEVICE Tile locate(const BatchEntry& entry) const {
    const uint32_t band = params_.tiling.band, band_tiles = band * params_.tiling.n_tiles;
    const uint32_t first = entry.tile / band_tiles * band, within = entry.tile % band_tiles;
    const uint32_t width = min(band, entry.m_tiles - first);
    const int m = (first + within % width) * kShape.m, n = within / width * kShape.n;
    if (!params_.batch.along_k) return {entry.index, entry.begin + m, entry.end, n, 0, params_.k};
    const int k = Batch::first_block(entry.index, entry.begin) * kBlockK;
    return {entry.index, m, params_.a.size, n, k, k + (entry.end - entry.begin)};
  }

  const Params& params_;
  GroupScanner groups_;
};

}  // namespace fp8::gemm::sm80

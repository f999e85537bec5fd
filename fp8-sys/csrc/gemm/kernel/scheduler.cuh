// Which tiles a block computes, and over which part of K.
#pragma once

#include "gemm/kernel/shared.cuh"

namespace fp8::gemm {

FP8_DEVICE int first_patch() { return __clusterIdx().x; }

// The blocks of K that this block sums.
struct KRange {
  int begin, end;

  FP8_DEVICE explicit KRange(const Params& params) {
    const uint32_t part = params.tiling.splits == 1 ? 0 : cute::block_rank_in_cluster();
    begin = params.by.splits.quotient(part * params.tiling.k_blocks);
    end = params.by.splits.quotient((part + 1) * params.tiling.k_blocks);
  }

  FP8_DEVICE int size() const { return end - begin; }
};

// This block's tile within its cluster's patch.
struct Place {
  int row, col;

  FP8_DEVICE explicit Place(const Tiling& tiling)
      : row(tiling.cluster_rows == 1 ? 0 : cute::block_rank_in_cluster()),
        col(tiling.cluster_cols == 1 ? 0 : cute::block_rank_in_cluster()) {}
};

// A band of M sweeps across N, and the next band sweeps back, starting on what is still in L2.
// At the matrix's edge a tile may lie wholly outside it: it loads zeros and stores nothing.
template <class K>
FP8_DEVICE TileOrigin locate_tile(const Params& params, Place place, uint32_t patch) {
  const Tiling& tiling = params.tiling;
  const uint32_t m_patches = params.transposed ? tiling.col_patches : tiling.row_patches;
  const uint32_t n_patches = params.transposed ? tiling.row_patches : tiling.col_patches;
  const uint32_t band = params.by.band_patches.quotient(patch);
  const uint32_t within = patch - band * params.by.band_patches.value;
  const Divisor width =
      (band + 1) * tiling.band <= m_patches ? params.by.band : params.by.last_band;
  const uint32_t step = width.quotient(within);
  const int m = band * tiling.band + within - step * width.value;
  const int n = band % 2 == 0 ? step : n_patches - 1 - step;
  return {((params.transposed ? n : m) * tiling.cluster_rows + place.row) * K::kRows,
          ((params.transposed ? m : n) * tiling.cluster_cols + place.col) * K::kCols};
}

}  // namespace fp8::gemm

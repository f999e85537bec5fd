// Which tiles a block computes, and over which part of K.
#pragma once

#include "gemm/kernel/shared.cuh"

namespace fp8::gemm {

FP8_DEVICE int first_patch() { return __clusterIdx().x; }

// The blocks of K that this block sums.
struct KRange {
  int begin, end;

  FP8_DEVICE explicit KRange(const Tiling& tiling) : begin(0), end(tiling.k_blocks) {
    if (tiling.splits == 1) return;
    const uint32_t rank = cute::block_rank_in_cluster();
    begin = rank * tiling.k_blocks / tiling.splits;
    end = (rank + 1) * tiling.k_blocks / tiling.splits;
  }

  FP8_DEVICE int size() const { return end - begin; }
};

// This block's tile within its cluster's patch. Ranks run along the rows first.
struct Place {
  int row = 0, col = 0;

  FP8_DEVICE explicit Place(const Tiling& tiling) {
    if (tiling.multicast_blocks() == 1) return;
    // A cluster's sides are powers of two.
    const int rank = cute::block_rank_in_cluster();
    row = rank & (tiling.cluster_rows - 1);
    col = rank >> (__ffs(tiling.cluster_rows) - 1);
  }
};

// A band of M sweeps across N, and the next band sweeps back, starting on what is still in L2.
// At the matrix's edge a tile may lie wholly outside it: it loads zeros and stores nothing.
template <class K>
FP8_DEVICE TileOrigin locate_tile(const Params& params, Place place, uint32_t patch) {
  const Tiling& tiling = params.tiling;
  const uint32_t m_patches = params.transposed ? tiling.col_patches : tiling.row_patches;
  const uint32_t n_patches = params.transposed ? tiling.row_patches : tiling.col_patches;
  const uint32_t band = patch / (tiling.band * n_patches);
  const uint32_t within = patch % (tiling.band * n_patches);
  const uint32_t width = min(tiling.band, m_patches - band * tiling.band);
  const int m = band * tiling.band + within % width;
  const int n = band % 2 == 0 ? within / width : n_patches - 1 - within / width;
  return {((params.transposed ? n : m) * tiling.cluster_rows + place.row) * K::kRows,
          ((params.transposed ? m : n) * tiling.cluster_cols + place.col) * K::kCols};
}

}  // namespace fp8::gemm

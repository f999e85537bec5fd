// Which tiles a block computes, and over which part of K.
#pragma once

#include "gemm/kernel/batch.cuh"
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
// A tile that cannot move back from an edge may lie wholly outside it, and then stores nothing.
template <class K>
FP8_DEVICE Tile locate_tile(const Params& params, Place place, const Member& gemm) {
  const Tiling& tiling = params.tiling;
  const uint32_t band = params.by.band_patches.quotient(gemm.patch);
  const uint32_t within = gemm.patch - band * params.by.band_patches.value;
  const uint32_t width = min(tiling.band, gemm.m_patches - int(band) * tiling.band);
  const uint32_t step = width == tiling.band     ? params.by.band.quotient(within)
                        : params.batch.grouped() ? within / width
                                                 : params.by.last_band.quotient(within);
  const int m =
      gemm.m_begin + (band * tiling.band + within - step * width) * params.by.patch_m.value;
  const int n = (band % 2 == 0 ? step : tiling.n_patches - 1 - step) * params.patch_n;
  return {min((params.transposed ? n : m) + place.row * K::kRows, params.rows.last_origin),
          min((params.transposed ? m : n) + place.col * K::kCols, params.cols.last_origin),
          gemm.index, gemm.m_end};
}

// Visits this block's tiles in order. A whole warp calls it.
template <class K, class Visit>
FP8_DEVICE void for_each_tile(const Params& params, Visit visit) {
  const Place place(params.tiling);
  Groups groups(params);
#pragma unroll 1
  for (uint32_t patch = first_patch();; patch += params.tiling.clusters) {
    const Member gemm = params.batch.grouped() ? groups.find(patch) : find_in_batch(params, patch);
    if (gemm.index >= params.batch.count) return;
    visit(locate_tile<K>(params, place, gemm));
  }
}

}  // namespace fp8::gemm

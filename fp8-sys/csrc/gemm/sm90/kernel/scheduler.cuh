// Which tiles a block computes.
#pragma once

#include "gemm/sm90/kernel/batch.cuh"
#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

FP8_DEVICE int first_cluster_tile() { return __clusterIdx().x; }

// This block's tile within its cluster tile. Ranks run down the rows, of which there are 1, 2 or 4.
struct ClusterPosition {
  int row, col;

  FP8_DEVICE explicit ClusterPosition(const Tiling& tiling)
      : row(cute::block_rank_in_cluster() & (tiling.cluster_rows - 1)),
        col(cute::block_rank_in_cluster() >> tiling.cluster_rows / 2 & (tiling.cluster_cols - 1)) {}
};

// A band of M sweeps across N, and the next band sweeps back, starting on what is still in L2.
// A block of a cluster may get a tile that is wholly beyond the edge, and then stores nothing.
template <class Config>
FP8_DEVICE Tile locate_tile(const Params& params, ClusterPosition position,
                            const BatchEntry& gemm) {
  const Tiling& tiling = params.tiling;
  const uint32_t band = params.by.band_tiles.quotient(gemm.tile);
  const uint32_t within = gemm.tile - band * params.by.band_tiles.value;
  const uint32_t width = min(tiling.band, gemm.m_tiles - int(band) * tiling.band);
  const uint32_t step = width == tiling.band     ? params.by.band.quotient(within)
                        : params.batch.grouped() ? within / width
                                                 : params.by.last_band.quotient(within);
  const int m =
      gemm.m_begin + (band * tiling.band + within - step * width) * params.by.cluster_m.value;
  const int n = (band % 2 == 0 ? step : tiling.n_tiles - 1 - step) * params.cluster_n;
  return {min((params.swap_ab ? n : m) + position.row * Config::kRows, params.rows.last_origin),
          min((params.swap_ab ? m : n) + position.col * Config::kCols, params.cols.last_origin),
          gemm.index, gemm.m_end};
}

// Visits this block's tiles in order. A whole warp calls it.
template <class Config, class Visit>
FP8_DEVICE void for_each_tile(const Params& params, Visit visit) {
  const ClusterPosition position(params.tiling);
  GroupScanner groups(params);
#pragma unroll 1
  for (uint32_t tile = first_cluster_tile();; tile += params.tiling.clusters) {
    const BatchEntry gemm =
        params.batch.grouped() ? groups.find(tile) : find_in_batch(params, tile);
    if (gemm.index >= params.batch.count) return;
    visit(locate_tile<Config>(params, position, gemm));
  }
}

}  // namespace fp8::gemm::sm90

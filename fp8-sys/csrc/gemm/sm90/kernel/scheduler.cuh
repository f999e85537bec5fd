// Which tiles a block computes.
#pragma once

#include "gemm/sm90/kernel/batch.cuh"
#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

// A sparse GEMM has no batch, which spares its kernels the code for groups.
template <class Config>
FP8_DEVICE bool is_grouped(const Params& params) {
  return !Config::kSparse && params.batch.grouped();
}

// The number of the cluster tile that this cluster takes at one of its turns.
FP8_DEVICE uint32_t cluster_tile_at(const Params& params, uint32_t turn) {
  return __clusterIdx().x + turn * params.tiling.clusters;
}

// This block's tile within its cluster tile. Ranks run down the rows, of which there are 1, 2 or 4.
struct ClusterPosition {
  int row, col;

  FP8_DEVICE explicit ClusterPosition(const Tiling& tiling)
      : row(cute::block_rank_in_cluster() & (tiling.cluster_rows - 1)),
        col(cute::block_rank_in_cluster() >> tiling.cluster_rows / 2 & (tiling.cluster_cols - 1)) {}
};

// The first tile of a cluster tile. A band of M sweeps across N, and the next band sweeps back,
// starting on what is still in L2. `last_band` divides by the width of a band that is not whole.
template <class Divide>
FP8_DEVICE Tile locate_cluster_tile(const Params& params, const BatchEntry& gemm,
                                    Divide last_band) {
  const Tiling& tiling = params.tiling;
  const uint32_t band = params.by.band_tiles.quotient(gemm.tile);
  const uint32_t within = gemm.tile - band * params.by.band_tiles.value;
  const uint32_t width = min(tiling.band, gemm.m_tiles - int(band) * tiling.band);
  const uint32_t step =
      width == tiling.band ? params.by.band.quotient(within) : last_band(within, width);
  const int m =
      gemm.begin + (band * tiling.band + within - step * width) * params.by.cluster_m.value;
  const int n = (band % 2 == 0 ? step : tiling.n_tiles - 1 - step) * params.cluster_n;
  return {params.swap_ab ? n : m, params.swap_ab ? m : n, gemm.index, gemm.end};
}

// The cluster's work at one of its turns, if the GEMM is not grouped.
FP8_DEVICE Work find_regular_work(const Params& params, uint32_t turn) {
  const BatchEntry gemm = find_in_batch(params, cluster_tile_at(params, turn));
  if (gemm.index >= params.batch.count) return {};
  const auto divide = [&](uint32_t n, uint32_t) { return params.by.last_band.quotient(n); };
  return {locate_cluster_tile(params, gemm, divide), KRange::of_launch(params)};
}

// This block's share of a cluster tile. It may be wholly beyond the edge, and then stores nothing.
template <class Config>
FP8_DEVICE Tile locate_tile(const Params& params, ClusterPosition position, Tile first) {
  return {min(first.row + position.row * Config::kRows, params.rows.last_origin),
          min(first.col + position.col * Config::kOutCols, params.cols.last_origin), first.batch,
          first.m_end};
}

// Finds the work of a grouped GEMM, and fills the queue. It does nothing unless it is in the first
// block of a cluster. A whole warp calls it.
template <class Config>
class GroupScheduler {
 public:
  FP8_DEVICE GroupScheduler(const Params& params, WorkQueue& queue)
      : params_(params), queue_(queue), groups_(params) {}

  // Queues the work of all the turns up to this one.
  FP8_DEVICE void push_through(uint32_t turn) {
    if (!is_active()) return;
#pragma unroll 1
    for (; pushed_ <= turn && !finished_; ++pushed_) {
      const Work work = find(pushed_);
      queue_.push(pushed_, work, params_.tiling.multicast_blocks());
      finished_ = !work.exists();
    }
  }

  // The other blocks arrive on this one's barriers, so it must outlive their last arrivals.
  FP8_DEVICE void drain() const {
    if (!is_active()) return;
#pragma unroll 1
    for (uint32_t i = 0; i < WorkQueue::kSlots - 1; ++i) queue_.wait_for_room(pushed_ + i);
  }

 private:
  FP8_DEVICE bool is_active() const {
    return is_grouped<Config>(params_) && cute::block_rank_in_cluster() == 0;
  }

  FP8_DEVICE Work find(uint32_t turn) {
    BatchEntry gemm = groups_.find(cluster_tile_at(params_, turn));
    if (gemm.index >= params_.batch.count) return {};
    KRange k{0, params_.tiling.k_blocks};
    if (params_.batch.along_k) {
      const int first = Batch::first_block(gemm.index, gemm.begin);
      const int blocks = ceil_div(uint32_t(gemm.end - gemm.begin), kBlockK);
      k = blocks > 0 ? KRange{first, first + blocks} : KRange{k.end, k.end + 1};
      gemm.begin = 0, gemm.end = params_.m();
    }
    return {locate_cluster_tile(params_, gemm, [](uint32_t n, uint32_t by) { return n / by; }), k};
  }

  const Params& params_;
  WorkQueue& queue_;
  GroupScanner groups_;
  bool finished_ = false;
  uint32_t pushed_ = 0;
};

// This block's work at one of its turns. Each warp asks for every turn, in order.
template <class Config, Caller By = Caller::kWarp>
FP8_DEVICE Work next_work(const Params& params, const WorkQueue& queue, uint32_t turn) {
  const Work work =
      is_grouped<Config>(params) ? queue.pop<By>(turn) : find_regular_work(params, turn);
  return {locate_tile<Config>(params, ClusterPosition(params.tiling), work.tile), work.k};
}

}  // namespace fp8::gemm::sm90

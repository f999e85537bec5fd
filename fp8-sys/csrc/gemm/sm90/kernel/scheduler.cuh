// Which tiles a block computes.
#pragma once

#include "common/pdl.cuh"
#include "gemm/groups.cuh"
#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

// A sparse GEMM has no batch, which spares its kernels the code for groups.
template <class Config>
FP8_DEVICE bool is_grouped(const Params& params) {
  return !Config::kSparse && params.batch.grouped();
}

// The number of the cluster tile that this cluster takes at one of its turns.
FP8_DEVICE uint32_t cluster_tile_at(const Params& params, uint32_t turn) {
  return params.by.cluster_blocks.quotient(blockIdx.x) + turn * params.tiling.clusters;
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

// The GEMM that holds a cluster tile, if all have M rows. Cluster tiles are numbered GEMM by GEMM,
// unless they are interleaved.
FP8_DEVICE BatchEntry find_in_batch(const Params& params, uint32_t tile) {
  if (params.tiling.interleaved && tile < params.tiling.cluster_tiles()) {
    const uint32_t turn = params.by.batches.quotient(tile);
    return {int(tile - turn * params.by.batches.value), 0, params.m(), params.tiling.m_tiles, turn};
  }
  const uint32_t index = params.by.gemm_tiles.quotient(tile);
  return {int(index), 0, params.m(), params.tiling.m_tiles,
          tile - index * params.by.gemm_tiles.value};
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

// The tiles of a grouped GEMM differ in cost. With fixed turns, those that share weights would
// drift apart until each read them from memory. Claimed at the last moment, they start in order.
struct TileCounter {
  uint32_t claims, finished_clusters;

  // The last cluster to finish leaves both at zero.
  FP8_DEVICE void finish(uint32_t clusters) {
    if (atomicInc(&finished_clusters, clusters - 1) == clusters - 1) claims = 0;
  }
};
static __device__ TileCounter tile_counters[kCounters];

// Finds the work of a grouped GEMM, and fills the queue. It does nothing unless it is in the first
// block of a cluster. A whole warp calls it.
template <class Config>
class GroupScheduler {
 public:
  FP8_DEVICE GroupScheduler(const Params& params, WorkQueue& queue)
      : params_(params), queue_(queue) {}

  // Queues the work of this turn, and that of the next unless it has to be claimed.
  FP8_DEVICE void push_for(uint32_t turn) {
    if (!is_active()) return;
    const uint32_t last = params_.claims_tiles() ? turn : turn + 1;
#pragma unroll 1
    for (; pushed_ <= last && !finished_; ++pushed_) {
      const Work work = find(pushed_);
      queue_.push(pushed_, work, params_.tiling.multicast_blocks());
      finished_ = !work.exists();
    }
  }

  // The other blocks arrive on this one's barriers, so it must outlive their last arrivals.
  FP8_DEVICE void drain() const {
    if (!is_active()) return;
    if (params_.claims_tiles() && is_first_lane())
      tile_counters[params_.counter].finish(params_.tiling.clusters);
#pragma unroll 1
    for (uint32_t i = 0; i < WorkQueue::kSlots - 1; ++i) queue_.wait_for_room(pushed_ + i);
  }

 private:
  FP8_DEVICE bool is_active() const {
    return is_grouped<Config>(params_) && cute::block_rank_in_cluster() == 0;
  }

  FP8_DEVICE static bool is_first_lane() { return threadIdx.x % kWarpSize == 0; }

  FP8_DEVICE uint32_t choose_tile(uint32_t turn) const {
    if (!params_.claims_tiles() || turn == 0) return cluster_tile_at(params_, turn);
    queue_.wait_until_wanted(turn);
    const uint32_t claim =
        is_first_lane() ? atomicAdd(&tile_counters[params_.counter].claims, 1) : 0;
    // Two instances of one graph could share the counter, and even then tiles must not go back.
    return max(params_.tiling.clusters + __shfl_sync(~0u, claim, 0), tile_ + 1);
  }

  FP8_DEVICE Work find(uint32_t turn) {
    wait_for_previous_kernel();
    tile_ = choose_tile(turn);
    const Divisor& cluster_m = params_.by.cluster_m;
    BatchEntry gemm =
        groups_.find(tile_, params_.batch, params_.m(), params_.tiling.n_tiles,
                     [&](int rows) { return cluster_m.quotient(rows + cluster_m.value - 1); });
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
  uint32_t pushed_ = 0, tile_ = 0;
};

// This block's work at one of its turns. Each warp asks for every turn, in order.
template <class Config, Caller By = Caller::kWarp>
FP8_DEVICE Work next_work(const Params& params, const WorkQueue& queue, uint32_t turn) {
  const Work work =
      is_grouped<Config>(params) ? queue.pop<By>(turn) : find_regular_work(params, turn);
  return {locate_tile<Config>(params, ClusterPosition(params.tiling), work.tile), work.k};
}

}  // namespace fp8::gemm::sm90

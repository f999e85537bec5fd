// A consumer warpgroup: for each of its team's tiles, the mainloop and then an epilogue.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/kernel/general_epilogue.cuh"
#include "gemm/sm90/kernel/split_k.cuh"
#include "gemm/sm90/kernel/tma_epilogue.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
FP8_DEVICE void store_tile(const Params& params, SharedStorage<Config>& shared,
                           Warpgroup<Config> warpgroup, const Accumulators<Config>& accum) {
  // TMA stops at the output's edge, but knows nothing of the end of a group.
  const Tile& tile = shared.inputs[warpgroup.team()].tile;
  const bool cut = params.batch.grouped() &&
                   __any_sync(~0u, (params.swap_ab ? tile.col + Config::kCols
                                                   : tile.row + Config::kRows) > tile.m_end);
  if (cut) {
    if (warpgroup.thread() == 0) cute::tma_store_wait<0>();
    warpgroup.sync();
  }
  if (cut || params.store != Store::kTma) {
    GeneralEpilogue<Config>(params, shared, warpgroup).store(accum);
  } else if (Config::shape().always_swaps_ab() ||
             (!Config::shape().never_swaps_ab() && params.swap_ab)) {
    TmaEpilogue<Config, true>(params, shared, warpgroup).store(accum);
  } else {
    TmaEpilogue<Config, false>(params, shared, warpgroup).store(accum);
  }
}

template <class Config>
FP8_DEVICE void consume(const Params& params, SharedStorage<Config>& shared,
                        Warpgroup<Config> warpgroup) {
  constexpr bool kPingPong = Config::kTeams == 2;
  const Tiling& tiling = params.tiling;
  const int team = warpgroup.team(), blocks = KRange(params).size();
  Mainloop<Config> mainloop(params, shared, warpgroup);
  if (team == 1) mainloop.skip(blocks);
  wait_for_previous_kernel();
  const int tiles =
      params.batch.grouped() ? GroupScanner(params).count_cluster_tiles() : tiling.cluster_tiles();

  uint32_t phase = 0;
  for (int left = tiles - first_cluster_tile() - team * tiling.clusters; left > 0;
       left -= Config::kTeams * tiling.clusters, phase ^= 1) {
    // Team 0 has the first turn without being given it.
    if constexpr (kPingPong) shared.mainloop_turn[team].wait(phase ^ (team == 0));
    Accumulators<Config> accum;
    mainloop.run(accum, blocks, [&] {
      if (kPingPong && warpgroup.lane() == 0) shared.mainloop_turn[team ^ 1].arrive();
    });
    if constexpr (kPingPong) {
      mainloop.skip(blocks);
    } else if (tiling.splits > 1) {
      if (!reduce_splits(tiling.splits, shared, warpgroup, accum)) return;
    }

    shared.inputs_full[team].wait(phase);
    store_tile(params, shared, warpgroup, accum);
    __syncwarp();
    if (warpgroup.lane() == 0) shared.inputs_empty[team].arrive();
  }
  // Shared memory must outlive the stores that read it.
  if (warpgroup.thread() == 0) cute::tma_store_wait<0>();
}

}  // namespace fp8::gemm::sm90

// A consumer warpgroup: for each of its team's tiles, the mainloop and then an epilogue.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/kernel/mainloop.cuh"
#include "gemm/sm90/kernel/scheduler.cuh"
#include "gemm/sm90/kernel/split_k.cuh"

namespace fp8::gemm::sm90 {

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

  uint32_t phase = 0, buffer_phases = 0;
  for (int left = tiles - first_cluster_tile() - team * tiling.clusters; left > 0;
       left -= Config::kTeams * tiling.clusters, phase ^= 1) {
    // Team 0 has the first turn without being given it.
    if constexpr (kPingPong) shared.mainloop_turn[team].wait(phase ^ (team == 0));
    Accumulators<Config> accum;
    Destination destination{};
    mainloop.run(accum, blocks, [&] {
      if (kPingPong && warpgroup.lane() == 0) shared.mainloop_turn[team ^ 1].arrive();
      destination = prepare_epilogue(params, shared, warpgroup, phase);
    });
    SubtileRange subtiles;
    if constexpr (kPingPong) {
      mainloop.skip(blocks);
    } else if (tiling.splits > 1) {
      subtiles = reduce_splits(params, shared, warpgroup, accum);
      if (subtiles.first >= Config::kSubtiles) return;
    }

    run_epilogue(params, shared, warpgroup, accum, destination, subtiles, buffer_phases);
    __syncwarp();
    if (warpgroup.lane() == 0) shared.inputs_empty[team].arrive();
  }
  // Shared memory must outlive the stores that read it.
  if (cute::elect_one_sync()) cute::tma_store_wait<0>();
}

}  // namespace fp8::gemm::sm90

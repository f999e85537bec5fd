// A consumer warpgroup: for each of its team's tiles, the mainloop and then an epilogue.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/kernel/mainloop.cuh"
#include "gemm/sm90/kernel/scheduler.cuh"
#include "gemm/sm90/kernel/split_k.cuh"

namespace fp8::gemm::sm90 {

// What a warpgroup must know of a tile before its mainloop.
struct Assignment {
  KRange k;  // Empty past the last tile.
  bool sits_out;
};

template <class Config>
FP8_DEVICE Assignment find_assignment(const Params& params, const WorkQueue& queue,
                                      Warpgroup<Config> warpgroup, uint32_t turn, KRange launch_k) {
  if (!is_grouped<Config>(params))
    return {cluster_tile_at(params, turn) < params.tiling.cluster_tiles() ? launch_k : KRange{},
            false};
  const auto [tile, k] = next_work<Config>(params, queue, turn);
  return {k, sits_out(params, tile, warpgroup)};
}

template <class Config>
FP8_DEVICE void consume(const Params& params, SharedStorage<Config>& shared,
                        Warpgroup<Config> warpgroup) {
  constexpr bool kPingPong = Config::kTeams == 2;
  const int team = warpgroup.team();
  const KRange launch_k = KRange::of_launch(params);
  Mainloop<Config> mainloop(params, shared, warpgroup);
  wait_for_previous_kernel();

  for (uint32_t turn = 0;; ++turn) {
    const auto [k, idle] = find_assignment(params, shared.queue, warpgroup, turn, launch_k);
    const int blocks = k.size();
    if (blocks == 0) break;
    const uint32_t phase = turn / Config::kTeams % 2;
    if constexpr (kPingPong) {
      if (turn % 2 != team) {
        mainloop.skip(blocks);
        continue;
      }
      // Team 0 has the first turn without being given it.
      shared.mainloop_turn[team].wait(phase ^ (team == 0));
    }

    mainloop.start_tile(k);
    OldValues<Config> old(params, mainloop);
    if (idle) {
      mainloop.sit_out(blocks);
      shared.inputs_full[team].wait(phase);
    } else {
      Accumulators<Config> accum;
      Tile tile{};
      mainloop.run(accum, blocks, [&] {
        if (kPingPong && warpgroup.lane() == 0) shared.mainloop_turn[team ^ 1].arrive();
        tile = prepare_epilogue(params, shared, warpgroup, phase);
      });
      SubtileRange subtiles;
      if constexpr (Config::shape().can_split()) {
        if (params.tiling.splits > 1) subtiles = reduce_splits(params, shared, warpgroup, accum);
        if (subtiles.first >= Config::kSubtiles) return;
      }
      run_epilogue(params, shared, warpgroup, accum, tile, subtiles, old);
    }
    old.release_all();
    __syncwarp();
    if (warpgroup.lane() == 0) shared.inputs_empty[team].arrive();
  }
  Stores<Config>(params, shared, warpgroup).finish();
}

}  // namespace fp8::gemm::sm90

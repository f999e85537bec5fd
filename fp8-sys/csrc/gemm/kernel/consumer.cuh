// A consumer warpgroup: for each of its team's tiles, the mainloop and then an epilogue.
#pragma once

#include "common/overlap.cuh"
#include "gemm/kernel/general_epilogue.cuh"
#include "gemm/kernel/split_k.cuh"
#include "gemm/kernel/tma_epilogue.cuh"

namespace fp8::gemm {

template <class K>
FP8_DEVICE void store_tile(const Params& params, Shared<K>& shared, Group<K> group,
                           const TileSums<K>& sums) {
  // TMA stops at the output's edge, but knows nothing of the end of a group.
  const Tile& tile = shared.facts[group.team()].tile;
  const bool cut =
      params.batch.grouped() &&
      __any_sync(~0u, (params.transposed ? tile.col + K::kCols : tile.row + K::kRows) > tile.m_end);
  if (cut) {
    if (group.thread() == 0) cute::tma_store_wait<0>();
    group.sync();
  }
  if (cut || params.store != Store::kTma) {
    GeneralEpilogue<K>(params, shared, group).store(sums);
  } else if (K::shape().is_always_transposed() ||
             (!K::shape().is_never_transposed() && params.transposed)) {
    TmaEpilogue<K, true>(params, shared, group).store(sums);
  } else {
    TmaEpilogue<K, false>(params, shared, group).store(sums);
  }
}

template <class K>
FP8_DEVICE void consume(const Params& params, Shared<K>& shared, Group<K> group) {
  constexpr bool kPingPong = K::kTeams == 2;
  const Tiling& tiling = params.tiling;
  const int team = group.team(), blocks = KRange(params).size();
  Mainloop<K> mainloop(params, shared, group);
  if (team == 1) mainloop.skip(blocks);
  wait_for_previous_kernel();
  const int patches = params.batch.grouped() ? Groups(params).count_patches() : tiling.patches();

  uint32_t phase = 0;
  for (int left = patches - first_patch() - team * tiling.clusters; left > 0;
       left -= K::kTeams * tiling.clusters, phase ^= 1) {
    // Team 0 has the first turn without being given it.
    if constexpr (kPingPong) shared.turn[team].wait(phase ^ (team == 0));
    TileSums<K> sums;
    mainloop.run(sums, blocks, [&] {
      if (kPingPong && group.lane() == 0) shared.turn[team ^ 1].arrive();
    });
    if constexpr (kPingPong) {
      mainloop.skip(blocks);
    } else if (tiling.splits > 1) {
      if (!collect_splits(tiling.splits, shared, group, sums)) return;
    }

    shared.facts_full[team].wait(phase);
    store_tile(params, shared, group, sums);
    __syncwarp();
    if (group.lane() == 0) shared.facts_empty[team].arrive();
  }
  // Shared memory must outlive the stores that read it.
  if (group.thread() == 0) cute::tma_store_wait<0>();
}

}  // namespace fp8::gemm

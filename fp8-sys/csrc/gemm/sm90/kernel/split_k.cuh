// Split-K: the blocks of a cluster add up their accumulators of one tile, always in the same order.
// It is a reduce-scatter: the subtiles are dealt out to the blocks, and each stores its own.
#pragma once

#include "gemm/sm90/kernel/epilogue.cuh"

namespace fp8::gemm::sm90 {

// Returns the subtiles for which this warpgroup then holds the totals.
//
// A split tile is its block's only one, so the pipeline's stages can receive the parts. These keep
// their register layout: thread t receives from thread t of each other block, 16 bytes at a time.
template <class Config>
FP8_DEVICE SubtileRange reduce_splits(const Params& params, SharedStorage<Config>& shared,
                                      Warpgroup<Config> warpgroup, Accumulators<Config>& accum) {
  constexpr int kVectors = Config::kSubtileCols / 8,
                kVectorBytes = kWarpgroupThreads * sizeof(float4);
  warpgroup.forget_addresses();
  const int splits = params.tiling.splits, rank = cute::block_rank_in_cluster();
  TransactionBarrier& full = shared.reduction_full[warpgroup.index];

  // Calls `visit(owner, slot, accumulators, vectors)` for each subtile. Its parts lie in the
  // owner's memory from `slot` on.
  const auto for_each_subtile = [&](auto visit) {
#pragma unroll
    for (int index = 0; index < Config::kSubtiles; ++index) {
      const int col = index % Config::kAtomSubtiles * Config::kSubtileCols,
                number = warpgroup.index * Config::kSubtiles + index;
      const int turn = params.by.splits.quotient(number);
      visit(number - turn * splits, turn * (splits - 1),
            accum[index / Config::kAtomSubtiles].values + col / 2,
            min(kVectors, (Config::kCols - col) / 8));
    }
  };
  const auto part = [&](int slot) {
    return reinterpret_cast<float4*>(shared.stage(0) + slot * kVectors * kVectorBytes) +
           warpgroup.thread();
  };

  // Past this point no block reads its stages.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();

  int expected = 0;
  for_each_subtile([&](int owner, int slot, const float* values, int vectors) {
    if (owner == rank) {
      expected += (splits - 1) * vectors * kVectorBytes;
      return;
    }
    const uint32_t first = in_block(owner, part(slot + rank - (rank > owner))),
                   barrier = in_block(owner, &full);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) { return __float_as_uint(values[4 * i + j]); };
      if (i < vectors)
        send(first + i * kVectorBytes, {word(0), word(1), word(2), word(3)}, barrier);
    }
  });
  if (expected == 0) return {Config::kSubtiles};

  if (warpgroup.thread() == 0) full.arrive_and_expect_tx(expected);
  full.wait(0);
  for_each_subtile([&](int owner, int slot, float* totals, int vectors) {
    if (owner != rank) return;
#pragma unroll 1
    for (int sender = 0; sender < splits - 1; ++sender) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i >= vectors) break;
        const float4 four = part(slot + sender)[i * kWarpgroupThreads];
        float* total = totals + 4 * i;
        total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
      }
    }
  });
  return find_own_subtiles(params, warpgroup);
}

}  // namespace fp8::gemm::sm90

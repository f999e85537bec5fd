// Split-K: the blocks of a cluster add up their accumulators of one tile, always in the same order.
#pragma once

#include "gemm/sm90/kernel/mainloop.cuh"

namespace fp8::gemm::sm90 {

// Writes four values into another block's shared memory, and counts their bytes on its barrier.
FP8_DEVICE void send(uint32_t address, const float* values, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

// Warpgroup g of block g is the reducer for warpgroup g of every block. Returns whether the caller
// is a reducer, which then holds the totals.
//
// A split tile is its block's only one, so the pipeline's stages can receive the parts. These keep
// their register layout: thread t receives from thread t of each other block, 16 bytes at a time.
template <class Config>
FP8_DEVICE bool reduce_splits(int splits, SharedStorage<Config>& shared,
                              Warpgroup<Config> warpgroup, Accumulators<Config>& accum) {
  constexpr int kAtomQuads = Fragment<Config::kCols>::kSize / 4,
                kQuads = Config::kAtoms * kAtomQuads;
  const auto quad = [&](int i) { return &accum[i / kAtomQuads].values[i % kAtomQuads * 4]; };
  const auto slot = [&](int sender, int i) {
    return reinterpret_cast<float4*>(shared.stage(0)) + (sender * kQuads + i) * kWarpgroupThreads +
           warpgroup.thread();
  };
  const int rank = cute::block_rank_in_cluster(), reducer = warpgroup.index;

  // Past this point no block reads its stages.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();

  if (rank != reducer) {
    const auto remote = [reducer](const void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), reducer);
    };
    const uint32_t first = remote(slot(rank - (rank > reducer), 0));
    const uint32_t barrier = remote(&shared.reduction_full);
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      send(first + i * kWarpgroupThreads * sizeof(float4), quad(i), barrier);
    return false;
  }

  if (warpgroup.thread() == 0)
    shared.reduction_full.arrive_and_expect_tx(Config::shape().reduction_bytes(splits));
  shared.reduction_full.wait(0);
#pragma unroll 1
  for (int sender = 0; sender < splits - 1; ++sender) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 part = *slot(sender, i);
      float* total = quad(i);
      total[0] += part.x;
      total[1] += part.y;
      total[2] += part.z;
      total[3] += part.w;
    }
  }
  return true;
}

}  // namespace fp8::gemm::sm90

// Split-K: the blocks of a cluster add up their sums of one tile, always in the same order.
#pragma once

#include "gemm/kernel/mainloop.cuh"

namespace fp8::gemm {

// Writes four values into another block's shared memory, and counts their bytes on its barrier.
FP8_DEVICE void send(uint32_t address, const float* values, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

// Group g of block g collects the sums of every group g. Returns whether that is the caller, which
// then holds the totals.
//
// A split tile is its block's only one, so the pipeline's stages can serve as the inbox. Sums
// travel as they lie in registers: each thread receives from its namesakes, 16 bytes at a time.
template <class K>
FP8_DEVICE bool collect_splits(int splits, Shared<K>& shared, Group<K> group, TileSums<K>& sums) {
  constexpr int kSlabQuads = Fragment<K::kCols>::kSize / 4, kQuads = K::kSlabs * kSlabQuads;
  const auto quad = [&](int i) { return &sums[i / kSlabQuads].values[i % kSlabQuads * 4]; };
  const auto slot = [&](int sender, int i) {
    return reinterpret_cast<float4*>(shared.stage(0)) + (sender * kQuads + i) * kGroupThreads +
           group.thread();
  };
  const int rank = cute::block_rank_in_cluster(), collector = group.index;

  // Past this point no block reads its stages.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();

  if (rank != collector) {
    const auto remote = [collector](const void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), collector);
    };
    const uint32_t first = remote(slot(rank - (rank > collector), 0));
    const uint32_t barrier = remote(&shared.inbox_full);
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      send(first + i * kGroupThreads * sizeof(float4), quad(i), barrier);
    return false;
  }

  if (group.thread() == 0) shared.inbox_full.arrive_and_expect_tx(K::shape().inbox_bytes(splits));
  shared.inbox_full.wait(0);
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

}  // namespace fp8::gemm

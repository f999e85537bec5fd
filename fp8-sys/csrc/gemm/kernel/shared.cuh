// A block's shared memory, and the barriers through which its warps hand work to each other.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/kernel/instructions.cuh"
#include "gemm/params.h"

namespace fp8::gemm {

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

template <class AnyBarrier, int Count>
FP8_DEVICE void init_all(AnyBarrier (&barriers)[Count], int arrivals) {
#pragma unroll
  for (AnyBarrier& barrier : barriers) barrier.init(arrivals);
}

// A tile's first row of each operand.
struct TileOrigin {
  int row, col;
};

// All that the epilogue needs to know about a tile.
template <class K>
struct TileFacts {
  static constexpr int kLongerSide = K::kRows > K::kCols ? K::kRows : K::kCols;

  alignas(16) float row_scales[K::kRows];
  alignas(16) float col_scales[K::kCols];
  // Along the side that B is on. Without a bias it is -0, which changes no sum.
  alignas(16) float bias[kLongerSide];
  TileOrigin origin;
};

// The pipeline's stages follow this struct. Each holds a block of K: the slabs, then the columns.
template <class K>
struct alignas(kSwizzleBytes) Shared {
  uint8_t staging[K::kGroups][K::shape().staging_bytes()];
  TileFacts<K> facts[K::kTeams];
  TransactionBarrier stage_full[K::shape().max_stages()];
  Barrier stage_empty[K::shape().max_stages()];
  Barrier facts_full[K::kTeams];
  Barrier facts_empty[K::kTeams];
  // A ping-pong team may start its mainloop.
  Barrier turn[K::kTeams];
  // The other blocks' sums have arrived, under split-K.
  TransactionBarrier inbox_full;

  FP8_DEVICE uint8_t* stage(int index) {
    return reinterpret_cast<uint8_t*>(this + 1) + index * K::kStageBytes;
  }

  // Called by one thread of each of the first two warps, since a thread sets them up one by one.
  FP8_DEVICE void init_barriers(const Tiling& tiling, int warp) {
    constexpr int kTeamWarps = K::kTeamGroups * kGroupWarps;
    if (warp == 0) {
      // A block writes into its peers' stages too, so it waits for their consumers as well.
      init_all(stage_empty, kTeamWarps * tiling.multicast_blocks());
    } else {
      init_all(stage_full, 1);
      init_all(facts_full, kWarpSize);
      init_all(facts_empty, kTeamWarps);
      init_all(turn, kTeamWarps);
      inbox_full.init(1);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// A position in the ring of stages. The phase flips on each lap.
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  FP8_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  FP8_DEVICE void skip(int count, int stages) {
    const uint32_t end = stage + count;
    phase ^= end / stages & 1;
    stage = end % stages;
  }
};

// A consumer warpgroup.
template <class K>
struct Group {
  int index;

  FP8_DEVICE int team() const { return K::kTeams == 1 ? 0 : index; }
  // Its first slab among the tile's.
  FP8_DEVICE int first_slab() const { return K::kTeamGroups == 1 ? 0 : index * K::kSlabs; }
  FP8_DEVICE static int thread() { return threadIdx.x % kGroupThreads; }
  FP8_DEVICE static int warp() { return thread() / kWarpSize; }
  FP8_DEVICE static int lane() { return threadIdx.x % kWarpSize; }

  FP8_DEVICE void sync() const { cutlass::arch::NamedBarrier::sync(kGroupThreads, index); }
};

}  // namespace fp8::gemm

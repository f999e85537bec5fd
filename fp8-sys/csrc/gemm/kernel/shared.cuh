// A block's shared memory, and the barriers through which its warps hand work to each other.
#pragma once

#include <cutlass/arch/barrier.h>

#include <numeric>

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

struct Tile {
  int row, col;  // Its first row of each operand.
  int batch;     // Its GEMM,
  int m_end;     // and where that one's rows of A end.
};

// All that the epilogue needs to know about a tile.
template <class K>
struct TileFacts {
  static constexpr int kLongerSide = K::kRows > K::kCols ? K::kRows : K::kCols;

  alignas(16) float row_scales[K::kRows];
  alignas(16) float col_scales[K::kCols];
  // Along the side that B is on. Without a bias it is -0, which changes no sum.
  alignas(16) float bias[kLongerSide];
  Tile tile;
};

// The scales of one side of a tile for a few blocks of K: one for each `Unit` of its `Size` rows.
template <int Size, int Unit>
struct SideScales {
  static_assert(Size % Unit == 0);
  static constexpr int kUnit = Unit, kLines = Size / Unit;
  // The padding spreads a warp's writes over all banks.
  alignas(8) float values[kScaleBlocks][round_up(kLines, 16) + 8];
};

template <class K, bool = K::kBlockScaled>
struct ScaleRing {
  FP8_DEVICE void init_barriers(int) {}
};

template <class K>
struct ScaleRing<K, true> {
  // Counted from a tile's edge, a unit that divides both the tile and 128 never straddles a block.
  using Rows = SideScales<K::kRows, K::shape().scales == Scales::kColGroups ? kSlabRows : 1>;
  using Cols =
      SideScales<K::kCols,
                 K::shape().scales == Scales::kRowGroups ? std::gcd(K::kCols, kBlockK) : 1>;
  struct Slot {
    Rows rows;
    Cols cols;
  };
  // A small tile gets through a slot sooner than memory can refill it.
  static constexpr int kSlots = sizeof(Slot) <= 3 * 1024 ? 4 : 2;

  Slot slots[kSlots];
  Barrier full[kSlots], empty[kSlots];

  FP8_DEVICE void init_barriers(int consumer_warps) {
    init_all(full, kWarpSize);
    init_all(empty, consumer_warps);
  }
};

// The pipeline's stages follow this struct. Each holds a block of K: the slabs, then the columns.
template <class K>
struct alignas(kSwizzleBytes) Shared {
  uint8_t staging[K::kGroups][K::shape().staging_bytes()];
  TileFacts<K> facts[K::kTeams];
  ScaleRing<K> scales;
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
      scales.init_barriers(kTeamWarps);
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

  FP8_DEVICE void skip(int count, Divisor stages) {
    const uint32_t laps = stages.quotient(stage + count);
    phase ^= laps & 1;
    stage += count - laps * stages.value;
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

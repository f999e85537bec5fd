// The units of work: a block's tile and its range of K, and the warpgroup that computes a part.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/sm90/kernel/instructions.cuh"
#include "gemm/sm90/params.h"

namespace fp8::gemm::sm90 {

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

template <class AnyBarrier, int Count>
FP8_DEVICE void init_all(AnyBarrier (&barriers)[Count], int arrivals) {
#pragma unroll
  for (int i = 0; i < Count; ++i) barriers[i].init(arrivals);
}

// The blocks of K that this thread block accumulates.
struct KRange {
  int begin, end;

  // Unless groups lie along K, every tile of a launch has this range.
  FP8_DEVICE static KRange of_launch(const Params& params) {
    const uint32_t part = params.tiling.splits == 1 ? 0 : cute::block_rank_in_cluster();
    return {int(params.by.splits.quotient(part * params.tiling.k_blocks)),
            int(params.by.splits.quotient((part + 1) * params.tiling.k_blocks))};
  }

  FP8_DEVICE int size() const { return end - begin; }
};

struct alignas(16) Tile {
  int row, col;  // Its first row of each operand.
  int batch;     // The index of its GEMM in the batch.
  int m_end;     // Where that GEMM's rows of A end.
};

// What a block, or a cluster of them, computes next.
struct Work {
  Tile tile;
  KRange k;

  // Past the last tile there is none.
  FP8_DEVICE bool exists() const { return k.size() > 0; }
  // An empty group along K gets one block from beyond the operands' edge, where TMA reads zeros.
  FP8_DEVICE bool is_all_zeros(const Params& params) const {
    return k.begin >= params.tiling.k_blocks;
  }
};

// The row of an operand with `size` rows that a tile at `origin` has at `index`. Beyond the edge,
// the last one repeats. A gated tile has `Run` rows from each half of B, and `size` is one half's.
template <int Run>
FP8_DEVICE int operand_row(int origin, uint32_t index, int size) {
  return min(origin + int(index % Run), size - 1) + int(index / Run) * size;
}

// A consumer warpgroup, as one of its threads sees it.
template <class Config>
struct Warpgroup {
  int index, warp_index;  // In the block, and in the warpgroup. The compiler knows both as uniform.
  uint32_t thread_in_block = threadIdx.x;

  FP8_DEVICE int team() const { return Config::kTeams == 1 ? 0 : index; }
  // Its first atom among the tile's.
  FP8_DEVICE int first_atom() const {
    return Config::kTeamWarpgroups == 1 ? 0 : index * Config::kAtoms;
  }
  FP8_DEVICE uint32_t thread() const { return thread_in_block % kWarpgroupThreads; }
  FP8_DEVICE uint32_t warp() const { return thread() / kWarpSize; }
  FP8_DEVICE uint32_t lane() const { return thread_in_block % kWarpSize; }
  // In an atom, this thread's accumulators lie in this row and in the one 8 below it.
  FP8_DEVICE uint32_t upper_row() const { return warp() * 16 + lane() / 4; }
  // In each 8 columns, they lie in this column and in the next.
  FP8_DEVICE uint32_t left_col() const { return lane() % 4 * 2; }

  // Makes the compiler compute afresh what depends on the thread. It would otherwise hoist the
  // epilogue's many addresses above the mainloop, which has no registers for them.
  FP8_DEVICE void forget_addresses() { asm volatile("" : "+r"(thread_in_block)); }

  // Whether this is the one elected thread of that warp.
  FP8_DEVICE bool leads(int warp) const { return warp_index == warp && cute::elect_one_sync(); }

  // Each warpgroup has named barriers of its own. `threads` counts all who meet at one.
  FP8_DEVICE void sync(int barrier = 0, int threads = kWarpgroupThreads) const {
    asm volatile("bar.sync %0, %1;" ::"r"(id_of(barrier)), "r"(threads) : "memory");
  }
  FP8_DEVICE void arrive(int barrier, int threads) const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id_of(barrier)), "r"(threads) : "memory");
  }
  // __syncthreads uses the first.
  FP8_DEVICE int id_of(int barrier) const { return 1 + barrier * Config::kWarpgroups + index; }
};

// Whether a warpgroup skips a tile, since none of its rows belongs to the tile's group.
template <class Config>
FP8_DEVICE bool sits_out(const Params& params, const Tile& tile, Warpgroup<Config> warpgroup) {
  const int m = params.swap_ab ? tile.col : tile.row + warpgroup.first_atom() * kAtomRows;
  return Config::shape().skips_empty_atoms() && params.batch.grouped() && m >= tile.m_end;
}

// The subtiles that a warpgroup stores: all of its own, unless K is split.
struct SubtileRange {
  int first = 0, step = 1;
};

// Under split-K, the subtiles of a tile are dealt out to the blocks of the cluster.
template <class Config>
FP8_DEVICE SubtileRange find_own_subtiles(const Params& params, Warpgroup<Config> warpgroup) {
  const int splits = params.tiling.splits;
  const uint32_t distance =
      cute::block_rank_in_cluster() + warpgroup.index * Config::kSubtiles * (splits - 1);
  return {int(distance - params.by.splits.quotient(distance) * splits), splits};
}

template <class Config>
using Accumulators = Fragment<Config::kCols>[Config::kAtoms];

}  // namespace fp8::gemm::sm90

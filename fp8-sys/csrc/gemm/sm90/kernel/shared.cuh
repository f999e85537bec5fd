// A block's shared memory, and the barriers through which its warps hand work to each other.
#pragma once

#include <cutlass/arch/barrier.h>

#include <numeric>

#include "gemm/sm90/kernel/instructions.cuh"
#include "gemm/sm90/params.h"

namespace fp8::gemm::sm90 {

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

template <class AnyBarrier, int Count>
FP8_DEVICE void init_all(AnyBarrier (&barriers)[Count], int arrivals) {
#pragma unroll
  for (AnyBarrier& barrier : barriers) barrier.init(arrivals);
}

struct Tile {
  int row, col;  // Its first row of each operand.
  int batch;     // The index of its GEMM in the batch.
  int m_end;     // Where that GEMM's rows of A end.
};

// All that the epilogue needs to know about a tile.
template <class Config>
struct EpilogueInputs {
  static constexpr int kLongerSide = Config::kRows > Config::kCols ? Config::kRows : Config::kCols;

  alignas(16) float row_scales[Config::kRows];
  alignas(16) float col_scales[Config::kCols];
  // Along the side that B is on. Without a bias it is -0, which changes no value, not even a zero.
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

template <class Config, bool = Config::kBlockScaled>
struct ScaleRing {
  FP8_DEVICE void init_barriers(int) {}
};

template <class Config>
struct ScaleRing<Config, true> {
  // Counted from a tile's edge, a unit that divides both the tile and 128 never straddles a block.
  using Rows = SideScales<Config::kRows, Config::shape().scales == Scales::k2D1D ? kAtomRows : 1>;
  using Cols =
      SideScales<Config::kCols,
                 Config::shape().scales == Scales::k1D2D ? std::gcd(Config::kCols, kBlockK) : 1>;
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

// The pipeline's stages follow this struct. Each holds a block of K: the atoms, then the columns.
template <class Config>
struct alignas(kSwizzleBytes) SharedStorage {
  uint8_t staging[Config::kWarpgroups][Config::shape().staging_bytes()];
  EpilogueInputs<Config> inputs[Config::kTeams];
  ScaleRing<Config> scales;
  TransactionBarrier stage_full[Config::shape().max_stages()];
  Barrier stage_empty[Config::shape().max_stages()];
  Barrier inputs_full[Config::kTeams];
  Barrier inputs_empty[Config::kTeams];
  // A ping-pong team may start its mainloop.
  Barrier mainloop_turn[Config::kTeams];
  // The other blocks' accumulators have arrived, under split-K.
  TransactionBarrier reduction_full;

  FP8_DEVICE uint8_t* stage(int index) {
    return reinterpret_cast<uint8_t*>(this + 1) + index * Config::kStageBytes;
  }

  // Called by one thread of each of the first two warps, which halves the time of the prologue.
  FP8_DEVICE void init_barriers(const Tiling& tiling, int warp) {
    constexpr int kTeamWarps = Config::kTeamWarpgroups * kWarpgroupWarps;
    if (warp == 0) {
      // A block writes into its peers' stages too, so it waits for their consumers as well.
      init_all(stage_empty, kTeamWarps * tiling.multicast_blocks());
      scales.init_barriers(kTeamWarps);
    } else {
      init_all(stage_full, 1);
      init_all(inputs_full, kWarpSize);
      init_all(inputs_empty, kTeamWarps);
      init_all(mainloop_turn, kTeamWarps);
      reduction_full.init(1);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// A position in the ring of stages. The phase flips each time that it wraps.
struct PipelineState {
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
template <class Config>
struct Warpgroup {
  int index;

  FP8_DEVICE int team() const { return Config::kTeams == 1 ? 0 : index; }
  // Its first atom among the tile's.
  FP8_DEVICE int first_atom() const {
    return Config::kTeamWarpgroups == 1 ? 0 : index * Config::kAtoms;
  }
  FP8_DEVICE static int thread() { return threadIdx.x % kWarpgroupThreads; }
  FP8_DEVICE static int warp() { return thread() / kWarpSize; }
  FP8_DEVICE static int lane() { return threadIdx.x % kWarpSize; }

  FP8_DEVICE void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, index); }
};

}  // namespace fp8::gemm::sm90

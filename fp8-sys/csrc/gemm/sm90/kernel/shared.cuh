// A block's shared memory, and the barriers through which its warps hand work to each other.
#pragma once

#include "gemm/sm90/kernel/block_scales.cuh"
#include "gemm/sm90/kernel/work_queue.cuh"

namespace fp8::gemm::sm90 {

// All that the epilogue needs to know about a tile.
template <class Config>
struct EpilogueInputs {
  static constexpr int kLongerSide = Config::kRows > Config::kCols ? Config::kRows : Config::kCols;

  alignas(16) float row_scales[Config::kBlockScaled ? 1 : Config::kRows];
  alignas(16) float col_scales[Config::kBlockScaled || Config::kWeightOnly ? 1 : Config::kCols];
  // Along the side that B is on. Without a bias it is -0, which changes no value, not even a zero.
  alignas(16) float bias[kLongerSide];
  Tile tile;
  float multiplier;
};

// The pipeline's stages follow this struct, and the epilogue's staging buffers follow them. A stage
// holds the atoms of the row operand, then the column operand.
template <class Config>
struct alignas(kSwizzleBytes) SharedStorage {
  EpilogueInputs<Config> inputs[Config::kTeams];
  WorkQueue queue;
  ScaleRing<Config> scales;
  TransactionBarrier stage_full[Config::shape().max_stages()];
  Barrier stage_empty[Config::shape().max_stages()];
  Barrier inputs_full[Config::kTeams];
  Barrier inputs_empty[Config::kTeams];
  // A ping-pong team may start its mainloop.
  Barrier mainloop_turn[Config::kTeams];
  // The other blocks' accumulators have arrived, under split-K.
  TransactionBarrier reduction_full[Config::kWarpgroups];

  FP8_DEVICE uint8_t* stage(int index) {
    return reinterpret_cast<uint8_t*>(this + 1) + index * Config::kStageBytes;
  }

  // One thread of each of the first two warps calls this, since the prologue waits for them.
  FP8_DEVICE void init_barriers(const Params& params, int warp) {
    constexpr int kTeamWarps = Config::kTeamWarpgroups * kWarpgroupWarps;
    if (warp == 0) {
      // A block writes into its peers' stages too, so it waits for their consumers as well.
      init_all(stage_empty, kTeamWarps * params.tiling.multicast_blocks());
      init_all(reduction_full, 1);
    } else {
      init_all(stage_full, Config::kBlockScaled && !params.tma_scales ? 2 : 1);
      init_all(inputs_full, kWarpSize);
      init_all(inputs_empty, kTeamWarps);
      init_all(mainloop_turn, kTeamWarps);
      const int warps = Config::kWarpgroups * kWarpgroupWarps + 2 +
                        Config::kStoreWarps * params.out_kind.has(OutputKind::kTma);
      if (params.batch.grouped()) queue.init(warps * params.tiling.multicast_blocks());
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

}  // namespace fp8::gemm::sm90

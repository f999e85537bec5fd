// The epilogue-load warp, which fetches each tile's scales and bias while the tile is being
// multiplied. In a grouped GEMM it also schedules the tiles.
#pragma once

#include "common/numbers.cuh"
#include "common/pdl.cuh"
#include "gemm/sm90/kernel/scale_loader.cuh"
#include "gemm/sm90/kernel/scheduler.cuh"
#include "gemm/sm90/kernel/subtile.cuh"

namespace fp8::gemm::sm90 {

// Up to `Capacity` values on their way from global to shared memory, spread over a warp.
template <int Capacity, int Run>
struct WarpBuffer {
  static constexpr int kRounds = ceil_div(Capacity, kWarpSize);
  float values[kRounds];

  // Value i is `load` of the operand's row that the tile has at i.
  template <class Load>
  FP8_DEVICE WarpBuffer(int origin, int size, Load load) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      values[round] = load(operand_row<Run>(origin, min(index(round), Capacity - 1), size));
  }

  FP8_DEVICE void store(float (&target)[Capacity]) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (index(round) < Capacity) target[index(round)] = values[round];
    }
  }

  FP8_DEVICE static int index(int round) { return round * kWarpSize + threadIdx.x % kWarpSize; }
};

// The first argument gives the count, which is 1 if the epilogue is not to apply these scales.
template <int Run, int Count>
FP8_DEVICE WarpBuffer<Count, Run> gather_scales(const float (&)[Count], const Operand& operand,
                                                int batch, int origin, bool ignored) {
  const float* scales = operand.scales_of(batch);
  return {origin, operand.size,
          [&](int row) { return Count > 1 && !ignored ? scales[row * operand.scale_step] : 1.0f; }};
}

template <int Count, int Run>
FP8_DEVICE WarpBuffer<Count, Run> gather_bias(const Output& out, int batch, int origin, int size) {
  if (!out.bias) return {origin, size, [](int) { return -0.0f; }};
  if (out.bias_dtype == FP8_DTYPE_F32) {
    const float* bias = static_cast<const float*>(out.bias) + batch * out.bias_stride;
    return {origin, size, [&](int n) { return bias[n]; }};
  }
  const uint16_t* bias = static_cast<const uint16_t*>(out.bias) + batch * out.bias_stride;
  return {origin, size, [&](int n) { return unpack_halves(bias[n], out.bias_dtype).x; }};
}

template <class Config>
FP8_DEVICE void load_epilogue_inputs(const Params& params, SharedStorage<Config>& shared,
                                     const Work& work, uint32_t turn) {
  const Tile& tile = work.tile;
  const bool zeros = !Config::kGated && work.is_all_zeros(params);
  const uint32_t team = turn % Config::kTeams, phase = turn / Config::kTeams % 2;
  EpilogueInputs<Config>& inputs = shared.inputs[team];
  // The loads start before the wait, since they take longer than the mainloop of a short K.
  const auto row_scales =
      gather_scales<Config::kRows>(inputs.row_scales, params.rows, tile.batch, tile.row, zeros);
  const auto col_scales =
      gather_scales<Config::kOutCols>(inputs.col_scales, params.cols, tile.batch, tile.col, zeros);
  const float multiplier = params.out.multiplier ? *params.out.multiplier : 1.0f;
  shared.inputs_empty[team].wait(phase ^ 1);
  row_scales.store(inputs.row_scales);
  col_scales.store(inputs.col_scales);
  constexpr int kBiases = EpilogueInputs<Config>::kLongerSide;
  gather_bias<kBiases, Config::kGated ? Config::kOutCols : kBiases>(
      params.out, tile.batch, params.swap_ab ? tile.row : tile.col,
      params.swap_ab ? params.rows.size : params.cols.size)
      .store(inputs.bias);
  if (threadIdx.x % kWarpSize == 0) inputs.tile = tile, inputs.multiplier = multiplier;
  shared.inputs_full[team].arrive();
}

// Pulls a tile of the output into L2, from where the producer will load it.
template <class Config>
FP8_DEVICE void prefetch_output(const Params& params, const Tile& tile) {
  const AnyOutput output{params.out_kind.bytes(), params.swap_ab};
#pragma unroll 1
  for (int index = 0; index < Config::kTeamWarpgroups * Config::kSubtiles; ++index) {
    Subtile<Config, AnyOutput>(params, output, tile, 0, index)
        .for_each_box([](const CUtensorMap* map, int, OutputCorner at) {
          cute::SM90_TMA_LOAD_4D::PREFETCH::copy(map, at.n, at.row, at.more_rows, at.batch);
        });
  }
}

template <class Config>
FP8_DEVICE void run_epilogue_load_warp(const Params& params, SharedStorage<Config>& shared) {
  [[maybe_unused]] ScaleCopier<Config> block_scales(params, shared);
  GroupScheduler<Config> scheduler(params, shared.queue);
#pragma unroll 1
  for (uint32_t turn = 0;; ++turn) {
    scheduler.push_for(turn);
    const Work work = next_work<Config>(params, shared.queue, turn);
    if (!work.exists()) break;
    wait_for_previous_kernel();
    if constexpr (Config::kBlockScaled) {
      if (!params.tma_scales) block_scales.copy(work);
    }
    load_epilogue_inputs(params, shared, work, turn);
    if (params.old_stages > 0 && cute::elect_one_sync()) prefetch_output<Config>(params, work.tile);
    __syncwarp();
    if constexpr (Config::kBlockScaled) {
      if (!params.tma_scales) block_scales.pass_old_stages();
    }
  }
  scheduler.drain();
}

}  // namespace fp8::gemm::sm90

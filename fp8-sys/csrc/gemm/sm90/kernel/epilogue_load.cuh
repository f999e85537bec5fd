// The epilogue-load warp, which fetches each tile's scales and bias while the tile is being
// multiplied.
#pragma once

#include "common/numbers.cuh"
#include "common/pdl.cuh"
#include "gemm/sm90/kernel/block_scales.cuh"

namespace fp8::gemm::sm90 {

// Up to `Capacity` values on their way from global to shared memory, spread over a warp.
template <int Capacity>
struct WarpBuffer {
  static constexpr int kRounds = ceil_div(Capacity, kWarpSize);
  float values[kRounds];

  // Value i is `load(origin + i)`. Past `size`, the last one repeats.
  template <class Load>
  FP8_DEVICE WarpBuffer(int origin, int size, Load load) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      values[round] = load(min(origin + index(round), size - 1));
  }

  FP8_DEVICE void store(float (&target)[Capacity]) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (index(round) < Capacity) target[index(round)] = values[round];
    }
  }

  FP8_DEVICE static int index(int round) { return round * kWarpSize + threadIdx.x % kWarpSize; }
};

// Ones stand in for scales that the epilogue is not to apply.
template <int Count, bool Applied>
FP8_DEVICE WarpBuffer<Count> gather_scales(const Operand& operand, int batch, int origin) {
  const float* scales = operand.scales_of(batch);
  return {origin, operand.size,
          [&](int row) { return Applied ? scales[row * operand.scale_step] : 1.0f; }};
}

template <int Count>
FP8_DEVICE WarpBuffer<Count> gather_bias(const Output& out, int batch, int origin, int size) {
  if (!out.bias) return {origin, size, [](int) { return -0.0f; }};
  if (out.bias_dtype == FP8_DTYPE_F32) {
    const float* bias = static_cast<const float*>(out.bias) + batch * out.bias_stride;
    return {origin, size, [&](int n) { return bias[n]; }};
  }
  const uint16_t* bias = static_cast<const uint16_t*>(out.bias) + batch * out.bias_stride;
  return {origin, size, [&](int n) { return unpack_halves(bias[n], out.bias_dtype).x; }};
}

// `count` is the number of tiles that this block had before `tile`.
template <class Config>
FP8_DEVICE void load_epilogue_inputs(const Params& params, SharedStorage<Config>& shared,
                                     const Tile& tile, uint32_t count) {
  const uint32_t team = count % Config::kTeams, phase = count / Config::kTeams % 2;
  EpilogueInputs<Config>& inputs = shared.inputs[team];
  // The loads start before the wait, since they take longer than the mainloop of a short K.
  const auto row_scales =
      gather_scales<Config::kRows, !Config::kBlockScaled>(params.rows, tile.batch, tile.row);
  const auto col_scales =
      gather_scales<Config::kCols, !(Config::kBlockScaled || Config::kWeightOnly)>(
          params.cols, tile.batch, tile.col);
  shared.inputs_empty[team].wait(phase ^ 1);
  row_scales.store(inputs.row_scales);
  col_scales.store(inputs.col_scales);
  gather_bias<EpilogueInputs<Config>::kLongerSide>(
      params.out, tile.batch, params.swap_ab ? tile.row : tile.col,
      params.swap_ab ? params.rows.size : params.cols.size)
      .store(inputs.bias);
  if (threadIdx.x % kWarpSize == 0) inputs.tile = tile;
  shared.inputs_full[team].arrive();
}

template <class Config>
FP8_DEVICE void run_epilogue_load_warp(const Params& params, SharedStorage<Config>& shared) {
  [[maybe_unused]] ScaleFeeder<Config> feeder(params, shared);
  uint32_t count = 0;
  for_each_tile<Config>(params, [&](const Tile& tile) {
    wait_for_previous_kernel();
    if constexpr (Config::kBlockScaled) feeder.feed(tile);
    load_epilogue_inputs(params, shared, tile, count++);
  });
  if constexpr (Config::kBlockScaled) feeder.drain();
}

}  // namespace fp8::gemm::sm90

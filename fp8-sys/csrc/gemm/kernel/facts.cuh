// One warp that fetches each tile's scales and bias while the tile is being multiplied.
#pragma once

#include "common/numbers.cuh"
#include "common/overlap.cuh"
#include "gemm/kernel/block_scales.cuh"

namespace fp8::gemm {

// Up to `Capacity` values on their way from global to shared memory, spread over a warp.
template <int Capacity>
struct Gathered {
  static constexpr int kRounds = ceil_div(Capacity, kWarpSize);
  float values[kRounds];

  // Value i is `load(origin + i)`. Past `size`, the last one repeats.
  template <class Load>
  FP8_DEVICE Gathered(int origin, int size, Load load) {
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
FP8_DEVICE Gathered<Count> gather_scales(const Operand& operand, int batch, int origin) {
  const float* scales = operand.scales_of(batch);
  return {origin, operand.size,
          [&](int row) { return Applied ? scales[row * operand.scale_step] : 1.0f; }};
}

template <int Count>
FP8_DEVICE Gathered<Count> gather_bias(const Output& out, int batch, int origin, int size) {
  if (!out.bias) return {origin, size, [](int) { return -0.0f; }};
  if (out.bias_dtype == FP8_DTYPE_F32) {
    const float* bias = static_cast<const float*>(out.bias) + batch * out.bias_stride;
    return {origin, size, [&](int n) { return bias[n]; }};
  }
  const uint16_t* bias = static_cast<const uint16_t*>(out.bias) + batch * out.bias_stride;
  return {origin, size, [&](int n) { return unpack_halves(bias[n], out.bias_dtype).x; }};
}

// The facts of a block's tile number `count`.
template <class K>
FP8_DEVICE void publish_facts(const Params& params, Shared<K>& shared, const Tile& tile,
                              uint32_t count) {
  const uint32_t team = count % K::kTeams, phase = count / K::kTeams % 2;
  TileFacts<K>& facts = shared.facts[team];
  // The loads start before the wait, since a tile with a short K does not outlast them.
  const auto row_scales =
      gather_scales<K::kRows, !K::kBlockScaled>(params.rows, tile.batch, tile.row);
  const auto col_scales = gather_scales < K::kCols,
             !K::kBlockScaled && !K::kWeightOnly > (params.cols, tile.batch, tile.col);
  shared.facts_empty[team].wait(phase ^ 1);
  row_scales.store(facts.row_scales);
  col_scales.store(facts.col_scales);
  gather_bias<TileFacts<K>::kLongerSide>(params.out, tile.batch,
                                         params.transposed ? tile.row : tile.col,
                                         params.transposed ? params.rows.size : params.cols.size)
      .store(facts.bias);
  if (threadIdx.x % kWarpSize == 0) facts.tile = tile;
  shared.facts_full[team].arrive();
}

template <class K>
FP8_DEVICE void fetch_tile_facts(const Params& params, Shared<K>& shared) {
  [[maybe_unused]] ScaleFeeder<K> feeder(params, shared);
  uint32_t count = 0;
  for_each_tile<K>(params, [&](const Tile& tile) {
    wait_for_previous_kernel();
    if constexpr (K::kBlockScaled) feeder.feed(tile);
    publish_facts(params, shared, tile, count++);
  });
  if constexpr (K::kBlockScaled) feeder.drain();
}

}  // namespace fp8::gemm

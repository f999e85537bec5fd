// One warp that fetches each tile's scales and bias while the tile is being multiplied.
#pragma once

#include "common/numbers.cuh"
#include "common/overlap.cuh"
#include "gemm/kernel/scheduler.cuh"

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

template <int Count>
FP8_DEVICE Gathered<Count> gather_scales(const Operand& operand, int origin) {
  return {origin, operand.size, [&](int row) { return operand.scales[row * operand.scale_step]; }};
}

template <int Count>
FP8_DEVICE Gathered<Count> gather_bias(const Output& out, int origin, int size) {
  if (!out.bias) return {origin, size, [](int) { return -0.0f; }};
  if (out.bias_dtype == FP8_DTYPE_F32) {
    return {origin, size, [&](int n) { return static_cast<const float*>(out.bias)[n]; }};
  }
  return {origin, size, [&](int n) {
            return unpack_halves(static_cast<const uint16_t*>(out.bias)[n], out.bias_dtype).x;
          }};
}

template <class K>
FP8_DEVICE void fetch_tile_facts(const Params& params, Shared<K>& shared) {
  const Tiling& tiling = params.tiling;
  const Place place(tiling);
  wait_for_previous_kernel();
  uint32_t count = 0;
  for (int patch = first_patch(); patch < tiling.patches(); patch += tiling.clusters, ++count) {
    const uint32_t team = count % K::kTeams, phase = count / K::kTeams % 2;
    const TileOrigin tile = locate_tile<K>(params, place, patch);
    TileFacts<K>& facts = shared.facts[team];
    shared.facts_empty[team].wait(phase ^ 1);
    const auto row_scales = gather_scales<K::kRows>(params.rows, tile.row);
    const auto col_scales = gather_scales<K::kCols>(params.cols, tile.col);
    row_scales.store(facts.row_scales);
    col_scales.store(facts.col_scales);
    gather_bias<TileFacts<K>::kLongerSide>(params.out, params.transposed ? tile.row : tile.col,
                                           params.transposed ? params.rows.size : params.cols.size)
        .store(facts.bias);
    if (threadIdx.x % kWarpSize == 0) facts.origin = tile;
    shared.facts_full[team].arrive();
  }
}

}  // namespace fp8::gemm

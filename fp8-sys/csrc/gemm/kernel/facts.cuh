// One warp that fetches each tile's scales and bias while the tile is being multiplied.
#pragma once

#include "common/numbers.cuh"
#include "common/overlap.cuh"
#include "gemm/kernel/scheduler.cuh"

namespace fp8::gemm {

// Sets target[i] = load(origin + i) for i < count. Past `size`, the last value repeats.
template <int Capacity, class Load>
FP8_DEVICE void gather(float (&target)[Capacity], int count, int origin, int size, Load load) {
  constexpr int kRounds = ceil_div(Capacity, kWarpSize);
  const int lane = threadIdx.x % kWarpSize;
  float values[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) values[i] = load(min(origin + i * kWarpSize + lane, size - 1));
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (i * kWarpSize + lane < count) target[i * kWarpSize + lane] = values[i];
  }
}

template <int Count>
FP8_DEVICE void gather_scales(float (&target)[Count], const Operand& operand, int origin) {
  gather(target, Count, origin, operand.size,
         [&](int row) { return operand.scales[row * operand.scale_step]; });
}

template <class K>
FP8_DEVICE void gather_bias(TileFacts<K>& facts, const Params& params, TileOrigin tile) {
  const auto along_n = [&](auto load) {
    gather(facts.bias, params.transposed ? K::kRows : K::kCols,
           params.transposed ? tile.row : tile.col,
           params.transposed ? params.rows.size : params.cols.size, load);
  };
  const Output& out = params.out;
  if (!out.bias) {
    along_n([](int) { return -0.0f; });
  } else if (out.bias_dtype == FP8_DTYPE_F32) {
    along_n([&](int n) { return static_cast<const float*>(out.bias)[n]; });
  } else {
    along_n([&](int n) {
      return unpack_halves(static_cast<const uint16_t*>(out.bias)[n], out.bias_dtype).x;
    });
  }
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
    gather_scales(facts.row_scales, params.rows, tile.row);
    gather_scales(facts.col_scales, params.cols, tile.col);
    gather_bias(facts, params, tile);
    if (threadIdx.x % kWarpSize == 0) facts.origin = tile;
    shared.facts_full[team].arrive();
  }
}

}  // namespace fp8::gemm

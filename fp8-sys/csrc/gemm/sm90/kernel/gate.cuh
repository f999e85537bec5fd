// The gated epilogue. A thread holds each gate value and the up value that goes with it, half a
// tile further on. Their products replace the gate's accumulators, which are then stored as usual.
#pragma once

#include "common/activation.cuh"
#include "gemm/sm90/kernel/scaler.cuh"

namespace fp8::gemm::sm90 {

// Scales each row's products to the range of FP8, and stores their scale. The row is one 1×128
// block, and lies in four neighbouring threads.
template <class Config>
FP8_DEVICE void scale_to_fp8(const Params& params, Warpgroup<Config> warpgroup, const Tile& tile,
                             float* values) {
  static_assert(Config::kOutCols == kBlockK);
  constexpr int kCount = Config::kOutCols / 2;
  if (const int cols = params.cols.size - tile.col; cols < Config::kOutCols) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (int(i / 4 * 8 + i % 2 + warpgroup.left_col()) >= cols) values[i] = 0;
    }
  }
  float amax[2] = {}, multiplier[2];
#pragma unroll
  for (int i = 0; i < kCount; ++i) amax[i / 2 % 2] = abs_max(amax[i / 2 % 2], values[i]);

  // The even lanes finish the upper row, and the odd ones the lower.
  const uint32_t lower = warpgroup.lane() % 2;
  float own =
      abs_max(lower ? amax[1] : amax[0], __shfl_xor_sync(~0u, lower ? amax[0] : amax[1], 1));
  own = params.gate.rule.multiplier_for(abs_max(own, __shfl_xor_sync(~0u, own, 2)));
  const int m = tile.row + warpgroup.first_atom() * kAtomRows + warpgroup.upper_row() + 8 * lower;
  if (warpgroup.lane() % 4 < 2 && m < tile.m_end && tile.col < params.cols.size)
    params.gate.scale_at(tile.batch, m, tile.col) = __frcp_rn(own);

#pragma unroll
  for (int row = 0; row < 2; ++row) multiplier[row] = __shfl_sync(~0u, own, row, 4);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= multiplier[i / 2 % 2];
}

template <class Config>
FP8_DEVICE void apply_gate(const Params& params, const EpilogueInputs<Config>& inputs,
                           Warpgroup<Config> warpgroup, const Tile& tile,
                           Fragment<Config::kCols>& accum) {
  float* const gates = accum.values;
  float* const ups = gates + Config::kOutCols / 2;
  const Scaler<Config, false> scaler(inputs, warpgroup, 0);
  const auto scale = [&](int col) {
    scaler.apply(col, gates + col / 2, gates + col / 2);
    scaler.apply(col + Config::kOutCols, ups + col / 2, ups + col / 2);
  };
  const auto multiply = [&](int col, fp8_activation activation) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      gates[col / 2 + i] = activate(gates[col / 2 + i], activation) * ups[col / 2 + i];
  };
  const auto for_each_octet = [](auto visit) {
#pragma unroll
    for (int col = 0; col < Config::kOutCols; col += 8) visit(col);
  };

  // Block scales were applied in the promotion, which leaves only the bias, if there is one.
  const fp8_activation activation = params.gate.activation;
  if (Config::kBlockScaled ? params.out.bias != nullptr : activation != FP8_ACTIVATION_SILU)
    for_each_octet(scale);
  if (activation == FP8_ACTIVATION_SILU) {
    // The special function unit bounds this loop, so scaling within it costs nothing.
    for_each_octet([&](int col) {
      if (!Config::kBlockScaled) scale(col);
      multiply(col, FP8_ACTIVATION_SILU);
    });
  } else if (activation == FP8_ACTIVATION_GELU) {
    for_each_octet([&](int col) { multiply(col, FP8_ACTIVATION_GELU); });
  } else {
    for_each_octet([&](int col) { multiply(col, FP8_ACTIVATION_GELU_TANH); });
  }
  if (params.gate.scales) scale_to_fp8(params, warpgroup, tile, gates);
}

}  // namespace fp8::gemm::sm90

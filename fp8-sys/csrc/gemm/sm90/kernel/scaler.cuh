// Applies a tile's row scales, column scales and bias to a thread's accumulators.
#pragma once

#include "gemm/output.cuh"
#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

template <class Config, bool SwapAB>
class Scaler {
 public:
  FP8_DEVICE Scaler(const EpilogueInputs<Config>& inputs, Warpgroup<Config> warpgroup, int atom)
      : inputs_(inputs),
        row_((warpgroup.first_atom() + atom) * kAtomRows + warpgroup.upper_row()),
        left_col_(warpgroup.left_col()),
        rows_(Config::kBlockScaled ? float2{1, 1} : of_rows(inputs.row_scales)) {}

  // For the thread's four values among the 8 columns from `col` on.
  FP8_DEVICE void apply(int col, const float* from, float* to) const {
    const float2 cols = Config::kBlockScaled || Config::kWeightOnly
                            ? float2{1, 1}
                            : of_cols(inputs_.col_scales, col);
    const float2 bias = SwapAB ? of_rows(inputs_.bias) : of_cols(inputs_.bias, col);
    to[0] = scale_and_bias(from[0], rows_.x, cols.x, bias.x);
    to[1] = scale_and_bias(from[1], rows_.x, cols.y, SwapAB ? bias.x : bias.y);
    to[2] = scale_and_bias(from[2], rows_.y, cols.x, SwapAB ? bias.y : bias.x);
    to[3] = scale_and_bias(from[3], rows_.y, cols.y, bias.y);
  }

 private:
  FP8_DEVICE float2 of_rows(const float* array) const { return {array[row_], array[row_ + 8]}; }
  FP8_DEVICE float2 of_cols(const float* array, int col) const {
    return *reinterpret_cast<const float2*>(array + col + left_col_);
  }

  const EpilogueInputs<Config>& inputs_;
  const int row_, left_col_;
  const float2 rows_;
};

}  // namespace fp8::gemm::sm90

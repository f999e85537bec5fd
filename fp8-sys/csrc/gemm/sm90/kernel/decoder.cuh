// For a weight-only GEMM: FP8 weights leave shared memory as the 16-bit registers that the tensor
// cores take in place of a descriptor. Every code has an exact f16 and an exact bf16.
#pragma once

#include "common/numbers.cuh"
#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

// One thread's share of an atom × 16 values of K. Register i of lane l in warp w holds
// row 16w + l/4 + 8(i % 2), and the two values from 2(l % 4) + 8(i/2) on.
template <class Config>
FP8_DEVICE void decode_rows(const uint8_t* atom, int k16, Warpgroup<Config> warpgroup,
                            uint32_t (&registers)[4]) {
  constexpr int kPitch = Config::shape().stage_k();
  const int row = warpgroup.upper_row(), swizzle = row % 8 * kPitch / kLineBytes;
  const uint8_t* first = atom + row * kPitch + (k16 ^ swizzle) * 16 + warpgroup.left_col();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto* codes = reinterpret_cast<const uint16_t*>(first + i % 2 * 8 * kPitch + i / 2 * 8);
    registers[i] = unpack_codes<Config::shape().row_format, Config::shape().col_format>(*codes);
    cute::warpgroup_fence_operand(registers[i]);
  }
}

}  // namespace fp8::gemm::sm90

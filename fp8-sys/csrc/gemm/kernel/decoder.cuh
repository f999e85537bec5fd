// For a weight-only GEMM: FP8 weights leave shared memory as the 16-bit registers that the tensor
// cores take in place of a descriptor. Every code has an exact f16 and an exact bf16.
#pragma once

#include "common/numbers.cuh"
#include "gemm/kernel/shared.cuh"

namespace fp8::gemm {

template <fp8_dtype Format, fp8_dtype Wide>
FP8_DEVICE uint32_t decode_pair(uint16_t codes) {
  uint32_t halves;
  if constexpr (Format == FP8_DTYPE_E4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
  }
  if constexpr (Wide == FP8_DTYPE_F16) return halves;
  const float2 values = unpack_halves(halves, FP8_DTYPE_F16);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

// One thread's share of a slab × 16 values of K. Register i of lane l in warp w holds
// row 16w + l/4 + 8(i % 2), and the two values from 2(l % 4) + 8(i/2) on.
template <class K>
FP8_DEVICE void decode_rows(const uint8_t* slab, int sixteenth, Group<K> group,
                            uint32_t (&registers)[4]) {
  const int row = group.warp() * 16 + group.lane() / 4;
  const uint8_t* first = slab + row * kBlockK + (sixteenth ^ row % 8) * 16 + group.lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto* codes = reinterpret_cast<const uint16_t*>(first + i % 2 * 8 * kBlockK + i / 2 * 8);
    registers[i] = decode_pair<K::shape().row_format, K::shape().col_format>(*codes);
    cute::warpgroup_fence_operand(registers[i]);
  }
}

}  // namespace fp8::gemm

// Loads and stores chunks of f32, f16 or bf16, and converts them to and from f32.
#pragma once

#include <type_traits>

#include "common/numbers.cuh"
#include "rows/kernels.h"

namespace fp8::rows {

template <int kCount>
struct Values {
  float at[kCount];
};

template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) AlignedArray {
  Element at[kCount];
};

// A chunk as it is stored. Conversion is a separate step, because it stalls until the load returns.
template <ChunkType kType>
struct Raw {
  static constexpr int kCount = values_in(kType);
  static constexpr bool kHalves = kType == ChunkType::kOneHalf || kType == ChunkType::kEightHalves;
  using Bits = std::conditional_t<kType == ChunkType::kOneHalf, AlignedArray<uint16_t, 1>,
                                  AlignedArray<uint32_t, kHalves ? kCount / 2 : kCount>>;

  static FP8_DEVICE Raw load(const fp8_matrix& matrix, int64_t row, int64_t col) {
    const int64_t offset = (row * matrix.stride + col) * (kHalves ? 2 : 4);
    return {*reinterpret_cast<const Bits*>(static_cast<const char*>(matrix.data) + offset)};
  }

  FP8_DEVICE Values<kCount> to_float(fp8_dtype dtype) const {
    Values<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kHalves) {
        const float2 pair = unpack_halves(bits.at[i / 2], dtype);
        values.at[i] = i % 2 ? pair.y : pair.x;
      } else {
        values.at[i] = __uint_as_float(bits.at[i]);
      }
    }
    return values;
  }

  Bits bits;
};

// Rounds to the matrix's dtype. If `kCount` is more than 1, the matrix must be vectorizable.
template <int kCount>
FP8_DEVICE void store_values(const fp8_matrix& matrix, int64_t row, int64_t col,
                             const Values<kCount>& values) {
  const int64_t index = row * matrix.stride + col;
  if constexpr (kCount == 1) {
    store_from_float(matrix.data, index, matrix.dtype, values.at[0]);
  } else if (matrix.dtype == FP8_DTYPE_F32) {
    auto* vectors = reinterpret_cast<float4*>(static_cast<float*>(matrix.data) + index);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      vectors[i / 4] = {values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]};
    }
  } else {
    AlignedArray<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      pairs.at[i / 2] = pack_halves(values.at[i], values.at[i + 1], matrix.dtype);
    }
    *reinterpret_cast<decltype(pairs)*>(static_cast<uint16_t*>(matrix.data) + index) = pairs;
  }
}

}  // namespace fp8::rows

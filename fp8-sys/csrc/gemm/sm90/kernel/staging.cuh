// How a thread's values of a subtile lie in a staging buffer, for each size of output element and
// each orientation.
#pragma once

#include "common/numbers.cuh"
#include "gemm/sm90/kernel/subtile.cuh"

namespace fp8::gemm::sm90 {

template <class Config, int Bytes, bool SwapAB>
class StagingBuffer {
  static constexpr int kOctets = Config::kSubtileCols / 8;
  // 16-bit values move as matrices instead.
  using Element = std::conditional_t<Bytes == 4, float, uint8_t>;
  using Pair = std::conditional_t<Bytes == 4, float2, uint16_t>;

 public:
  using Values = Fragment<Config::kSubtileCols>;

  FP8_DEVICE StagingBuffer(int width, Warpgroup<Config> warpgroup, uint8_t* buffer, fp8_dtype dtype)
      : width_(width), warpgroup_(warpgroup), buffer_(buffer), dtype_(dtype) {}

  // Adds what the buffer holds.
  FP8_DEVICE void add_to(Values& values) const {
    if constexpr (Bytes == 2) {
      dtype_ == FP8_DTYPE_BF16 ? add_matrices(values, FP8_DTYPE_BF16)
                               : add_matrices(values, FP8_DTYPE_F16);
    } else {
      for_each_pair(values, [&](float* pair, uint32_t row, uint32_t col) {
        const float2 old = load(row, col);
        pair[0] += old.x, pair[1] += old.y;
      });
    }
    __syncwarp();
  }

  // Only FP8 has a multiplier.
  FP8_DEVICE void write(Values& values, const float& multiplier) const {
    if constexpr (Bytes == 2) {
      dtype_ == FP8_DTYPE_BF16 ? write_matrices(values, FP8_DTYPE_BF16)
                               : write_matrices(values, FP8_DTYPE_F16);
    } else if constexpr (Bytes == 1) {
      dtype_ == FP8_DTYPE_E4M3 ? write_codes(values, multiplier, FP8_DTYPE_E4M3)
                               : write_codes(values, multiplier, FP8_DTYPE_E5M2);
    } else {
      for_each_pair(values, [&](const float* pair, uint32_t row, uint32_t col) {
        store(row, col, {pair[0], pair[1]});
      });
    }
  }

 private:
  // A pair is two neighbouring columns of the subtile.
  template <class Visit>
  FP8_DEVICE void for_each_pair(Values& values, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      if (i / 2 * 8 >= width_) break;
      visit(values.values + 2 * i, warpgroup_.upper_row() + i % 2 * 8,
            i / 2 * 8 + warpgroup_.left_col());
    }
  }

  template <class T>
  FP8_DEVICE T& at(uint32_t row, uint32_t col) const {
    const uint32_t m = SwapAB ? col : row, byte = (SwapAB ? row : col) * Bytes;
    const uint32_t index = Bytes == 4 ? byte / kLineBytes : 0;
    const int offset = Box::of(width_, SwapAB, Bytes, index).offset(m, byte - index * kLineBytes);
    return *reinterpret_cast<T*>(buffer_ + offset);
  }

  FP8_DEVICE float2 load(uint32_t row, uint32_t col) const {
    return SwapAB ? float2{at<float>(row, col), at<float>(row, col + 1)} : at<float2>(row, col);
  }

  FP8_DEVICE void store(uint32_t row, uint32_t col, Pair pair) const {
    if constexpr (!SwapAB) {
      at<Pair>(row, col) = pair;
    } else if constexpr (Bytes == 4) {
      at<Element>(row, col) = pair.x, at<Element>(row, col + 1) = pair.y;
    } else {
      at<Element>(row, col) = pair, at<Element>(row, col + 1) = pair >> 8 * Bytes;
    }
  }

  // The gate has applied multipliers of its own.
  FP8_DEVICE void write_codes(Values& values, float multiplier, fp8_dtype format) const {
    const float factor = Config::kGated ? 1.0f : multiplier;
    for_each_pair(values, [&](const float* pair, uint32_t row, uint32_t col) {
      store(row, col, pack_codes(pair[0] * factor, pair[1] * factor, format));
    });
  }

  // ldmatrix and stmatrix move 8×8 matrices of 16-bit values, four at a time, and can transpose
  // them. Lane l gives the address of line l % 8 of matrix l / 8. A last octet has only two.
  template <class Visit>
  FP8_DEVICE void for_each_matrices(Values& values, Visit visit) const {
    const uint32_t lane = warpgroup_.lane();
    const uint32_t row = warpgroup_.warp() * 16 + lane / 8 % 2 * 8 + (SwapAB ? 0 : lane % 8);
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      if (octet * 8 >= width_) break;
      visit(values.values + octet * 4,
            at<cute::uint128_t>(row, (octet + lane / 16) * 8 + (SwapAB ? lane % 8 : 0)),
            Config::kCols % 16 == 0 || (octet + 1 < kOctets && octet * 8 + 8 < width_));
    }
  }

  FP8_DEVICE void add_matrices(Values& values, fp8_dtype dtype) const {
    using Four = std::conditional_t<SwapAB, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    using Two = std::conditional_t<SwapAB, cute::SM75_U16x4_LDSM_T, cute::SM75_U32x2_LDSM_N>;
    for_each_matrices(values, [&](float* first, const cute::uint128_t& line, bool are_four) {
      uint32_t pairs[4];
      are_four ? Four::copy(line, pairs[0], pairs[1], pairs[2], pairs[3])
               : Two::copy(line, pairs[0], pairs[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == 2 && !are_four) break;
        const float2 old = unpack_halves(pairs[i], dtype);
        first[2 * i] += old.x, first[2 * i + 1] += old.y;
      }
    });
  }

  FP8_DEVICE void write_matrices(Values& values, fp8_dtype dtype) const {
    using Four = std::conditional_t<SwapAB, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    using Two = std::conditional_t<SwapAB, cute::SM90_U16x4_STSM_T, cute::SM90_U32x2_STSM_N>;
    for_each_matrices(values, [&](const float* first, cute::uint128_t& line, bool are_four) {
      const auto pair = [&](int i) { return pack_halves(first[2 * i], first[2 * i + 1], dtype); };
      are_four ? Four::copy(pair(0), pair(1), pair(2), pair(3), line)
               : Two::copy(pair(0), pair(1), line);
    });
  }

  const int width_;
  const Warpgroup<Config> warpgroup_;
  uint8_t* const buffer_;
  const fp8_dtype dtype_;
};

}  // namespace fp8::gemm::sm90

// Hopper's tensor-core instructions, chosen by a kernel's shape.
#pragma once

// CuTe's tables of instructions take seconds to parse, and the host's pass needs none of them.
#ifdef __CUDA_ARCH__
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90_gmma_sparse.hpp>
#endif

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <utility>

#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

namespace gmma = cute::SM90::GMMA;

// The instructions of one width. The list is in the order of `instruction_index`.
template <int Cols>
struct Instructions;

#ifdef __CUDA_ARCH__
#define FP8_FORMAT_PAIRS(name)                                                        \
  name##_F32E4M3E4M3_SS_TN<>, name##_F32E4M3E5M2_SS_TN<>, name##_F32E5M2E4M3_SS_TN<>, \
      name##_F32E5M2E5M2_SS_TN<>
#define FP8_WIDTH(cols)                                                                   \
  template <>                                                                             \
  struct Instructions<cols> {                                                             \
    using List = std::tuple<FP8_FORMAT_PAIRS(gmma::MMA_64x##cols##x32),                   \
                            FP8_FORMAT_PAIRS(gmma::SPARSE::GMMA_64x##cols##x64)>;         \
    using F16 = gmma::MMA_64x##cols##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K>;    \
    using BF16 = gmma::MMA_64x##cols##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>; \
  }
// clang-format off
FP8_WIDTH(8); FP8_WIDTH(16); FP8_WIDTH(24); FP8_WIDTH(32); FP8_WIDTH(40); FP8_WIDTH(48);
FP8_WIDTH(56); FP8_WIDTH(64); FP8_WIDTH(72); FP8_WIDTH(80); FP8_WIDTH(88); FP8_WIDTH(96);
FP8_WIDTH(104); FP8_WIDTH(112); FP8_WIDTH(120); FP8_WIDTH(128); FP8_WIDTH(136); FP8_WIDTH(144);
FP8_WIDTH(152); FP8_WIDTH(160); FP8_WIDTH(168); FP8_WIDTH(176); FP8_WIDTH(184); FP8_WIDTH(192);
FP8_WIDTH(200); FP8_WIDTH(208); FP8_WIDTH(216); FP8_WIDTH(224); FP8_WIDTH(232); FP8_WIDTH(240);
FP8_WIDTH(248); FP8_WIDTH(256);
#undef FP8_WIDTH
// clang-format on
#undef FP8_FORMAT_PAIRS
#endif

FP8_HOST_DEVICE constexpr int instruction_index(KernelShape shape) {
  return 4 * shape.sparse + 2 * (shape.row_format == FP8_DTYPE_E5M2) +
         (shape.col_format == FP8_DTYPE_E5M2);
}

// One thread's share of the accumulators of an atom. Register i of lane l in warp w holds
// row 16w + l/4 + 8(i/2 % 2) and column 8(i/4) + 2(l % 4) + i % 2.
template <int Cols>
struct Fragment {
  static constexpr int kSize = Cols / 2;
  float values[kSize];

  // Keeps the compiler from moving an access across an asynchronous instruction or its wait.
  FP8_DEVICE void fence_registers(int first = 0, int count = kSize) {
#pragma unroll
    for (int i = 0; i < count; ++i) cute::warpgroup_fence_operand(values[first + i]);
  }
};

// Describes swizzled lines of `LineBytes` at a shared-memory address.
template <int LineBytes>
struct MatrixDescriptor {
  static_assert(LineBytes == 128 || LineBytes == 64);
  // The address, in units of 16 bytes. The mask drops the block's rank in its cluster.
  uint32_t start;

  FP8_DEVICE explicit MatrixDescriptor(const void* lines)
      : start((cute::cast_smem_ptr_to_uint(lines) & 0x3FFFF) >> 4) {}

  FP8_DEVICE uint64_t at(int byte_offset) const {
    cute::GmmaDescriptor layout;
    layout.bitfield.stride_byte_offset_ = (8 * LineBytes) >> 4;
    layout.bitfield.layout_type_ =
        uint8_t(LineBytes == 128 ? gmma::LayoutType::B128 : gmma::LayoutType::B64);
    return layout.desc_ | (start + (byte_offset >> 4));
  }
};

// Starts accum (+)= rows × cols, over 32 values of K, or 64 of a sparse operand.
template <class Config, size_t... I>
FP8_DEVICE void start_mma(uint64_t rows, uint64_t cols, uint32_t metadata, bool add,
                          Fragment<Config::kMmaCols>& accum, std::index_sequence<I...>) {
#ifdef __CUDA_ARCH__
  using Instruction = std::tuple_element_t<instruction_index(Config::shape()),
                                           typename Instructions<Config::kMmaCols>::List>;
  const auto mode = add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  if constexpr (Config::kSparse) {
    Instruction::fma(rows, cols, accum.values[I]..., metadata, mode);
  } else {
    Instruction::fma(rows, cols, accum.values[I]..., mode);
  }
#endif
}

// The same for 16-bit operands, over 16 values of K, with the rows in registers.
template <class Config, size_t... I>
FP8_DEVICE void start_16bit_mma(const uint32_t (&rows)[4], uint64_t cols, bool add,
                                Fragment<Config::kCols>& accum, std::index_sequence<I...>) {
#ifdef __CUDA_ARCH__
  using Width = Instructions<Config::kCols>;
  using Instruction = std::conditional_t<Config::shape().col_format == FP8_DTYPE_F16,
                                         typename Width::F16, typename Width::BF16>;
  Instruction::fma(rows[0], rows[1], rows[2], rows[3], cols, accum.values[I]...,
                   add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
#endif
}

}  // namespace fp8::gemm::sm90

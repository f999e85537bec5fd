// The instructions that the kernel is built on: CUTLASS's, and the forms that its headers lack.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "common/numbers.cuh"
#include "gemm/sm80/shape.h"

namespace fp8::gemm::sm80 {

#ifdef __CUDA_ARCH__
constexpr bool kHasFp8Mma = has_fp8_mma(__CUDA_ARCH__ / 10);
#else
constexpr bool kHasFp8Mma = false;
#endif

FP8_DEVICE int lane() { return threadIdx.x % kWarpSize; }

// Makes the compiler keep a value in a register. It would otherwise work it out from threadIdx at
// each stage, and a mainloop is bound by its count of instructions.
FP8_DEVICE int keep(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

FP8_DEVICE void copy_chunk_if(bool wanted, uint8_t* target, const uint8_t* source) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], "
      "16;}" ::"r"(cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(int{wanted})
      : "memory");
}

// Fills the rest of the chunk with zeros. This form takes several instructions more.
FP8_DEVICE void copy_part_of_chunk(uint8_t* target, const uint8_t* source, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
      "l"(source), "r"(bytes)
      : "memory");
}

FP8_DEVICE void copy_float(float* target, const float* source) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
      "l"(source)
      : "memory");
}

FP8_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `pending` commits. The instruction takes only a constant.
template <int Least = 0>
FP8_DEVICE void wait_for_copies(int pending) {
  if constexpr (Least + 1 < kMaxStages) {
    if (pending > Least) return wait_for_copies<Least + 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Least) : "memory");
}

// ldmatrix. Lanes 8i to 8i + 7 each name a chunk. Word i of lane l is then word l % 4 of the chunk
// that lane 8i + l / 4 named.
template <int Words>
FP8_DEVICE void load_matrices(const uint8_t* chunk, uint32_t* words) {
  const auto& source = *reinterpret_cast<const cute::uint128_t*>(chunk);
  if constexpr (Words == 2) {
    cute::SM75_U32x2_LDSM_N::copy(source, words[0], words[1]);
  } else {
    cute::SM75_U32x4_LDSM_N::copy(source, words[0], words[1], words[2], words[3]);
  }
}

// In each of these, lane l holds rows l/4 and l/4 + 8 of the first operand in its even and its odd
// words, and row l/4 of the second. `sums` has those two rows, at columns 2(l % 4) and the next.

// 16 values of K in f16 or bf16, or 32 in E4M3.
template <fp8_dtype Format>
FP8_DEVICE void mma(float (&sums)[4], const uint32_t (&first)[4], const uint32_t (&second)[2]) {
  using Instruction = std::conditional_t<
      Format == FP8_DTYPE_E4M3, cute::SM89_16x8x32_F32E4M3E4M3F32_TN,
      std::conditional_t<Format == FP8_DTYPE_F16, cute::SM80_16x8x16_F32F16F16F32_TN,
                         cute::SM80_16x8x16_F32BF16BF16F32_TN>>;
  Instruction::fma(sums[0], sums[1], sums[2], sums[3], first[0], first[1], first[2], first[3],
                   second[0], second[1], sums[0], sums[1], sums[2], sums[3]);
}

#define FP8_SPARSE_MMA(shape_and_types)                                                      \
  asm("mma.sp::ordered_metadata.sync.aligned." shape_and_types                               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
      : "r"(first[0]), "r"(first[1]), "r"(first[2]), "r"(first[3]), "r"(second[0]),          \
        "r"(second[1]), "r"(second[2]), "r"(second[3]), "r"(metadata), "n"(Selector))

// 64 values of K in E4M3. Or 32 in f16, whose metadata is in lanes 2 × Selector and the next of
// each four.
template <fp8_dtype Format, int Selector = 0>
FP8_DEVICE void sparse_mma(float (&sums)[4], const uint32_t (&first)[4],
                           const uint32_t (&second)[4], uint32_t metadata) {
  if constexpr (Format == FP8_DTYPE_E4M3) {
    FP8_SPARSE_MMA("m16n8k64.row.col.f32.e4m3.e4m3.f32");
  } else {
    FP8_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32");
  }
}

#undef FP8_SPARSE_MMA

}  // namespace fp8::gemm::sm80

// What is compiled into a kernel: only the choices that decide its use of registers.
#pragma once

#include <vector>

#include "gemm/operands.h"
#include "sparse/layout.h"

namespace fp8::gemm::sm80 {

// The least that any GPU of this family gives a block: Ada, and Ampere but for the A100.
constexpr int kMaxSharedBytes = 99 * 1024;
constexpr int kMaxWarps = 8;
constexpr int kMinStages = 2, kMaxStages = 4;
// cp.async moves, and ldmatrix reads, rows of this many bytes.
constexpr int kChunkBytes = 16;
// An mma multiplies an atom of B's rows by an atom of A's. So the weights are its first operand,
// which is the one that can be sparse, and the few rows of a decode step waste little.
constexpr int kAtomN = 16, kAtomM = 8;
// In the epilogue, a thread has this many adjacent columns.
constexpr int kQuad = 4;

// Whether mma.sync reaches FP8 tensor cores. On sm_100 it is emulated, with too many registers.
FP8_HOST_DEVICE constexpr bool has_fp8_mma(int architecture) {
  return architecture == 89 || architecture >= 120;
}

// A format that the kernel learns at run time: E4M3 or E5M2.
constexpr fp8_dtype kEitherFormat = 0;

struct KernelShape {
  // The tile, and how the warps of a team share it.
  int n, m;
  int warps_n, warps_m;
  // The values of K in a stage of the pipeline.
  int depth;
  // Each stage has accumulators of its own, which are added to the f32 ones with any block scales.
  // Without them there are registers for a larger tile, but FP8 tensor cores are not precise.
  bool promotes;
  bool sparse;
  fp8_dtype a_format, b_format;

  FP8_HOST_DEVICE constexpr bool is_weight_only() const { return is_high_precision(a_format); }
  FP8_HOST_DEVICE constexpr bool takes_gate() const {
    return !sparse && a_format == FP8_DTYPE_E4M3 && 2 * warps() <= kMaxWarps;
  }
  FP8_HOST_DEVICE constexpr int warps() const { return warps_n * warps_m; }
  FP8_HOST_DEVICE constexpr int threads() const { return warps() * kWarpSize; }

  // A stage holds B, then A, then any block scales of B and of A.
  FP8_HOST_DEVICE constexpr int b_bytes() const {
    return n * (sparse ? sparse::kPanelBytes / sparse::kPanelRows : depth);
  }
  FP8_HOST_DEVICE constexpr int operand_bytes() const {
    return b_bytes() + m * depth * size_of(a_format);
  }
  FP8_HOST_DEVICE constexpr int scale_bytes() const {
    return round_up((is_weight_only() ? n : n + m) * int(sizeof(float)), 128);
  }
  // A team that fills its block knows its count of stages, which spares its mainloop a branch.
  FP8_HOST_DEVICE constexpr int fixed_stages() const {
    const int most = kMaxSharedBytes / (operand_bytes() + promotes * scale_bytes());
    return warps() < kMaxWarps ? 0 : most < kMaxStages ? most : kMaxStages;
  }

  // The epilogue stages this many rows of the output at a time in f32, over the pipeline's stages.
  // With four floats between the rows, the stores of a warp meet in no bank.
  FP8_HOST_DEVICE constexpr int staged_rows() const { return promotes ? m : m / 2; }
  FP8_HOST_DEVICE constexpr int staging_pitch() const { return n + 4; }
  FP8_HOST_DEVICE constexpr int staged_floats() const { return staged_rows() * staging_pitch(); }
};

struct Kernel {
  KernelShape shape;
  const void* function;
};

using KernelList = std::vector<Kernel>;

}  // namespace fp8::gemm::sm80

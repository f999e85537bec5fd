// What is fixed when a GEMM kernel is compiled, and the sizes that follow from it.
//
// One wgmma multiplies 64 rows of one operand by 8 to 256 rows of the other. Those 64 rows of a
// tile are an M64 atom. So a tile has a *row* operand and a *column* operand. A is normally the row
// operand. Under swap-AB it is B, which suits a small M and which a sparse or a decoded B needs.
#pragma once

#include <vector>

#include "gemm/operands.h"
#include "sparse/layout.h"

namespace fp8::gemm::sm90 {

constexpr int kAtomRows = 64;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kMaxStages = 16;
// No Hopper gives a block more shared memory.
constexpr int kMaxSharedBytes = 227 * 1024;
// Swizzled buffers start at multiples of this.
constexpr int kSwizzleBytes = 1024;

// The TMA epilogue stores boxes of an atom × 64 columns of 16-bit values.
constexpr int kBoxCols = 64;
constexpr int kBoxBytes = kAtomRows * kBoxCols * 2;
// The general epilogue passes chunks of an atom × 32 columns of f32 through padded buffers.
constexpr int kChunkCols = 32;
constexpr int kChunkBytes = kAtomRows * (kChunkCols + 8) * 4;

// Scales that change along K travel this many blocks of K at a time.
constexpr int kScaleBlocks = 4;

// How the consumer warpgroups divide the work. Those that share a tile are a consumer team.
enum class Schedule {
  kSolo,         // One warpgroup.
  kCooperative,  // Two warpgroups, each with half of the tile's rows.
  kPingPong,     // Two warpgroups with a tile each. One runs its mainloop, the other its epilogue.
};

// Promotion adds the tensor cores' partial accumulators to full f32 ones, after each block of K.
enum class Accumulation {
  kFast,       // No promotion: the tensor cores accumulate over all of K.
  kPromoted,   // One partial accumulator, promoted while the other warpgroup multiplies.
  kPipelined,  // Two of them: one is promoted while the tensor cores fill the other.
};

// The blocks of scales of the row operand, then the column operand: 1D is 1×128, and 2D is 128×128.
enum class Scales {
  kOuter,  // Neither changes along K, so the epilogue applies them.
  k1D2D,
  k2D1D,
  k1D1D,
};

struct KernelShape {
  Schedule schedule;
  int rows, cols;
  Accumulation accumulation;
  bool sparse;  // The row operand is 2:4 sparse.
  Scales scales;
  fp8_dtype row_format, col_format;

  FP8_HOST_DEVICE constexpr bool is_block_scaled() const { return scales != Scales::kOuter; }
  // The column operand is f16 or bf16, and the row operand is decoded to match it.
  FP8_HOST_DEVICE constexpr bool is_weight_only() const { return is_high_precision(col_format); }

  FP8_HOST_DEVICE constexpr int warpgroups() const { return schedule == Schedule::kSolo ? 1 : 2; }
  FP8_HOST_DEVICE constexpr int teams() const { return schedule == Schedule::kPingPong ? 2 : 1; }
  FP8_HOST_DEVICE constexpr int team_warpgroups() const { return warpgroups() / teams(); }
  // The atoms of one warpgroup.
  FP8_HOST_DEVICE constexpr int atoms() const { return rows / kAtomRows / team_warpgroups(); }

  // Only the row operand can be sparse or decoded, only B has blocks of 128 rows, and a tile with
  // few columns is for a small M.
  FP8_HOST_DEVICE constexpr bool always_swaps_ab() const {
    return sparse || is_weight_only() || scales == Scales::k2D1D || cols < kChunkCols;
  }
  FP8_HOST_DEVICE constexpr bool never_swaps_ab() const { return scales == Scales::k1D2D; }

  // The registers of one thread that the tensor cores use.
  FP8_HOST_DEVICE constexpr int mma_registers() const {
    const int partials = accumulation == Accumulation::kFast        ? 0
                         : accumulation == Accumulation::kPipelined ? 2
                                                                    : 1;
    return (atoms() + partials) * cols / 2 + (is_weight_only() ? kBlockK / 4 : 0);
  }
  // Whether two blocks fit in the registers of an SM, so that one can start while another runs.
  FP8_HOST_DEVICE constexpr bool fits_twice() const {
    return warpgroups() == 1 ||
           mma_registers() <= (accumulation == Accumulation::kFast && !is_weight_only() ? 32 : 48);
  }
  // The registers that a consumer thread can have.
  FP8_HOST_DEVICE constexpr int registers() const {
    if (fits_twice()) return warpgroups() == 1 ? 168 : 96;
    // The warp that loads block scales is faster with more, where the consumers can spare them.
    return is_block_scaled() && scales != Scales::k1D1D ? 224 : 232;
  }
  // A block that has an SM to itself starts with 168 registers a thread. Through setmaxnreg, its
  // producer warpgroup then keeps only what the consumers leave.
  FP8_HOST_DEVICE constexpr int producer_registers() const { return 3 * 168 - 2 * registers(); }
  // Two warps load. setmaxnreg works on whole warpgroups, so where it is used two more warps idle.
  FP8_HOST_DEVICE constexpr int threads() const {
    return warpgroups() * kWarpgroupThreads + (fits_twice() ? 2 * kWarpSize : kWarpgroupThreads);
  }

  FP8_HOST_DEVICE constexpr int atom_bytes() const {
    return sparse ? sparse::kPanelBytes : kAtomRows * kBlockK;
  }
  FP8_HOST_DEVICE constexpr int row_bytes() const { return rows / kAtomRows * atom_bytes(); }
  // The 128-byte lines that a block of K takes, in each row of the column operand.
  FP8_HOST_DEVICE constexpr int col_lines() const { return size_of(col_format); }
  FP8_HOST_DEVICE constexpr int stage_bytes() const {
    return row_bytes() + col_lines() * cols * kBlockK;
  }
  FP8_HOST_DEVICE constexpr int max_stages() const {
    return kMaxSharedBytes / stage_bytes() < kMaxStages ? kMaxSharedBytes / stage_bytes()
                                                        : kMaxStages;
  }

  // A second buffer for boxes is worth its memory only where nothing hides the epilogue. Block
  // scales need that memory themselves.
  FP8_HOST_DEVICE constexpr int box_buffers() const {
    return schedule == Schedule::kCooperative && atoms() * cols > kBoxCols && !is_block_scaled()
               ? 2
               : 1;
  }
  // The shared memory in which one warpgroup stages its output.
  FP8_HOST_DEVICE constexpr int staging_bytes() const {
    return box_buffers() == 2 ? 2 * kBoxBytes : kChunkBytes;
  }
  // Under split-K, the accumulators that one warpgroup receives from the other blocks.
  FP8_HOST_DEVICE constexpr int reduction_bytes(int splits) const {
    return (splits - 1) * atoms() * kAtomRows * cols * int(sizeof(float));
  }
};

// A compiled kernel.
struct Kernel {
  KernelShape shape;
  const void* function;
  // The shared memory that it needs ahead of the pipeline's stages.
  int fixed_shared_bytes;
};

using KernelList = std::vector<Kernel>;

}  // namespace fp8::gemm::sm90

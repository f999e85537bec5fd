// What is fixed when a GEMM kernel is compiled, and the sizes that follow from it.
//
// One wgmma multiplies 64 rows of one operand by 8 to 256 rows of the other. Those 64 rows of a
// tile are an M64 atom. So a tile has a *row* operand and a *column* operand. A is normally the row
// operand. Under swap-AB it is B, which suits a small M and which a sparse or a decoded B needs.
#pragma once

#include <algorithm>
#include <numeric>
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

// A line of the 128-byte swizzle.
constexpr int kLineBytes = 128;
// The most staging buffers that a warpgroup's epilogue uses: one for each of its warps.
constexpr int kMaxBuffers = kWarpgroupWarps;
// Block scales are loaded for this many blocks of K at a time.
constexpr int kScaleChunk = 4;
// A cluster claims its next tile this many blocks of K before it has loaded the last one, which is
// about as long as the claim takes.
constexpr int kClaimLead = 5;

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
  k2D,  // Of the weights alone, in a weight-only GEMM.
};

struct KernelShape {
  Schedule schedule;
  int rows, cols;
  Accumulation accumulation;
  bool sparse;  // The row operand is 2:4 sparse.
  Scales scales;
  fp8_dtype row_format, col_format;
  // Half of the tile's columns are a gate's, and half are the up projection's that they multiply.
  bool gated;

  FP8_HOST_DEVICE constexpr bool is_block_scaled() const { return scales != Scales::kOuter; }
  // The column operand is f16 or bf16, and the row operand is decoded to match it.
  FP8_HOST_DEVICE constexpr bool is_weight_only() const { return is_high_precision(col_format); }

  FP8_HOST_DEVICE constexpr int warpgroups() const { return schedule == Schedule::kSolo ? 1 : 2; }
  FP8_HOST_DEVICE constexpr int teams() const { return schedule == Schedule::kPingPong ? 2 : 1; }
  FP8_HOST_DEVICE constexpr int team_warpgroups() const { return warpgroups() / teams(); }
  // The atoms of one warpgroup.
  FP8_HOST_DEVICE constexpr int atoms() const { return rows / kAtomRows / team_warpgroups(); }

  // The columns of one wgmma. The widest tile has no registers for a whole partial accumulator, so
  // it promotes each half of its atom in turn.
  FP8_HOST_DEVICE constexpr int mma_cols() const {
    return accumulation != Accumulation::kFast && cols == 256 ? cols / 2 : cols;
  }
  // The parts of a warpgroup's accumulators that are promoted one by one: its atoms, or those
  // halves.
  FP8_HOST_DEVICE constexpr int parts() const { return atoms() * cols / mma_cols(); }
  // The columns that the epilogue stores.
  FP8_HOST_DEVICE constexpr int out_cols() const { return gated ? cols / 2 : cols; }

  // Only the row operand can be sparse or decoded, only B has blocks of 128 rows, and a tile with
  // few columns is for a small M.
  FP8_HOST_DEVICE constexpr bool always_swaps_ab() const {
    return sparse || is_weight_only() || scales == Scales::k2D1D || cols < 32;
  }
  FP8_HOST_DEVICE constexpr bool never_swaps_ab() const { return scales == Scales::k1D2D || gated; }
  // Split-K deals out the subtiles of one tile, which would part a gate from its up projection.
  FP8_HOST_DEVICE constexpr bool can_split() const { return teams() == 1 && !gated; }
  // Whether a warpgroup sits out a tile whose group of rows ends before its own atoms begin.
  FP8_HOST_DEVICE constexpr bool skips_empty_atoms() const {
    return schedule == Schedule::kCooperative && !always_swaps_ab();
  }

  // The rows of each operand that share a block scale in the kernel. Counted from a tile's edge, a
  // number that divides both the tile and 128 never straddles a block.
  FP8_HOST_DEVICE constexpr int row_scale_unit() const {
    return scales == Scales::k2D1D || scales == Scales::k2D ? kAtomRows : 1;
  }
  FP8_HOST_DEVICE constexpr int col_scale_unit() const {
    return scales == Scales::k1D2D ? std::gcd(cols, kBlockK) : 1;
  }

  // The registers of one thread that the tensor cores use.
  FP8_HOST_DEVICE constexpr int mma_registers() const {
    const int partials = accumulation == Accumulation::kFast        ? 0
                         : accumulation == Accumulation::kPipelined ? 2
                                                                    : 1;
    return (atoms() * cols + partials * mma_cols()) / 2 + (is_weight_only() ? kBlockK / 4 : 0);
  }
  // Whether two blocks fit in the registers of an SM, so that one can start while another runs.
  FP8_HOST_DEVICE constexpr bool fits_twice() const {
    return warpgroups() == 1 ||
           mma_registers() <= (accumulation == Accumulation::kFast && !is_weight_only() ? 32 : 48);
  }
  // The registers that a consumer thread can have.
  FP8_HOST_DEVICE constexpr int registers() const {
    return !fits_twice() ? 232 : warpgroups() == 1 ? 168 : 96;
  }
  // A block that has an SM to itself starts with 168 registers a thread. Through setmaxnreg, its
  // producer warpgroup then keeps only what the consumers leave.
  FP8_HOST_DEVICE constexpr int producer_registers() const { return 3 * 168 - 2 * registers(); }
  // setmaxnreg works on whole warpgroups. Two warps load, so where it is used two more can store.
  FP8_HOST_DEVICE constexpr int store_warps() const { return fits_twice() ? 0 : warpgroups(); }
  FP8_HOST_DEVICE constexpr int threads() const {
    return warpgroups() * kWarpgroupThreads + (fits_twice() ? 2 : 4) * kWarpSize;
  }

  // The values of K in a stage. A large tile of 16-bit values would leave too few stages of 128.
  FP8_HOST_DEVICE constexpr int stage_k() const {
    return is_weight_only() && !is_block_scaled() && cols >= 128 ? kBlockK / 2 : kBlockK;
  }
  // The values of K in a block, which is what the mainloop counts. A sparse row has 128 products in
  // 256 values, so it needs promoting only that often.
  FP8_HOST_DEVICE constexpr int block_k() const {
    return sparse && accumulation != Accumulation::kFast ? 2 * kBlockK : kBlockK;
  }
  FP8_HOST_DEVICE constexpr int block_stages() const { return block_k() / stage_k(); }

  // The sizes of a stage's parts.
  FP8_HOST_DEVICE constexpr int atom_bytes() const {
    return sparse ? sparse::kPanelBytes : kAtomRows * stage_k();
  }
  FP8_HOST_DEVICE constexpr int row_bytes() const { return rows / kAtomRows * atom_bytes(); }
  // The lines that a stage has for each row of the column operand.
  FP8_HOST_DEVICE constexpr int col_lines() const {
    return stage_k() * size_of(col_format) / kLineBytes;
  }
  FP8_HOST_DEVICE constexpr int stage_bytes() const {
    return row_bytes() + col_lines() * cols * kLineBytes;
  }
  // With fewer stages, the loads cannot run ahead of the two steps in flight.
  constexpr int min_stages() const { return block_k() > kBlockK ? 4 : 3; }
  FP8_HOST_DEVICE constexpr int max_stages() const {
    return std::min(kMaxSharedBytes / stage_bytes(),
                    is_block_scaled() ? kMaxStages - kScaleChunk + 1 : int(kMaxStages));
  }

  // The epilogue holds a subtile's values in registers, beside all the accumulators.
  FP8_HOST_DEVICE constexpr int subtile_cols() const {
    return std::min(cols, atoms() * cols / 2 > 160 ? 32 : 64);
  }
  // The subtiles of one warpgroup.
  FP8_HOST_DEVICE constexpr int subtiles() const {
    return atoms() * ceil_div(out_cols(), subtile_cols());
  }
  // Whether there can be a staging buffer for each subtile, as a straight-line epilogue needs.
  FP8_HOST_DEVICE constexpr bool can_stage_whole_tile() const { return subtiles() <= kMaxBuffers; }
  // Whether the epilogue has a fixed policy for every type of output, unless under swap-AB.
  FP8_HOST_DEVICE constexpr bool has_every_policy() const {
    const bool common =
        !is_block_scaled() && row_format == col_format && row_format == FP8_DTYPE_E4M3;
    if (!common && accumulation == Accumulation::kFast) return false;
    const int least = common && schedule != Schedule::kSolo ? 64 : 192;
    return atoms() * cols >= least && atoms() * cols <= 256 && cols % 32 == 0 &&
           !always_swaps_ab() && !gated;
  }
  FP8_HOST_DEVICE constexpr bool has_unaligned_policy() const {
    return has_every_policy() && atoms() * cols == 256 && !is_block_scaled();
  }
  // A staging buffer holds one subtile.
  constexpr int buffer_bytes(fp8_dtype out) const {
    return round_up(kAtomRows * subtile_cols() * size_of(out), kSwizzleBytes);
  }
  // Under split-K, the most subtiles that one block reduces, and the accumulators that it receives.
  constexpr int reduced_subtiles(int splits) const {
    return ceil_div(warpgroups() * subtiles(), splits);
  }
  constexpr int reduction_bytes(int splits) const {
    return (splits - 1) * reduced_subtiles(splits) * kAtomRows * subtile_cols() *
           int(sizeof(float));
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

// What is fixed when a GEMM kernel is compiled, and the sizes that follow from it.
//
// A tensor-core instruction multiplies 64 rows of one operand, a slab, by 8 to 256 rows of the
// other. So a tile has a *row* operand and a *column* operand, and either can be A or B.
#pragma once

#include <vector>

#include "common/basics.h"
#include "sparse/layout.h"

namespace fp8::gemm {

constexpr int kSlabRows = 64;
// The values of K in one stage of the pipeline: one line of the 128-byte swizzle.
constexpr int kBlockK = 128;
// A warpgroup: the four warps that issue a tensor-core instruction together.
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kMaxStages = 16;
// No Hopper gives a block more shared memory.
constexpr int kMaxSharedBytes = 227 * 1024;
// Swizzled buffers start at multiples of this.
constexpr int kSwizzleBytes = 1024;

// The TMA epilogue stores boxes of a slab × 64 columns of 16-bit values.
constexpr int kBoxCols = 64;
constexpr int kBoxBytes = kSlabRows * kBoxCols * 2;
// The general epilogue passes chunks of a slab × 32 columns of f32 through padded buffers.
constexpr int kChunkCols = 32;
constexpr int kChunkBytes = kSlabRows * (kChunkCols + 8) * 4;

// Scales that change along K travel this many blocks of K at a time.
constexpr int kScaleBlocks = 4;

// How the consumer warpgroups divide the work. Those that share a tile are a team.
enum class Schedule {
  kSolo,         // One group.
  kCooperative,  // Two groups, each with half of the tile's rows.
  kPingPong,     // Two groups with a tile each. One multiplies while the other stores.
};

// Where products are summed.
enum class Sums {
  kFast,       // In the tensor cores, over all of K.
  kPromoted,   // In f32, from one partial sum, while the other group has the tensor cores.
  kPipelined,  // In f32, from one partial sum while the tensor cores fill a second.
};

// Which operands have a scale for each row in each block of K. The other has one for 128 rows.
enum class Scales {
  kOuter,  // Neither changes along K, so the epilogue applies them.
  kRowGroups,
  kColGroups,
  kBothGroups,
};

struct KernelShape {
  Schedule schedule;
  int rows, cols;
  Sums sums;
  bool sparse;  // The row operand is 2:4 sparse.
  Scales scales;
  fp8_dtype row_format, col_format;

  FP8_HOST_DEVICE constexpr bool is_block_scaled() const { return scales != Scales::kOuter; }
  // The column operand is f16 or bf16, and the row operand is decoded to match it.
  FP8_HOST_DEVICE constexpr bool is_weight_only() const { return is_wide(col_format); }

  FP8_HOST_DEVICE constexpr int groups() const { return schedule == Schedule::kSolo ? 1 : 2; }
  FP8_HOST_DEVICE constexpr int teams() const { return schedule == Schedule::kPingPong ? 2 : 1; }
  FP8_HOST_DEVICE constexpr int team_groups() const { return groups() / teams(); }
  // The slabs of one group.
  FP8_HOST_DEVICE constexpr int slabs() const { return rows / kSlabRows / team_groups(); }

  // Only the row operand can be sparse or decoded, only B has blocks of 128 rows, and a narrow tile
  // is for a small M.
  FP8_HOST_DEVICE constexpr bool is_always_transposed() const {
    return sparse || is_weight_only() || scales == Scales::kColGroups || cols < kChunkCols;
  }
  FP8_HOST_DEVICE constexpr bool is_never_transposed() const {
    return scales == Scales::kRowGroups;
  }

  // The registers of one thread that the tensor cores use.
  FP8_HOST_DEVICE constexpr int accumulators() const {
    const int partials = sums == Sums::kFast ? 0 : sums == Sums::kPipelined ? 2 : 1;
    return (slabs() + partials) * cols / 2 + (is_weight_only() ? kBlockK / 4 : 0);
  }
  // Two light blocks fit in the registers of an SM, so one can start while another still runs.
  FP8_HOST_DEVICE constexpr bool is_light() const {
    return groups() == 1 || accumulators() <= (sums == Sums::kFast && !is_weight_only() ? 32 : 48);
  }
  // The registers that a consumer thread can have.
  FP8_HOST_DEVICE constexpr int registers() const {
    if (is_light()) return groups() == 1 ? 168 : 96;
    // The loader of block scales is faster with more, where the consumers can spare them.
    return is_block_scaled() && scales != Scales::kBothGroups ? 224 : 232;
  }
  // A heavy block starts with 168 registers a thread, and its loaders keep what the consumers
  // leave.
  FP8_HOST_DEVICE constexpr int loader_registers() const { return 3 * 168 - 2 * registers(); }
  // Two warps load. Beside heavy consumers they fill a group, which gives up its registers.
  FP8_HOST_DEVICE constexpr int threads() const {
    return groups() * kGroupThreads + (is_light() ? 2 * kWarpSize : kGroupThreads);
  }

  FP8_HOST_DEVICE constexpr int slab_bytes() const {
    return sparse ? sparse::kPanelBytes : kSlabRows * kBlockK;
  }
  FP8_HOST_DEVICE constexpr int row_bytes() const { return rows / kSlabRows * slab_bytes(); }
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
    return schedule == Schedule::kCooperative && slabs() * cols > kBoxCols && !is_block_scaled()
               ? 2
               : 1;
  }
  // The shared memory in which one group stages its output.
  FP8_HOST_DEVICE constexpr int staging_bytes() const {
    return box_buffers() == 2 ? 2 * kBoxBytes : kChunkBytes;
  }
  // Under split-K, the sums that one group receives from the other blocks.
  FP8_HOST_DEVICE constexpr int inbox_bytes(int splits) const {
    return (splits - 1) * slabs() * kSlabRows * cols * int(sizeof(float));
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

}  // namespace fp8::gemm

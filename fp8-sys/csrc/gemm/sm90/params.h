// What a launch tells the GEMM kernel.
#pragma once

#include <cuda.h>

#include "common/counters.h"
#include "gemm/operands.h"
#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

// TMA's encodings of L2 eviction policies.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

// The row operand or the column operand. The size of a gated B is that of one half.
struct TiledOperand : Operand {
  int last_origin;  // No tile starts at a later row.
  uint64_t cache_hint;
};

// What decides the epilogue's policy. It is one word, so that the choice takes one comparison.
struct OutputKind {
  static constexpr uint32_t kSwapAB = 8, kAdd = 16, kTma = 32, kAmax = 64;
  // The commonest case: bf16 or E4M3, a buffer for each subtile, and no split.
  static constexpr uint32_t kStraight = 128;
  // The values to add to come through the pipeline's stages.
  static constexpr uint32_t kOldInStages = 256;
  uint32_t bits;  // The bytes of an element, and those flags. kTma means that TMA can move it.

  FP8_HOST_DEVICE constexpr int bytes() const { return bits % kSwapAB; }
  FP8_HOST_DEVICE constexpr bool has(uint32_t flags) const { return (bits & flags) == flags; }
};

// How a problem is divided among thread blocks.
//
// A cluster is either a rectangle of blocks on neighbouring tiles, which multicast the operands
// that they share, or `splits` blocks with a part of K each.
struct Tiling {
  int cluster_rows, cluster_cols, splits;
  // The cluster tiles along each side of one GEMM, and the number of GEMMs.
  // For a grouped GEMM, `m_tiles` is a guess that only the planner uses.
  int m_tiles, n_tiles, batches;
  int k_blocks;
  // The clusters in the grid. Each takes every `clusters`-th cluster tile.
  int clusters;
  // Cluster tiles are rasterized in bands of this many along M, so that a wave reuses L2.
  int band;
  // The stages of the pipeline, and the staging buffers of each warpgroup, which follow them.
  int stages, buffers;
  // The GEMMs of a batch read much the same B, so they take turns tile by tile, and find it in L2.
  bool interleaved;

  FP8_HOST_DEVICE int multicast_blocks() const { return cluster_rows * cluster_cols; }
  FP8_HOST_DEVICE int cluster_blocks() const { return multicast_blocks() * splits; }
  FP8_HOST_DEVICE int cluster_tiles() const { return m_tiles * n_tiles * batches; }
};

// Divides numbers below 2^31 by multiplying, since a block's first load waits for its divisions.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    const uint32_t shift = value == 1 ? 31 : 63 - __builtin_clz(value - 1);
    return {value, uint32_t(ceil_div(uint64_t{1} << shift, value)), shift};
  }

  FP8_HOST_DEVICE uint32_t quotient(uint32_t n) const { return uint64_t{n} * multiplier >> shift; }
};

// The divisions that a Tiling calls for.
struct Divisors {
  Divisor gemm_tiles, batches, band_tiles, band, last_band, cluster_blocks, splits, stages;
  Divisor old_subtiles;  // The subtiles of old values in a stage.
  Divisor cluster_m;     // The rows of A in a cluster tile.
};

struct Params {
  // Each box is one block's slice of a stage.
  CUtensorMap row_map, col_map;
  // For the boxes of whole subtiles, and for the smaller box at the end of a tile's columns.
  CUtensorMap out_map, out_edge_map;
  // For block scales with one for each row.
  CUtensorMap row_scales_map, col_scales_map;
  // A sparse row operand, which needs no map.
  const uint8_t* panels;
  int panels_per_row;
  TiledOperand rows, cols;
  // Swap-AB: B is the row operand, so a tile's rows are the output's columns.
  bool swap_ab;
  // Whether the block scales are aligned as TMA needs.
  bool tma_scales;
  OutputKind out_kind;
  Output out;
  Gate gate;
  // 1 if each GEMM of a batch has an output of its own.
  int out_batch_step;
  // TMA stops at a matrix's edge, but knows nothing of the end of a group. So the maps of a ragged
  // output have two axes that both step by one row, and start one atom early. The first axis is one
  // atom long, and a box is placed on it so that the rows beyond its group fall off the end.
  bool ragged_out;
  // To add to the output, each tile has this many more stages, which bring its old values.
  int old_stages;
  // Where the staging buffers start in shared memory, and the bytes of one, and of a warpgroup's.
  int staging_offset, buffer_bytes, warpgroup_staging_bytes;
  Batch batch;
  // The counter from which the clusters of a grouped GEMM claim their tiles after the first. With
  // none, each takes every `clusters`-th tile.
  uint32_t counter;
  Tiling tiling;
  Divisors by;
  int cluster_n;
  // The blocks that share the first block's row operand, and its column operand, as masks of ranks.
  int row_receivers, col_receivers;
  // The bytes that TMA brings into a stage, which its barrier expects.
  int stage_load_bytes;
  // The stages of B to pull into L2 while the previous kernel ends.
  int prefetch_stages;

  FP8_HOST_DEVICE bool claims_tiles() const { return counter != kNoCounter; }
  FP8_HOST_DEVICE int m() const { return swap_ab ? cols.size : rows.size; }
};

}  // namespace fp8::gemm::sm90

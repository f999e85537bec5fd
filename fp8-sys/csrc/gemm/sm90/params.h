// What a launch tells the GEMM kernel.
#pragma once

#include <cuda.h>

#include "gemm/operands.h"
#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

// The row operand or the column operand.
struct TiledOperand : Operand {
  int last_origin;  // No tile starts at a later row.
  uint64_t cache_hint;
};

enum class Store : int {
  kTma,      // 16-bit output, aligned to 16 bytes, with nothing but scales and bias to apply.
  kVectors,  // Any output whose rows are aligned to four elements.
  kScalars,
};

// How a problem is divided among thread blocks.
//
// At most one of the first three is above 1. A cluster is either a line of blocks on neighbouring
// tiles, which multicast the operand that they share, or `splits` blocks with a part of K each.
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
  int stages;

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
  Divisor gemm_tiles, band_tiles, band, last_band, splits, stages;
  Divisor cluster_m;  // The rows of A in a cluster tile.
};

struct Params {
  // Each box is one block's share of a stage.
  CUtensorMap row_map, col_map;
  // For whole boxes, and for the narrower last one of a tile whose columns are no multiple of 64.
  CUtensorMap out_map, out_edge_map;
  // A sparse row operand, which needs no map.
  const uint8_t* panels;
  TiledOperand rows, cols;
  // Swap-AB: B is the row operand, so a tile's rows are the output's columns.
  bool swap_ab;
  Store store;
  Output out;
  Batch batch;
  Tiling tiling;
  Divisors by;
  int cluster_n;
  // The bytes that TMA brings into a stage, which its barrier expects.
  int stage_load_bytes;
  // The blocks of K of B to pull into L2 while the previous kernel ends.
  int prefetch_blocks;

  FP8_HOST_DEVICE int m() const { return swap_ab ? cols.size : rows.size; }
};

}  // namespace fp8::gemm::sm90

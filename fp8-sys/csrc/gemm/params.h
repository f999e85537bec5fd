// What a launch tells the GEMM kernel.
#pragma once

#include <cuda.h>

#include "gemm/shape.h"

namespace fp8::gemm {

// The row operand or the column operand.
struct Operand {
  int size;         // M or N.
  int last_origin;  // No tile starts at a later row.
  int batch_step;   // 1 if each GEMM of a batch has its own matrix, and 0 if they share one.
  // Rows share their scales in blocks of 2^scale_shift, and the next block's are scale_step on.
  int scale_shift, scale_step;
  const float* scales;  // Null if there are none.
  int64_t scales_stride;
  uint64_t cache_hint;

  FP8_HOST_DEVICE const float* scales_of(int batch) const { return scales + batch * scales_stride; }
  FP8_HOST_DEVICE int64_t scale_index(int row) const {
    return int64_t{row >> scale_shift} * scale_step;
  }
};

// The GEMMs of one launch.
struct Batch {
  int count;
  // The GEMMs' rows follow each other in one matrix.
  bool packed;
  // Optional: the row at which each GEMM ends. The values are not to be trusted.
  const int32_t* ends;

  FP8_HOST_DEVICE bool grouped() const { return ends != nullptr; }
};

enum class Store : int {
  kTma,      // 16-bit output, aligned to 16 bytes, with nothing but scales and bias to apply.
  kVectors,  // Any output whose rows are aligned to four elements.
  kScalars,
};

// What becomes of a scaled sum.
struct Output {
  void* data;
  int64_t stride, batch_stride;
  fp8_dtype dtype;
  bool add;
  const float* multiplier;  // Optional.
  float* amax;              // Optional. Zero when the kernel starts.
  const void* bias;         // Optional.
  int64_t bias_stride;
  fp8_dtype bias_dtype;
};

// How a problem is cut up among blocks.
//
// At most one of the first three is above 1. A cluster is either a line of blocks on neighbouring
// tiles, which multicast the operand that they share, or `splits` blocks with a part of K each.
struct Tiling {
  int cluster_rows, cluster_cols, splits;
  // The patches, which are the tiles of one cluster, along each side of one GEMM, and the GEMMs.
  // For a grouped GEMM, `m_patches` is a guess that only the planner uses.
  int m_patches, n_patches, batches;
  int k_blocks;
  // The clusters in the grid. Each takes every `clusters`-th patch.
  int clusters;
  // Patches are ordered in bands this many wide along M, so that a wave reuses operands from L2.
  int band;
  int stages;

  FP8_HOST_DEVICE int multicast_blocks() const { return cluster_rows * cluster_cols; }
  FP8_HOST_DEVICE int cluster_blocks() const { return multicast_blocks() * splits; }
  FP8_HOST_DEVICE int patches() const { return m_patches * n_patches * batches; }
};

// Divides numbers below 2^31 by multiplying. A block's first load waits for a few divisions.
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
  Divisor gemm_patches, band_patches, band, last_band, splits, stages;
  Divisor patch_m;  // The rows of A in a patch.
};

struct Params {
  // Each box is one block's share of a stage.
  CUtensorMap row_map, col_map;
  // For whole boxes, and for the narrower last one of a tile whose columns are no multiple of 64.
  CUtensorMap out_map, out_edge_map;
  // A sparse row operand, which needs no map.
  const uint8_t* panels;
  Operand rows, cols;
  // B is the row operand, so a tile's rows are the output's columns.
  bool transposed;
  Store store;
  Output out;
  Batch batch;
  Tiling tiling;
  Divisors by;
  int patch_n;
  // What TMA brings into a stage.
  int stage_load_bytes;
  // The blocks of K of B to pull into L2 while the previous kernel ends.
  int prefetch_blocks;

  FP8_HOST_DEVICE int m() const { return transposed ? cols.size : rows.size; }
};

}  // namespace fp8::gemm

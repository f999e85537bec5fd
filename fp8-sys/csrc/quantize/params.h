// What the launcher tells the kernels of casts and quantization.
#pragma once

#include "common/basics.h"

namespace fp8::quantize {

// A thread handles a chunk of 8 neighbours at once: 16 bytes of f16, or 8 bytes of codes.
constexpr int kChunk = 8;
// The extent of a group or a block of scales, and the side of a tile.
constexpr int kGroup = 128;
constexpr int kChunksPerGroup = kGroup / kChunk;
constexpr int kMaxThreads = 1024;

FP8_HOST_DEVICE constexpr bool is_present(const fp8_matrix& matrix) { return matrix.dtype != 0; }

FP8_HOST_DEVICE constexpr float largest_of(fp8_dtype format) {
  return format == FP8_DTYPE_E4M3 ? 448.0f : format == FP8_DTYPE_E4M3FNUZ ? 240.0f : 57344.0f;
}

// RMSNorm with a residual, which the kernels treat as a producer of its own.
constexpr fp8_producer kAddRmsNorm = FP8_PRODUCER_GATHER + 1;

FP8_HOST_DEVICE constexpr bool is_norm(fp8_producer producer) {
  return producer == FP8_PRODUCER_LAYER_NORM || producer == FP8_PRODUCER_RMS_NORM ||
         producer == kAddRmsNorm;
}

FP8_HOST_DEVICE constexpr bool has_second(fp8_producer producer) {
  return producer == FP8_PRODUCER_SILU_MUL || producer == kAddRmsNorm;
}

// How far a block reaches along an axis, as the shift that takes an index to its block.
enum Extent : int32_t { kOne = 0, kGrouped = 7, kWhole = 63 };

// Finds the scale of an element of the input, whichever way round the output is.
struct Blocks {
  Extent rows = kWhole, cols = kWhole;
  int64_t row_stride = 0, col_stride = 0;

  FP8_HOST_DEVICE bool is_tensor() const { return rows == kWhole && cols == kWhole; }
  // Columns, and groups or blocks of 128 rows.
  bool runs_down() const { return rows == kGrouped || cols == kOne; }
  FP8_HOST_DEVICE int64_t index(int64_t row, int64_t col) const {
    return (row >> rows) * row_stride + (col >> cols) * col_stride;
  }
  FP8_HOST_DEVICE bool starts_at(int64_t row, int64_t col) const {
    return (row >> rows << rows) == row && (col >> cols << cols) == col;
  }
};

// An fp8_scale_rule with its defaults filled in, so that applying it takes no branch.
struct Rule {
  float largest, max_amax, headroom, max_multiplier;
  uint32_t kept_bits;
};

// An array of amaxes in f32, f16 or bf16.
struct Amaxes {
  void* data = nullptr;
  fp8_dtype dtype = FP8_DTYPE_F32;
};

// Where the values come from.
struct Source {
  fp8_matrix in{};
  // For FP8 input. Null stands for scales of one.
  const float* scales = nullptr;
  Blocks blocks{};
  fp8_producer producer = FP8_PRODUCER_NONE;
  // For the norms. `elements` is the length of a row, and `per_element` its reciprocal.
  float epsilon = 0, elements = 0, per_element = 0;
  // The residual of RMSNorm, or `up` of SiLU-multiply.
  fp8_matrix second{};
  fp8_matrix residual_out{}, weight{}, bias{};
  // For a gather, `in.rows` counts the indices, and `stored_rows` the rows at `in.data`.
  const int32_t* indices = nullptr;
  int64_t stored_rows = 0;
};

// Where the values go. Codes, scales and amaxes are each optional.
struct Target {
  fp8_matrix codes{};
  Blocks blocks{};
  float* scales = nullptr;
  Amaxes amaxes{};
  // A kernel is told to be dynamic only if it sees each block whole.
  fp8_scaling scaling = FP8_SCALING_GIVEN_MULTIPLIER;
  // No parts stand for a multiplier of one. Only an amax has several, `part_stride` apart.
  const float* given = nullptr;
  int32_t parts = 0;
  int64_t part_stride = 0;
  Rule rule{};
  bool saturates = true;

  FP8_HOST_DEVICE bool is_dynamic() const { return scaling == FP8_SCALING_DYNAMIC; }
  FP8_HOST_DEVICE bool has_work() const { return is_present(codes) || is_dynamic(); }
  FP8_HOST_DEVICE bool uses_rule() const {
    return is_dynamic() || scaling == FP8_SCALING_GIVEN_AMAX;
  }
  FP8_HOST_DEVICE bool divides() const { return scaling == FP8_SCALING_GIVEN_SCALE; }
};

// The first `turns` items also prefetch for a later one, whose inputs lie this many elements on.
struct Lookahead {
  uint32_t turns = 0;
  int64_t first = 0, second = 0;
};

// The row kernels give a segment of one row to a team of blockDim.x threads: 16, or whole warps.
// A block's item is one segment of blockDim.y rows. A team of several warps is alone in its block.
struct RowParams {
  int64_t segment_cols, last_segment_cols;
  uint32_t segments, items;
  // The first blocks, which may start before the previous kernel ends, prefetch their input.
  uint32_t early_blocks;
  // Starts with the last item, which an earlier pass has just left in L2.
  bool backward;
  Lookahead ahead;
  // Optional: receives the amax of what each block of threads saw.
  float* block_amaxes;
  Source source;
  Target target;
};

constexpr int kTileThreads = 256;
// A matrix of this many rows or fewer gets short tiles, which spread it over more threads.
constexpr int kShortTileRows = 32;

struct TileParams {
  // Tiles are taken in runs: across the matrix, or else down it.
  uint32_t tiles, tiles_in_run;
  bool goes_down;
  // Optional: a block also prefetches the tile that comes this many turns later.
  uint32_t turns_ahead;
  uint32_t early_blocks;
  bool backward;
  float* block_amaxes;
  Source source;
  // The codes of the second are transposed.
  Target targets[2];
};

struct ColumnParams {
  fp8_matrix in;
  Target target;
  bool transposes;
};

// Folds `parts` rows of `count` partial amaxes into one row.
struct Fold {
  const float* in = nullptr;
  int64_t parts = 0, count = 0;
  Amaxes out;
};

struct FoldParams {
  Fold folds[2];
};

// The scales of a matrix with no elements.
struct EmptyParams {
  Target target;
  int64_t count;
};

struct CountParams {
  fp8_matrix codes;
  unsigned long long* counts;
};

struct UpdateParams {
  fp8_update_scales_args args;
  Rule rule;
};

}  // namespace fp8::quantize

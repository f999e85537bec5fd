// The parameters of the cast and quantization kernels.
// A "scale block" is the values that share a scale, and a "thread block" is CUDA's.
#pragma once

#include "common/basics.h"

namespace fp8::quantize {

// A chunk is the unit of vector access: 8 adjacent elements, so 16 bytes of f16 or 8 of FP8.
constexpr int kChunk = 8;
// The long side of a 1×128, 128×1 or 128×128 scale block, and the side of the tile kernel's tile.
constexpr int kScaleBlock = 128, kTileSize = kScaleBlock;
constexpr int kChunksPer128 = kScaleBlock / kChunk;
constexpr int kMaxThreads = 1024;

FP8_HOST_DEVICE constexpr bool is_present(const fp8_matrix& matrix) { return matrix.dtype != 0; }

FP8_HOST_DEVICE constexpr float largest_of(fp8_dtype format) {
  return format == FP8_DTYPE_E4M3 ? 448.0f : format == FP8_DTYPE_E4M3FNUZ ? 240.0f : 57344.0f;
}

// A fused op is what the C API calls a producer. RMSNorm with a residual add is compiled as an op
// of its own, and the two GELUs are compiled as one.
constexpr fp8_producer kAddRmsNorm = FP8_PRODUCER_GELU_TANH_MUL + 1;

FP8_HOST_DEVICE constexpr bool is_norm(fp8_producer fused_op) {
  return fused_op == FP8_PRODUCER_LAYER_NORM || fused_op == FP8_PRODUCER_RMS_NORM ||
         fused_op == kAddRmsNorm;
}

FP8_HOST_DEVICE constexpr bool is_gated(fp8_producer fused_op) {
  return fused_op == FP8_PRODUCER_SILU_MUL || fused_op == FP8_PRODUCER_GELU_MUL ||
         fused_op == FP8_PRODUCER_GELU_TANH_MUL;
}

FP8_HOST_DEVICE constexpr bool has_second_input(fp8_producer fused_op) {
  return is_gated(fused_op) || fused_op == kAddRmsNorm;
}

// A scale block's extent along one axis, as the right shift from an element's index to its block's.
enum Extent : int32_t { kOne = 0, k128 = 7, kWhole = 63 };

// Maps the input's row and column to the index of their scale, also for a transposed output.
struct ScaleBlocks {
  Extent rows = kWhole, cols = kWhole;
  int64_t row_stride = 0, col_stride = 0;

  FP8_HOST_DEVICE bool is_tensor() const { return rows == kWhole && cols == kWhole; }
  // True for scales per column, and for 128×1 and 128×128 blocks.
  bool is_columnwise() const { return rows == k128 || cols == kOne; }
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

// The input, and the op that is fused in front of the cast.
struct Source {
  fp8_matrix in{};
  // For FP8 input. Null means that every scale is one.
  const float* scales = nullptr;
  ScaleBlocks blocks{};
  fp8_producer fused_op = FP8_PRODUCER_NONE;
  // For the norms. `elements` is the length of a row, and `per_element` its reciprocal.
  float epsilon = 0, elements = 0, per_element = 0;
  // The residual of RMSNorm, or `up` of a gated op.
  fp8_matrix second{};
  fp8_matrix residual_out{}, weight{}, bias{};
  // For a gather, `in.rows` counts the indices, and `stored_rows` the rows at `in.data`.
  const int32_t* indices = nullptr;
  int64_t stored_rows = 0;
  // Each stored row of `in` and `second` holds this many rows of values, side by side. Their
  // strides are those of the stored rows, and their shapes those of the values.
  int32_t heads = 1;

  void gather(const int32_t* rows, int64_t count) {
    fused_op = FP8_PRODUCER_GATHER;
    indices = rows;
    stored_rows = in.rows;
    in.rows = count;
  }
};

// One output. Its codes, scales and amaxes are each optional. In the row kernel `codes` may be f32,
// f16 or bf16, and then receives the values with no scale.
struct Target {
  fp8_matrix codes{};
  ScaleBlocks blocks{};
  float* scales = nullptr;
  Amaxes amaxes{};
  // A kernel gets FP8_SCALING_DYNAMIC only if each scale block lies within one thread block's data.
  fp8_scaling scaling = FP8_SCALING_GIVEN_MULTIPLIER;
  // `given` has `partials` values for each scale block, `partial_stride` apart. Zero of them means
  // a multiplier of one. More than one means partial amaxes, which the kernel reduces.
  const float* given = nullptr;
  int32_t partials = 0;
  int64_t partial_stride = 0;
  Rule rule{};
  bool saturates = true;

  FP8_HOST_DEVICE bool is_dynamic() const { return scaling == FP8_SCALING_DYNAMIC; }
  FP8_HOST_DEVICE bool has_work() const { return is_present(codes) || is_dynamic(); }
  FP8_HOST_DEVICE bool uses_rule() const {
    return is_dynamic() || scaling == FP8_SCALING_GIVEN_AMAX;
  }
  FP8_HOST_DEVICE bool divides() const { return scaling == FP8_SCALING_GIVEN_SCALE; }
};

// The first `items` work items each prefetch a later item's inputs into L2. `first` and `second`
// are the distances to those in `Source::in` and `Source::second`, in elements.
struct PrefetchDistance {
  uint32_t items = 0;
  int64_t first = 0, second = 0;
};

// The row kernels cut each row into segments. blockDim.x threads, either 16 or a multiple of 32,
// share one segment. A thread block's work item is the same segment of blockDim.y rows, and
// blockDim.y is 1 if a row spans several warps.
struct RowParams {
  int64_t segment_cols, last_segment_cols;
  uint32_t segments, items;
  // Under PDL the first wave may start before the previous kernel ends, so it prefetches its input.
  uint32_t first_wave_blocks;
  // Starts with the last work item, which the previous pass has just left in L2.
  bool reversed;
  PrefetchDistance ahead;
  // Optional: receives one partial amax for each thread block.
  float* block_amaxes;
  Source source;
  Target target;
};

// Row t goes to the rows of the target that the `indices_per_row` indices of t name.
struct ScatterParams {
  RowParams rows;
  const int32_t* indices;
  int64_t indices_per_row;
};

constexpr int kTileThreads = 256;
// A matrix of at most this many rows gets tiles of this height, so that more threads have work.
constexpr int kShortTileRows = 32;

struct TileParams {
  // The raster order: `raster_length` tiles across the matrix, or down it if `raster_down`.
  uint32_t tiles, raster_length;
  bool raster_down;
  // Optional: a thread block also prefetches the tile that is this much later in the raster order.
  uint32_t tiles_ahead;
  uint32_t first_wave_blocks;
  bool reversed;
  float* block_amaxes;
  Source source;
  // The codes of targets[1] are transposed.
  Target targets[2];
};

enum class Step : int16_t { kNone, kFindAmaxes, kCast };

// Up to 128 rows of one group, and what the thread blocks of its tiles do.
struct alignas(16) Band {
  int32_t top;
  int16_t rows;
  Step step;
  // The band's codes lie in this block of 128 columns of the group's transposed matrix.
  int32_t group, block;
};

struct GroupedParams {
  Source source;
  // The codes of targets[1] are transposed, and in a stack are those of the first matrix. A target
  // under FP8_SCALING_GIVEN_AMAX takes that from `amaxes`, and makes `steps` 2.
  Target targets[2];
  // The elements from one group's scales to the next one's.
  int64_t scales_strides[2];
  // They are clamped to `limit`. Without them, each group has `matrix_rows`.
  const int32_t* offsets;
  int32_t count, limit, matrix_rows;
  int32_t steps, bands, lag;
  uint32_t tiles_across;
  // In the workspace: `steps` entries for each band, the clamped offsets, how many tiles of each
  // group have yet to find their amaxes, and the bits of those, laid out like the scales.
  Band* schedule;
  int32_t* ends;
  uint32_t *pending, *amaxes[2];
};

struct ColumnParams {
  fp8_matrix in;
  Target target;
  bool transposes;
};

// Reduces `partials` rows of `count` partial amaxes to one row.
struct Reduction {
  const float* in = nullptr;
  int64_t partials = 0, count = 0;
  Amaxes out;
};

struct ReduceParams {
  Reduction reductions[2];
};

// For writing the `count` scales of a matrix that has no elements.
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

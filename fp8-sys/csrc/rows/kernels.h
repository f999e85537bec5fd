// The parameters and launch shapes of the kernels that convert, move, sort and sum rows.
#pragma once

#include "common/basics.h"

namespace fp8::rows {

constexpr int kThreads = 256;
// The largest vector load or store.
constexpr int kVectorBytes = 16;
// The loads that each thread keeps in flight, to saturate memory bandwidth.
constexpr int kLoadsInFlight = 4;

template <class Params>
using Kernel = void (*)(Params);

// A chunk is the part of a row that a thread loads at once: one value or one 16-byte vector. "Half"
// stands for both f16 and bf16.
enum class ChunkType { kOneFloat, kOneHalf, kFourFloats, kEightHalves };
constexpr ChunkType kChunkTypes[] = {ChunkType::kOneFloat, ChunkType::kOneHalf,
                                     ChunkType::kFourFloats, ChunkType::kEightHalves};

FP8_HOST_DEVICE constexpr int values_in(ChunkType type) {
  return type == ChunkType::kEightHalves ? 8 : type == ChunkType::kFourFloats ? 4 : 1;
}

// A matrix cut into `count` chunks or tiles, with `per_row` of them in each row.
struct Partition {
  int64_t count, per_row;
};

struct ConvertParams {
  fp8_matrix in, out;
  Partition chunks;
};
Kernel<ConvertParams> convert_kernel(ChunkType type);

// The chunks of the output that each lane sums. Those of a warp are a span of one row.
constexpr int kCombinedChunks = 2;

struct CombineParams {
  fp8_combine_rows_args args;
  Partition spans;
};
Kernel<CombineParams> combine_kernel(ChunkType type);

// A warp takes one term of one sum.
using CombineBackwardParams = fp8_combine_rows_backward_args;
Kernel<CombineBackwardParams> combine_backward_kernel(ChunkType type);

// The rows are divided into splits. A thread block sums one split, over kSumDimX chunks of
// columns.
constexpr int kSumDimX = 16, kSumDimY = kThreads / kSumDimX;

// `out` has a row for each split.
struct SumParams {
  fp8_matrix in, out;
  int64_t split_rows;
  bool adds;
};
Kernel<SumParams> sum_kernel(ChunkType type);

// Here a chunk is kVectorBytes, or fewer at the end of a row.
struct CopyParams {
  fp8_write_rows_args args;
  Partition chunks;
};
Kernel<CopyParams> copy_kernel();

// A block transposes square tiles whose rows have this many bytes.
constexpr int kTileBytes = 128;

struct TransposeParams {
  fp8_matrix in, out;
  Partition tiles;
};
Kernel<TransposeParams> transpose_kernel(int element_bytes);

// In the padded layout of groups along K, each group starts at a multiple of this many columns.
constexpr int kGroupAlignment = 128;
// A block copies one group's columns of this many rows.
constexpr int kPadRows = kThreads / (kGroupAlignment / kVectorBytes);

// The offsets are clamped to `limit`.
struct PadParams {
  fp8_pad_groups_args args;
  int32_t limit;
};
Kernel<PadParams> pad_kernel();

// A block sorts the choices of a window of experts. Its threads are a multiple of the window.
constexpr int kRouteWindow = 256, kMaxRouteThreads = 1024;

// Each thread takes `rounds` of the `choices`.
struct RouteParams {
  fp8_route_args args;
  uint32_t choices, rounds;
};
Kernel<RouteParams> route_kernel(int id_bytes);

}  // namespace fp8::rows

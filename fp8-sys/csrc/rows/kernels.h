// The parameters and launch shapes of the kernels that convert, move and sum rows.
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

struct CombineParams {
  fp8_combine_rows_args args;
  Partition chunks;
};
Kernel<CombineParams> combine_kernel(ChunkType type);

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

}  // namespace fp8::rows

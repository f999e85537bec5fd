// What the launcher and the kernels of this folder agree on.
#pragma once

#include "common/basics.h"

namespace fp8::rows {

constexpr int kThreads = 256;
// The widest access that a thread can make.
constexpr int kVectorBytes = 16;
// The loads that a thread has in flight, which is what keeps memory busy.
constexpr int kLoadsInFlight = 4;

template <class Params>
using Kernel = void (*)(Params);

// How a kernel that does arithmetic reads f32, f16 or bf16: a piece of a row at a time.
enum class Piece { kOneFloat, kOneHalf, kFourFloats, kEightHalves };
constexpr Piece kPieces[] = {Piece::kOneFloat, Piece::kOneHalf, Piece::kFourFloats,
                             Piece::kEightHalves};

FP8_HOST_DEVICE constexpr int values_in(Piece piece) {
  return piece == Piece::kEightHalves ? 8 : piece == Piece::kFourFloats ? 4 : 1;
}

// Work that is cut into `per_row` pieces in each row.
struct Pieces {
  int64_t count, per_row;
};

struct ConvertParams {
  fp8_matrix in, out;
  Pieces pieces;
};
Kernel<ConvertParams> convert_kernel(Piece piece);

struct CombineParams {
  fp8_combine_rows_args args;
  Pieces pieces;
};
Kernel<CombineParams> combine_kernel(Piece piece);

// A block of kSumLanes × kSumRows threads sums a slab of rows, in a strip of kSumLanes pieces.
constexpr int kSumLanes = 16, kSumRows = kThreads / kSumLanes;

// `out` has a row for each slab.
struct SumParams {
  fp8_matrix in, out;
  int64_t slab_rows;
  bool adds;
};
Kernel<SumParams> sum_kernel(Piece piece);

// Here a piece is kVectorBytes, or what is left of the row.
struct CopyParams {
  fp8_write_rows_args args;
  Pieces pieces;
};
Kernel<CopyParams> copy_kernel();

// A block transposes square tiles whose rows have this many bytes.
constexpr int kTileBytes = 128;

struct TransposeParams {
  fp8_matrix in, out;
  Pieces tiles;
};
Kernel<TransposeParams> transpose_kernel(int element_bytes);

}  // namespace fp8::rows

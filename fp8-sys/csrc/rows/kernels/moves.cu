// The kernels that move bits and do not interpret them: the copy of rows, and the transpose.
#include "common/byte_rows.cuh"
#include "rows/kernels/pieces.cuh"

namespace fp8::rows {
namespace {

using Vector = Words<kVectorBytes / 4>;

__global__ void __launch_bounds__(kThreads) copy(const __grid_constant__ CopyParams params) {
  struct Parcel {
    Vector vector;
    int64_t destination;
  };
  const fp8_write_rows_args& args = params.args;
  // The pitch of a single row counts as 0, which repeats it.
  const Rows in(args.in), out(args.out);
  move_pieces(
      params.pieces,
      [&](Place place) {
        return Parcel{in.load<Vector>(place.row, place.piece * kVectorBytes),
                      args.indices ? args.indices[place.row] : place.row};
      },
      [&](Place place, const Parcel& parcel) {
        if (parcel.destination < 0 || parcel.destination >= args.out.rows) return;
        out.store(parcel.destination, place.piece * kVectorBytes, parcel.vector);
      });
}

// A tile passes through shared memory. There, a thread reads one word from each of a band of
// rows, which makes a vector of the output for each element in a word. Each band has its vectors
// in another order, so that the threads of a warp read from different banks.
template <int kBytes>
__global__ void __launch_bounds__(kThreads)
    transpose(const __grid_constant__ TransposeParams params) {
  constexpr int kSide = kTileBytes / kBytes, kBandRows = kVectorBytes / kBytes, kBits = 8 * kBytes;
  constexpr int kRowVectors = kTileBytes / kVectorBytes, kPassRows = kThreads / kRowVectors;
  constexpr int kPasses = kSide / kPassRows, kPerWord = 4 / kBytes;
  static_assert(kPassRows == kTileBytes / 4, "a pass of the output covers every word of a row");
  __shared__ Vector tile[kSide][kRowVectors];
  const Rows in(params.in), out(params.out);
  const int slot = threadIdx.x % kRowVectors, line = threadIdx.x / kRowVectors;
  wait_for_previous_kernel();
  release_next_kernel();

  for (int64_t index = blockIdx.x; index < params.tiles.count; index += gridDim.x) {
    const Place place = place_of(index, params.tiles);
    const int64_t top = place.row * kSide, left = place.piece * kSide;
    Vector loaded[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // What lies beyond the last row is never stored, so any row will do for it.
      const int64_t row = min(top + pass * kPassRows + line, params.in.rows - 1);
      loaded[pass] = in.load<Vector>(row, left * kBytes + slot * kVectorBytes);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + line;
      tile[row][slot ^ (row / kBandRows)] = loaded[pass];
    }
    __syncthreads();

    Vector turned[kPerWord] = {};
#pragma unroll
    for (int row = 0; row < kBandRows; ++row) {
      const Words<1> word{{tile[slot * kBandRows + row][(line / 4) ^ slot].at[line % 4]}};
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) turned[i].template put<kBits>(row, word.get<kBits>(i));
    }
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      const int64_t row = left + line * kPerWord + i;
      if (row < params.out.rows) out.store(row, top * kBytes + slot * kVectorBytes, turned[i]);
    }
    __syncthreads();
  }
}

}  // namespace

Kernel<CopyParams> copy_kernel() { return copy; }

Kernel<TransposeParams> transpose_kernel(int element_bytes) {
  return element_bytes == 1 ? transpose<1> : element_bytes == 2 ? transpose<2> : transpose<4>;
}

}  // namespace fp8::rows

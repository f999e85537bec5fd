// The kernels that move bits without interpreting them.
//
//   copy       Copies or scatters rows. A thread takes kLoadsInFlight 16-byte chunks at a time.
//   transpose  A thread block takes one square tile at a time, whose rows have 128 bytes. Eight
//              threads load or store each of those rows, as 16-byte vectors.
//   pad        A thread block copies one group's columns of kPadRows rows, with eight threads to a
//   row.
#include "common/byte_rows.cuh"
#include "rows/kernels/chunks.cuh"
#include "rows/kernels/scan.cuh"

namespace fp8::rows {
namespace {

using Vector = Words<kVectorBytes / 4>;

__global__ void __launch_bounds__(kThreads) copy(const __grid_constant__ CopyParams params) {
  struct Loaded {
    Vector vector;
    int64_t destination;
  };
  const fp8_write_rows_args& args = params.args;
  // An input of one row has a pitch of 0, which broadcasts it.
  const Rows in(args.in), out(args.out);
  move_chunks(
      params.chunks,
      [&](Coord coord) {
        return Loaded{in.load<Vector>(coord.row, coord.chunk * kVectorBytes),
                      args.indices ? args.indices[coord.row] : coord.row};
      },
      [&](Coord coord, const Loaded& loaded) {
        if (loaded.destination < 0 || loaded.destination >= args.out.rows) return;
        out.store(loaded.destination, coord.chunk * kVectorBytes, loaded.vector);
      });
}

// The tile is staged in shared memory. A thread reads the same 32-bit word from kBandRows
// consecutive rows, and each element of that word yields one 16-byte vector of the output. A row's
// vectors are XOR-swizzled by the index of its band of rows, which avoids bank conflicts.
template <int kBytes>
__global__ void __launch_bounds__(kThreads)
    transpose(const __grid_constant__ TransposeParams params) {
  constexpr int kSide = kTileBytes / kBytes, kBandRows = kVectorBytes / kBytes, kBits = 8 * kBytes;
  constexpr int kRowVectors = kTileBytes / kVectorBytes, kPassRows = kThreads / kRowVectors;
  constexpr int kPasses = kSide / kPassRows, kPerWord = 4 / kBytes;
  static_assert(kPassRows == kTileBytes / 4, "a pass of the output covers every word of a row");
  __shared__ Vector tile[kSide][kRowVectors];
  const Rows in(params.in), out(params.out);
  const int tx = threadIdx.x % kRowVectors, ty = threadIdx.x / kRowVectors;
  wait_for_previous_kernel();
  release_next_kernel();

  for (int64_t index = blockIdx.x; index < params.tiles.count; index += gridDim.x) {
    const Coord coord = coord_of(index, params.tiles);
    const int64_t top = coord.row * kSide, left = coord.chunk * kSide;
    Vector loaded[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // Rows past the edge are never stored, so their loads are clamped to the last row.
      const int64_t row = min(top + pass * kPassRows + ty, params.in.rows - 1);
      loaded[pass] = in.load<Vector>(row, left * kBytes + tx * kVectorBytes);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + ty;
      tile[row][tx ^ (row / kBandRows)] = loaded[pass];
    }
    __syncthreads();

    Vector transposed[kPerWord] = {};
#pragma unroll
    for (int row = 0; row < kBandRows; ++row) {
      const Words<1> word{{tile[tx * kBandRows + row][(ty / 4) ^ tx].at[ty % 4]}};
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) transposed[i].template put<kBits>(row, word.get<kBits>(i));
    }
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      const int64_t row = left + ty * kPerWord + i;
      if (row < params.out.rows) out.store(row, top * kBytes + tx * kVectorBytes, transposed[i]);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads) pad(const __grid_constant__ PadParams params) {
  constexpr int kRowThreads = kThreads / kPadRows;
  const fp8_pad_groups_args& args = params.args;
  const Partition items{ceil_div(args.out.rows, kPadRows) * args.count, args.count};
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t index = blockIdx.x; index < items.count; index += gridDim.x) {
    const auto [band, group] = coord_of(index, items);
    // Once clamped, a group starts at the largest of the offsets before it.
    int start = 0;
    for (int64_t earlier = threadIdx.x % kWarpSize; earlier < group; earlier += kWarpSize) {
      start = max(start, args.offsets[earlier]);
    }
    start = min(__reduce_max_sync(kAllLanes, start), params.limit);
    const int size = min(max(args.offsets[group], start), params.limit) - start;
    const int64_t row = band * kPadRows + threadIdx.x / kRowThreads;
    if (row >= args.out.rows) continue;

    const auto columns = [](fp8_matrix matrix, int64_t first, int64_t count) {
      matrix.data = static_cast<uint8_t*>(matrix.data) + first;
      matrix.cols = min(count, matrix.cols - first);
      return Rows(matrix);
    };
    const int64_t width = round_up(size, kGroupAlignment);
    const Rows in = columns(args.in, start, size);
    const Rows out = columns(args.out, (start / kGroupAlignment + group) * kGroupAlignment, width);
    for (int64_t col = threadIdx.x % kRowThreads * kVectorBytes; col < width;
         col += kLoadsInFlight * kGroupAlignment) {
      Vector loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = in.load<Vector>(row, col + i * kGroupAlignment);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) out.store(row, col + i * kGroupAlignment, loaded[i]);
    }
  }
}

}  // namespace

Kernel<CopyParams> copy_kernel() { return copy; }

Kernel<PadParams> pad_kernel() { return pad; }

Kernel<TransposeParams> transpose_kernel(int element_bytes) {
  return element_bytes == 1 ? transpose<1> : element_bytes == 2 ? transpose<2> : transpose<4>;
}

}  // namespace fp8::rows

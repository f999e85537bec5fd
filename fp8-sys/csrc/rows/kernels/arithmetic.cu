// The kernels that compute in f32: conversion, the weighted combine, and column sums.
#include "rows/kernels/pieces.cuh"
#include "rows/kernels/values.cuh"

namespace fp8::rows {
namespace {

template <Piece kPiece>
__global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ ConvertParams params) {
  constexpr int kCount = values_in(kPiece);
  move_pieces(
      params.pieces,
      [&](Place place) { return Stored<kPiece>::load(params.in, place.row, place.piece * kCount); },
      [&](Place place, const Stored<kPiece>& piece) {
        store_values(params.out, place.row, place.piece * kCount, piece.widen(params.in.dtype));
      });
}

// Adds to `sums` the terms of one row of the output, from `first` on, whose loads fly together.
template <Piece kPiece>
FP8_DEVICE void add_terms(const fp8_combine_rows_args& args, int64_t row, int64_t col,
                          int64_t first, Values<values_in(kPiece)>& sums) {
  int32_t sources[kLoadsInFlight];
  float weights[kLoadsInFlight];
  bool counts[kLoadsInFlight];
  Stored<kPiece> pieces[kLoadsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int64_t term = min(first + i, args.weights.cols - 1);
    sources[i] = args.indices[row * args.indices_stride + term];
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    counts[i] = first + i < args.weights.cols && sources[i] >= 0 && sources[i] < args.rows.rows;
    if (counts[i]) pieces[i] = Stored<kPiece>::load(args.rows, sources[i], col);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int64_t term = min(first + i, args.weights.cols - 1);
    weights[i] =
        load_as_float(args.weights.data, row * args.weights.stride + term, args.weights.dtype);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const auto values = pieces[i].widen(args.rows.dtype);
#pragma unroll
    for (int v = 0; v < values_in(kPiece); ++v) {
      if (counts[i]) sums.at[v] = fmaf(weights[i], values.at[v], sums.at[v]);
    }
  }
}

template <Piece kPiece>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineParams params) {
  constexpr int kCount = values_in(kPiece);
  const fp8_combine_rows_args& args = params.args;
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < params.pieces.count;
       index += int64_t{gridDim.x} * kThreads) {
    const auto [row, piece] = place_of(index, params.pieces);
    const int64_t col = piece * kCount;
    Values<kCount> sums{};
    if (args.add_to_output) {
#pragma unroll
      for (int v = 0; v < kCount; ++v) {
        sums.at[v] = load_as_float(args.out.data, row * args.out.stride + col + v, args.out.dtype);
      }
    }
    for (int64_t first = 0; first < args.weights.cols; first += kLoadsInFlight) {
      add_terms<kPiece>(args, row, col, first, sums);
    }
    store_values(args.out, row, col, sums);
  }
}

// The sum of every kSumRows-th piece down a column of pieces, from `row` to before `end`.
template <Piece kPiece>
FP8_DEVICE Values<values_in(kPiece)> sum_down(const fp8_matrix& in, int64_t row, int64_t end,
                                              int64_t col) {
  // With nothing to store, reads alone must fill the bus. Single values take more of them.
  constexpr int kLoads = (values_in(kPiece) == 1 ? 4 : 2) * kLoadsInFlight;
  Values<values_in(kPiece)> sums{};
  for (; row < end; row += kLoads * kSumRows) {
    Stored<kPiece> pieces[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (row + i * kSumRows < end) pieces[i] = Stored<kPiece>::load(in, row + i * kSumRows, col);
    }
#pragma unroll
    for (const Stored<kPiece>& piece : pieces) {
      const auto values = piece.widen(in.dtype);
#pragma unroll
      for (int v = 0; v < values_in(kPiece); ++v) sums.at[v] += values.at[v];
    }
  }
  return sums;
}

template <Piece kPiece>
__global__ void __launch_bounds__(kThreads, 4) sum(const __grid_constant__ SumParams params) {
  constexpr int kCount = values_in(kPiece), kStripCols = kSumLanes * kCount;
  __shared__ Values<kCount> partial[kSumRows][kSumLanes];
  const fp8_matrix &in = params.in, &out = params.out;
  const int64_t top = blockIdx.y * params.slab_rows, end = min(top + params.slab_rows, in.rows);
  const int thread = threadIdx.y * kSumLanes + threadIdx.x;
  wait_for_previous_kernel();
  release_next_kernel();

  for (int64_t left = int64_t{blockIdx.x} * kStripCols; left < in.cols;
       left += int64_t{gridDim.x} * kStripCols) {
    const int64_t col = left + threadIdx.x * kCount;
    if (col < in.cols) {
      partial[threadIdx.y][threadIdx.x] = sum_down<kPiece>(in, top + threadIdx.y, end, col);
    }
    __syncthreads();
    if (thread < kStripCols && left + thread < in.cols) {
      float total = 0;
#pragma unroll
      for (int row = 0; row < kSumRows; ++row) {
        total += partial[row][thread / kCount].at[thread % kCount];
      }
      const int64_t index = blockIdx.y * out.stride + left + thread;
      if (params.adds) total += load_as_float(out.data, index, out.dtype);
      store_from_float(out.data, index, out.dtype, total);
    }
    __syncthreads();
  }
}

template <Piece kPiece>
using PieceConstant = std::integral_constant<Piece, kPiece>;

// Calls `choose` with `piece` as a constant.
template <class Choose>
auto for_piece(Piece piece, Choose choose) {
  if (piece == Piece::kOneFloat) return choose(PieceConstant<Piece::kOneFloat>{});
  if (piece == Piece::kOneHalf) return choose(PieceConstant<Piece::kOneHalf>{});
  if (piece == Piece::kFourFloats) return choose(PieceConstant<Piece::kFourFloats>{});
  return choose(PieceConstant<Piece::kEightHalves>{});
}

}  // namespace

Kernel<ConvertParams> convert_kernel(Piece piece) {
  return for_piece(piece, [](auto p) -> Kernel<ConvertParams> { return convert<p.value>; });
}

Kernel<CombineParams> combine_kernel(Piece piece) {
  return for_piece(piece, [](auto p) -> Kernel<CombineParams> { return combine<p.value>; });
}

Kernel<SumParams> sum_kernel(Piece piece) {
  return for_piece(piece, [](auto p) -> Kernel<SumParams> { return sum<p.value>; });
}

}  // namespace fp8::rows

// The kernels that compute in f32.
//
//   convert  Casts between f32, f16 and bf16. A thread takes kLoadsInFlight chunks at a time.
//   combine  Sums gathered rows with weights. A warp computes a span of one row of the output.
//            Its backward pass has a warp for each term, whose lanes stride along the row.
//   sum      Sums each column over one split of the rows, which blockIdx.y selects. threadIdx.x
//            selects a chunk of columns, and threadIdx.y strides down the rows. The threads'
//            sums are then added through shared memory, in a fixed order.
#include "rows/kernels/chunks.cuh"
#include "rows/kernels/scan.cuh"
#include "rows/kernels/values.cuh"

namespace fp8::rows {
namespace {

template <ChunkType kType>
__global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ ConvertParams params) {
  constexpr int kCount = values_in(kType);
  move_chunks(
      params.chunks,
      [&](Coord coord) { return Raw<kType>::load(params.in, coord.row, coord.chunk * kCount); },
      [&](Coord coord, const Raw<kType>& chunk) {
        store_values(params.out, coord.row, coord.chunk * kCount, chunk.to_float(params.in.dtype));
      });
}

// One lane's part of a span.
template <ChunkType kType>
struct CombinedChunks {
  static constexpr int kCount = values_in(kType), kStep = kWarpSize * kCount;
  const fp8_combine_rows_args& args;
  int64_t row, first_col;
  Values<kCount> sums[kCombinedChunks] = {};

  // Calls `visit(index, col)` for each chunk that lies within the row.
  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCombinedChunks; ++i) {
      if (first_col + i * kStep < args.out.cols) visit(i, first_col + i * kStep);
    }
  }

  // Adds 32 terms in order, from `first` on. Each lane looks up one, so that the warp can skip
  // those without a row, which are most on a rank that holds few of the experts.
  FP8_DEVICE void add_terms(int64_t first) {
    const int64_t own = first + threadIdx.x % kWarpSize;
    int32_t source = -1;
    float weight = 0;
    if (own < args.weights.cols) {
      source = args.indices[row * args.indices_stride + own];
      weight =
          load_as_float(args.weights.data, row * args.weights.stride + own, args.weights.dtype);
    }
    for (uint32_t left = __ballot_sync(~0u, source >= 0 && source < args.rows.rows); left;) {
      // All the loads of these terms are issued before any FMA.
      Raw<kType> chunks[kLoadsInFlight][kCombinedChunks];
      uint32_t unloaded = left;
#pragma unroll
      for (int term = 0; term < kLoadsInFlight && unloaded; ++term, unloaded &= unloaded - 1) {
        const int32_t from = __shfl_sync(~0u, source, __ffs(unloaded) - 1);
        for_each(
            [&](int i, int64_t col) { chunks[term][i] = Raw<kType>::load(args.rows, from, col); });
      }
#pragma unroll
      for (int term = 0; term < kLoadsInFlight && left; ++term, left &= left - 1) {
        const float factor = __shfl_sync(~0u, weight, __ffs(left) - 1);
        for_each([&](int i, int64_t) {
          const auto values = chunks[term][i].to_float(args.rows.dtype);
#pragma unroll
          for (int v = 0; v < kCount; ++v)
            sums[i].at[v] = fmaf(factor, values.at[v], sums[i].at[v]);
        });
      }
    }
  }
};

template <ChunkType kType>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineParams params) {
  using Chunks = CombinedChunks<kType>;
  constexpr int kWarps = kThreads / kWarpSize;
  const fp8_combine_rows_args& args = params.args;
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
       index < params.spans.count; index += int64_t{gridDim.x} * kWarps) {
    const Coord span = coord_of(index, params.spans);
    const int64_t first_chunk = span.chunk * kCombinedChunks * kWarpSize + threadIdx.x % kWarpSize;
    Chunks chunks{args, span.row, first_chunk * Chunks::kCount};
    if (args.add_to_output) {
      chunks.for_each([&](int i, int64_t col) {
#pragma unroll
        for (int v = 0; v < Chunks::kCount; ++v) {
          chunks.sums[i].at[v] =
              load_as_float(args.out.data, span.row * args.out.stride + col + v, args.out.dtype);
        }
      });
    }
    for (int64_t first = 0; first < args.weights.cols; first += kWarpSize) chunks.add_terms(first);
    chunks.for_each(
        [&](int i, int64_t col) { store_values(args.out, span.row, col, chunks.sums[i]); });
  }
}

// Writes one term's row of `grad_rows`, and returns this lane's part of its weight's gradient.
template <ChunkType kType>
FP8_DEVICE float differentiate_term(const CombineBackwardParams& args, int64_t token,
                                    int64_t source, float weight) {
  constexpr int kCount = values_in(kType), kStep = kWarpSize * kCount;
  const int64_t cols = args.rows.cols;
  float dot = 0;
  for (int64_t col = threadIdx.x % kWarpSize * kCount; col < cols; col += kLoadsInFlight * kStep) {
    Raw<kType> gradients[kLoadsInFlight], values[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t clamped = min(col + i * kStep, cols - kCount);
      gradients[i] = Raw<kType>::load(args.grad_out, token, clamped);
      if (args.grad_weights.data) values[i] = Raw<kType>::load(args.rows, source, clamped);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (col + i * kStep >= cols) break;
      auto gradient = gradients[i].to_float(args.rows.dtype);
      const auto value = values[i].to_float(args.rows.dtype);
#pragma unroll
      for (int v = 0; v < kCount; ++v) {
        dot = fmaf(gradient.at[v], value.at[v], dot);
        gradient.at[v] *= weight;
      }
      if (args.grad_rows.data) store_values(args.grad_rows, source, col + i * kStep, gradient);
    }
  }
  return dot;
}

template <ChunkType kType>
__global__ void __launch_bounds__(kThreads)
    combine_backward(const __grid_constant__ CombineBackwardParams args) {
  constexpr int kWarps = kThreads / kWarpSize;
  const fp8_matrix &weights = args.weights, &out = args.grad_weights;
  const Partition terms{weights.rows * weights.cols, weights.cols};
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; index < terms.count;
       index += int64_t{gridDim.x} * kWarps) {
    const auto [token, term] = coord_of(index, terms);
    const int64_t source = args.indices[token * args.indices_stride + term];
    const float weight = load_as_float(weights.data, token * weights.stride + term, weights.dtype);
    const bool valid = source >= 0 && source < args.rows.rows;
    float dot = valid ? differentiate_term<kType>(args, token, source, weight) : 0;
#pragma unroll
    for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
      dot += __shfl_xor_sync(kAllLanes, dot, lanes);
    }
    if (out.data && threadIdx.x % kWarpSize == 0) {
      store_from_float(out.data, token * out.stride + term, out.dtype, dot);
    }
  }
}

// Sums the chunks at `col` in every kSumDimY-th row, from `row` up to but excluding `end`.
template <ChunkType kType>
FP8_DEVICE Values<values_in(kType)> sum_down(const fp8_matrix& in, int64_t row, int64_t end,
                                             int64_t col) {
  // With no stores, loads alone must saturate memory. Scalar loads need more in flight to do so.
  constexpr int kLoads = (values_in(kType) == 1 ? 4 : 2) * kLoadsInFlight;
  Values<values_in(kType)> sums{};
  for (; row < end; row += kLoads * kSumDimY) {
    Raw<kType> chunks[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (row + i * kSumDimY < end) chunks[i] = Raw<kType>::load(in, row + i * kSumDimY, col);
    }
#pragma unroll
    for (const Raw<kType>& chunk : chunks) {
      const auto values = chunk.to_float(in.dtype);
#pragma unroll
      for (int v = 0; v < values_in(kType); ++v) sums.at[v] += values.at[v];
    }
  }
  return sums;
}

template <ChunkType kType>
__global__ void __launch_bounds__(kThreads, 4) sum(const __grid_constant__ SumParams params) {
  constexpr int kCount = values_in(kType), kBlockCols = kSumDimX * kCount;
  __shared__ Values<kCount> partial[kSumDimY][kSumDimX];
  const fp8_matrix &in = params.in, &out = params.out;
  const int64_t top = blockIdx.y * params.split_rows, end = min(top + params.split_rows, in.rows);
  const int thread = threadIdx.y * kSumDimX + threadIdx.x;
  wait_for_previous_kernel();
  release_next_kernel();

  for (int64_t left = int64_t{blockIdx.x} * kBlockCols; left < in.cols;
       left += int64_t{gridDim.x} * kBlockCols) {
    const int64_t col = left + threadIdx.x * kCount;
    if (col < in.cols) {
      partial[threadIdx.y][threadIdx.x] = sum_down<kType>(in, top + threadIdx.y, end, col);
    }
    __syncthreads();
    if (thread < kBlockCols && left + thread < in.cols) {
      float total = 0;
#pragma unroll
      for (int row = 0; row < kSumDimY; ++row) {
        total += partial[row][thread / kCount].at[thread % kCount];
      }
      const int64_t index = blockIdx.y * out.stride + left + thread;
      if (params.adds) total += load_as_float(out.data, index, out.dtype);
      store_from_float(out.data, index, out.dtype, total);
    }
    __syncthreads();
  }
}

template <ChunkType kType>
using ChunkTypeConstant = std::integral_constant<ChunkType, kType>;

// Calls `choose` with `type` as a compile-time constant.
template <class Choose>
auto with_type(ChunkType type, Choose choose) {
  if (type == ChunkType::kOneFloat) return choose(ChunkTypeConstant<ChunkType::kOneFloat>{});
  if (type == ChunkType::kOneHalf) return choose(ChunkTypeConstant<ChunkType::kOneHalf>{});
  if (type == ChunkType::kFourFloats) return choose(ChunkTypeConstant<ChunkType::kFourFloats>{});
  return choose(ChunkTypeConstant<ChunkType::kEightHalves>{});
}

}  // namespace

Kernel<ConvertParams> convert_kernel(ChunkType type) {
  return with_type(type, [](auto p) -> Kernel<ConvertParams> { return convert<p.value>; });
}

Kernel<CombineParams> combine_kernel(ChunkType type) {
  return with_type(type, [](auto p) -> Kernel<CombineParams> { return combine<p.value>; });
}

Kernel<CombineBackwardParams> combine_backward_kernel(ChunkType type) {
  return with_type(
      type, [](auto p) -> Kernel<CombineBackwardParams> { return combine_backward<p.value>; });
}

Kernel<SumParams> sum_kernel(ChunkType type) {
  return with_type(type, [](auto p) -> Kernel<SumParams> { return sum<p.value>; });
}

}  // namespace fp8::rows

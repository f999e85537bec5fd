// The reference GEMM: decode, then multiply and add in f32, on the ordinary cores.
#include <algorithm>

#include "common/activation.cuh"
#include "common/launch.h"
#include "gemm/output.cuh"
#include "gemm/reference.h"

namespace fp8::gemm {
namespace {

constexpr int kSide = 32;
constexpr int64_t kMaxBlocks = 1 << 12;

// An operand's values and its scales.
struct Side {
  fp8_matrix matrix;
  int64_t batch_stride;
  Operand operand;

  FP8_DEVICE float value_or_zero(int batch, int64_t row, int64_t col) const {
    if (row >= matrix.rows || col >= matrix.cols) return 0;
    const int64_t index = batch * batch_stride + row * matrix.stride + col;
    if (is_high_precision(matrix.dtype)) return load_as_float(matrix.data, index, matrix.dtype);
    return decode(static_cast<const uint8_t*>(matrix.data)[index], matrix.dtype);
  }

  FP8_DEVICE float scale(int batch, int row, int block) const {
    return operand.scales ? operand.scales_of(batch)[operand.scale_index(row) + block] : 1.0f;
  }
};

struct ReferenceParams {
  Side a, b;
  Output out;
  Batch batch;
  Gate gate;
  bool block_scaled;
  int width;  // Of the output.
};

// One GEMM of the batch.
struct Gemm {
  int index, m_begin, m_end, k_begin, k_end;
};

// One thread reads the groups, so that the whole block agrees on them whatever another stream
// writes.
FP8_DEVICE Gemm find_gemm(const ReferenceParams& params, int index) {
  const Batch& batch = params.batch;
  const int m = params.a.operand.size, k = params.a.matrix.cols;
  if (!batch.grouped()) return {index, 0, m, 0, k};
  __shared__ int begin, end;
  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    end = 0;
    for (int i = batch.contiguous ? 0 : index; i <= index; ++i)
      begin = end, end = max(end, min(batch.ends[i], batch.limit));
  }
  __syncthreads();
  if (!batch.along_k) return {index, begin, end, 0, k};
  const int first = Batch::first_block(index, begin) * kBlockK;
  return {index, 0, m, first, first + end - begin};
}

// The whole block multiplies one square. Each thread gets its value, with the scales and the bias.
FP8_DEVICE float multiply(const ReferenceParams& params, const Gemm& gemm, int first_m,
                          int first_n) {
  __shared__ float a[kSide][kSide + 1], b[kSide][kSide + 1];
  const int x = threadIdx.x, y = threadIdx.y, batch = gemm.index;
  const int m = min(first_m + y, gemm.m_end - 1), n = min(first_n + x, params.b.operand.size - 1);
  const auto scale = [&](int block) {
    return params.a.scale(batch, m, block) * params.b.scale(batch, n, block);
  };

  float sum = 0;
  for (int k = gemm.k_begin; k < gemm.k_end; k += kSide) {
    a[y][x] = params.a.value_or_zero(batch, first_m + y, k + x);
    b[y][x] = params.b.value_or_zero(batch, first_n + y, k + x);
    __syncthreads();
    // Summing in two levels keeps the rounding error of a long K down.
    float partial = 0;
    for (int i = 0; i < kSide; ++i) partial = fmaf(a[y][i], b[x][i], partial);
    sum = fmaf(partial, params.block_scaled ? scale(k / kBlockK) : 1.0f, sum);
    __syncthreads();
  }

  const Output& out = params.out;
  const float bias =
      out.bias ? load_as_float(out.bias, batch * out.bias_stride + n, out.bias_dtype) : -0.0f;
  if (params.block_scaled || (params.batch.along_k && gemm.k_begin == gemm.k_end))
    return sum + bias;
  return scale_and_bias(sum, params.a.scale(batch, m, 0), params.b.scale(batch, n, 0), bias);
}

// A tile is as wide as a block of the output's scales, and each warp has one row of it.
FP8_DEVICE void compute_tile(const ReferenceParams& params, const Gemm& gemm, int first_m,
                             int first_n, uint32_t& amax) {
  const Output& out = params.out;
  const Gate& gate = params.gate;
  const int m = first_m + threadIdx.y;
  const int64_t row = gemm.index * out.batch_stride + m * out.stride;
  const int end_n = min(first_n + kBlockK, params.width);

  float values[kBlockK / kSide];
  uint32_t row_amax = 0;
  for (int square = first_n; square < end_n; square += kSide) {
    const int n = square + threadIdx.x;
    float value = multiply(params, gemm, first_m, square);
    if (gate.activation)
      value =
          activate(value, gate.activation) * multiply(params, gemm, first_m, params.width + square);
    if (m >= gemm.m_end || n >= end_n) continue;
    if (out.add) value += load_as_float(out.data, row + n, out.dtype);
    row_amax = max(row_amax, magnitude_bits(value));
    values[(square - first_n) / kSide] = value;
  }
  if (m >= gemm.m_end) return;
  amax = max(amax, row_amax);

  float multiplier = out.multiplier ? *out.multiplier : 1.0f;
  if (gate.scales) {
    multiplier = gate.rule.multiplier_for(__uint_as_float(__reduce_max_sync(~0u, row_amax)));
    if (threadIdx.x == 0) gate.scale_at(gemm.index, m, first_n) = __frcp_rn(multiplier);
  }
  for (int n = first_n + threadIdx.x; n < end_n; n += kSide) {
    const float value = values[(n - first_n) / kSide];
    if (is_high_precision(out.dtype)) {
      store_from_float(out.data, row + n, out.dtype, value);
    } else {
      static_cast<uint8_t*>(out.data)[row + n] = pack_codes(value * multiplier, 0, out.dtype);
    }
  }
}

__global__ __launch_bounds__(kSide* kSide) void reference_kernel(
    const __grid_constant__ ReferenceParams params) {
  const int64_t n_tiles = ceil_div(params.width, kBlockK);
  uint32_t amax = 0;
  for (uint32_t index = blockIdx.y; index < params.batch.count; index += gridDim.y) {
    const Gemm gemm = find_gemm(params, index);
    const int64_t tiles = ceil_div(gemm.m_end - gemm.m_begin, kSide) * n_tiles;
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x)
      compute_tile(params, gemm, gemm.m_begin + tile / n_tiles * kSide, tile % n_tiles * kBlockK,
                   amax);
  }
  if (params.out.amax) report_amax(params.out.amax, amax);
}

}  // namespace

void launch_reference(const Call& call, cudaStream_t stream) {
  const fp8_gemm_args& args = call.args;
  const int64_t tiles = ceil_div(args.out.rows, kSide) * ceil_div(args.out.cols, kBlockK);
  Launch launch{dim3(std::min(tiles, kMaxBlocks), std::min(call.batch.count, kMaxBlocks)),
                dim3(kSide, kSide), stream};
  launch.pdl = false;
  launch_kernel(reference_kernel, launch,
                ReferenceParams{{args.a, call.batch.a_stride, call.a_operand()},
                                {args.b, call.batch.b_stride, call.b_operand()},
                                Output::of(args, call.batch),
                                Batch::of(args, call.batch),
                                call.gating,
                                call.problem.scaling != FP8_GEMM_SCALING_ROWS,
                                int(args.out.cols)});
}

void load_reference_kernel() { load_kernel(reference_kernel); }

}  // namespace fp8::gemm

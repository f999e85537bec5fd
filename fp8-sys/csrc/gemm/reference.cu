// The reference GEMM: decode, then multiply and add in f32, one output to a thread.
#include <algorithm>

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
  bool block_scaled;
};

struct Rows {
  int begin, end;
};

FP8_DEVICE Rows find_rows(const ReferenceParams& params, int batch) {
  const int m = params.a.operand.size;
  if (!params.batch.grouped()) return {0, m};
  Rows rows{0, 0};
  for (int i = params.batch.contiguous ? 0 : batch; i <= batch; ++i) {
    rows = {rows.end, max(rows.end, min(params.batch.ends[i], m))};
  }
  return rows;
}

// The whole block multiplies one tile.
FP8_DEVICE void multiply_tile(const ReferenceParams& params, int batch, int first_m, int m_end,
                              int first_n, uint32_t& amax) {
  __shared__ float a[kSide][kSide + 1], b[kSide][kSide + 1];
  const int x = threadIdx.x, y = threadIdx.y, m = first_m + y, n = first_n + x;
  const bool inside = m < m_end && n < params.b.operand.size;
  const auto scale = [&](int block) {
    return params.a.scale(batch, m, block) * params.b.scale(batch, n, block);
  };

  float sum = 0;
  for (int k = 0; k < params.a.matrix.cols; k += kSide) {
    a[y][x] = params.a.value_or_zero(batch, first_m + y, k + x);
    b[y][x] = params.b.value_or_zero(batch, first_n + y, k + x);
    __syncthreads();
    // Summing in two levels keeps the rounding error of a long K down.
    float partial = 0;
    for (int i = 0; i < kSide; ++i) partial = fmaf(a[y][i], b[x][i], partial);
    sum = fmaf(partial, params.block_scaled && inside ? scale(k / kBlockK) : 1.0f, sum);
    __syncthreads();
  }
  if (!inside) return;

  const Output& out = params.out;
  const float bias =
      out.bias ? load_as_float(out.bias, batch * out.bias_stride + n, out.bias_dtype) : -0.0f;
  float value = params.block_scaled ? sum + bias
                                    : scale_and_bias(sum, params.a.scale(batch, m, 0),
                                                     params.b.scale(batch, n, 0), bias);
  const int64_t index = batch * out.batch_stride + m * out.stride + n;
  if (out.add) value += load_as_float(out.data, index, out.dtype);
  amax = max(amax, magnitude_bits(value));
  if (is_high_precision(out.dtype)) {
    store_from_float(out.data, index, out.dtype, value);
  } else {
    static_cast<uint8_t*>(out.data)[index] =
        pack_codes(value * (out.multiplier ? *out.multiplier : 1.0f), 0, out.dtype);
  }
}

__global__ __launch_bounds__(kSide* kSide) void reference_kernel(
    const __grid_constant__ ReferenceParams params) {
  const int64_t n_tiles = ceil_div(params.b.operand.size, kSide);
  uint32_t amax = 0;
  for (uint32_t batch = blockIdx.y; batch < params.batch.count; batch += gridDim.y) {
    const Rows rows = find_rows(params, batch);
    const int64_t tiles = ceil_div(rows.end - rows.begin, kSide) * n_tiles;
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      multiply_tile(params, batch, rows.begin + tile / n_tiles * kSide, rows.end,
                    tile % n_tiles * kSide, amax);
    }
  }
  if (params.out.amax) report_amax(params.out.amax, amax);
}

}  // namespace

void launch_reference(const Call& call, cudaStream_t stream) {
  const fp8_gemm_args& args = call.args;
  const int64_t tiles = ceil_div(args.a.rows, kSide) * ceil_div(args.b.rows, kSide);
  Launch launch{dim3(std::min(tiles, kMaxBlocks), std::min(call.batch.count, kMaxBlocks)),
                dim3(kSide, kSide), stream};
  launch.pdl = false;
  launch_kernel(reference_kernel, launch,
                ReferenceParams{{args.a, call.batch.a_stride, call.a_operand()},
                                {args.b, call.batch.b_stride, call.b_operand()},
                                Output::of(args, call.batch),
                                Batch::of(call.batch),
                                call.problem.scaling != FP8_GEMM_SCALING_ROWS});
}

void load_reference_kernel() { load_kernel(reference_kernel); }

}  // namespace fp8::gemm

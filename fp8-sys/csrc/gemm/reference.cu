// The reference GEMM: decode, then multiply and add in f32, one output to a thread.
#include <algorithm>

#include "common/launch.h"
#include "gemm/kernel/output.cuh"
#include "gemm/launcher.h"

namespace fp8::gemm {
namespace {

constexpr int kSide = 32;
constexpr int64_t kMaxBlocks = 1 << 20;

struct ReferenceParams {
  fp8_matrix a, b;
  Operand a_scales, b_scales;
  Output out;
};

FP8_DEVICE float decode_or_zero(const fp8_matrix& matrix, int64_t row, int64_t col) {
  if (row >= matrix.rows || col >= matrix.cols) return 0;
  return decode(static_cast<const uint8_t*>(matrix.data)[row * matrix.stride + col], matrix.dtype);
}

FP8_DEVICE float scale(const ReferenceParams& params, int64_t m, int64_t n, float sum) {
  const Output& out = params.out;
  const float a_scale = params.a_scales.scales[m * params.a_scales.scale_step];
  const float b_scale = params.b_scales.scales[n * params.b_scales.scale_step];
  return fmaf(sum, a_scale * b_scale, out.bias ? load_wide(out.bias, n, out.bias_dtype) : -0.0f);
}

__global__ __launch_bounds__(kSide* kSide) void reference_kernel(
    const __grid_constant__ ReferenceParams params) {
  __shared__ float a[kSide][kSide + 1], b[kSide][kSide + 1];
  const int x = threadIdx.x, y = threadIdx.y;
  const int64_t n_tiles = ceil_div(params.b.rows, kSide);
  const int64_t tiles = ceil_div(params.a.rows, kSide) * n_tiles;
  Writer writer(params.out);

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t first_m = tile / n_tiles * kSide, first_n = tile % n_tiles * kSide;
    float sum = 0;
    for (int64_t k = 0; k < params.a.cols; k += kSide) {
      a[y][x] = decode_or_zero(params.a, first_m + y, k + x);
      b[y][x] = decode_or_zero(params.b, first_n + y, k + x);
      __syncthreads();
      // Summing in two levels keeps the rounding error of a long K down.
      float partial = 0;
      for (int i = 0; i < kSide; ++i) partial = fmaf(a[y][i], b[x][i], partial);
      sum += partial;
      __syncthreads();
    }
    const int64_t m = first_m + y, n = first_n + x;
    if (m < params.a.rows && n < params.b.rows) {
      Run<float, 1> result[] = {{scale(params, m, n, sum)}};
      writer.write(result, m * params.out.stride + n, 0, [](int) { return true; });
    }
  }
  writer.report_amax();
}

}  // namespace

void launch_reference(const fp8_gemm_args& args, cudaStream_t stream) {
  const int64_t tiles = ceil_div(args.a.rows, kSide) * ceil_div(args.b.rows, kSide);
  Launch launch{dim3(std::min(tiles, kMaxBlocks)), dim3(kSide, kSide), stream};
  launch.overlap = false;
  launch_kernel(reference_kernel, launch,
                ReferenceParams{args.a, args.b, make_operand(args.a, args.a_scales),
                                make_operand(args.b, args.b_scales), make_output(args)});
}

void load_reference_kernel() { load_kernel(reference_kernel); }

}  // namespace fp8::gemm

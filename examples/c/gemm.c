/* Quantizes two matrices per row, multiplies them on the GPU and checks the product.
 * docs/c.md says how to build it.
 */
#include <cuda_runtime_api.h>
#include <fp8.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 100, N = 200, K = 512 };

/* With E4M3's three bits of mantissa, a product's signal-to-noise ratio (SQNR) is about 28 dB. */
static const double MIN_SQNR_DB = 25.0;

static void check(fp8_status status) {
  if (status != FP8_SUCCESS) {
    fprintf(stderr, "error: %s\n", fp8_last_error());
    exit(EXIT_FAILURE);
  }
}

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    fprintf(stderr, "error: %s\n", cudaGetErrorString(status));
    exit(EXIT_FAILURE);
  }
}

static void* device_alloc(size_t bytes) {
  void* memory = NULL;
  check_cuda(cudaMalloc(&memory, bytes));
  return memory;
}

static fp8_matrix new_matrix(int64_t rows, int64_t cols, fp8_dtype dtype, size_t element_bytes) {
  void* data = device_alloc((size_t)(rows * cols) * element_bytes);
  return fp8_make_matrix(data, rows, cols, cols, dtype);
}

/* Each row gets a magnitude of its own, so the product is right only if the scales are. */
static void fill(float* values, int rows) {
  for (int i = 0; i < rows * K; i++) {
    values[i] = (float)(1 + i / K % 7) * (2.0f * (float)rand() / (float)RAND_MAX - 1.0f);
  }
}

/* Uploads rows x K values, and returns their E4M3 codes with a scale for each row. */
static fp8_quantize_output quantize_rows(fp8_context* context, const float* values, int64_t rows,
                                         cudaStream_t stream) {
  const fp8_matrix codes = new_matrix(rows, K, FP8_DTYPE_E4M3, 1);
  float* scales = device_alloc((size_t)rows * sizeof(float));
  const fp8_quantize_args args = {
      .struct_size = sizeof(fp8_quantize_args),
      .in = new_matrix(rows, K, FP8_DTYPE_F32, sizeof(float)),
      .out.codes = codes,
      .out.scales = fp8_make_scales(scales, codes, 1, FP8_WHOLE_AXIS),
  };
  const size_t bytes = (size_t)rows * K * sizeof(float);
  check_cuda(cudaMemcpyAsync(args.in.data, values, bytes, cudaMemcpyHostToDevice, stream));
  check(fp8_quantize(context, &args, stream));
  check_cuda(cudaStreamSynchronize(stream));
  check_cuda(cudaFree(args.in.data));
  return args.out;
}

/* The SQNR of `y` in dB, against the product of the unquantized values. */
static double sqnr_db(const float* x, const float* w, const float* y) {
  double signal = 0, noise = 0;
  for (int m = 0; m < M; m++) {
    for (int n = 0; n < N; n++) {
      double exact = 0;
      for (int k = 0; k < K; k++) exact += (double)x[m * K + k] * w[n * K + k];
      signal += exact * exact;
      noise += (exact - y[m * N + n]) * (exact - y[m * N + n]);
    }
  }
  return 10 * log10(signal / noise);
}

int main(void) {
  static float x[M * K], w[N * K], y[M * N];
  fill(x, M);
  fill(w, N);

  fp8_context* context = NULL;
  check(fp8_context_create(FP8_ABI_VERSION, 0, 0, &context));
  fp8_device_info device = {.struct_size = sizeof(fp8_device_info)};
  check(fp8_context_device_info(context, &device));
  cudaStream_t stream = NULL;
  check_cuda(cudaStreamCreate(&stream));

  const fp8_quantize_output xq = quantize_rows(context, x, M, stream);
  const fp8_quantize_output wq = quantize_rows(context, w, N, stream);
  const fp8_gemm_args gemm = {
      .struct_size = sizeof(fp8_gemm_args),
      .a = xq.codes,
      .a_scales = xq.scales,
      .b = wq.codes,
      .b_scales = wq.scales,
      .out = new_matrix(M, N, FP8_DTYPE_F32, sizeof(float)),
  };
  check(fp8_gemm(context, &gemm, stream));
  check_cuda(cudaMemcpyAsync(y, gemm.out.data, sizeof y, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));

  void* buffers[] = {xq.codes.data, xq.scales.data, wq.codes.data, wq.scales.data, gemm.out.data};
  for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) check_cuda(cudaFree(buffers[i]));
  check_cuda(cudaStreamDestroy(stream));
  fp8_context_destroy(context);

  const double sqnr = sqnr_db(x, w, y);
  const int right = sqnr >= MIN_SQNR_DB;
  printf("%s: %dx%dx%d, SQNR %.1f dB: %s\n", device.name, M, N, K, sqnr, right ? "right" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}

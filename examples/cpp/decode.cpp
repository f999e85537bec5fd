// An inference engine's inner loop: RMSNorm, quantization and a GEMM, captured once in a CUDA graph
// and replayed on new tokens. docs/c.md says how to build it.
#include <cuda_runtime_api.h>
#include <fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace {

constexpr int64_t kTokens = 8, kInputs = 1024, kOutputs = 512;
constexpr int kSteps = 4;
constexpr float kEpsilon = 1e-5f;
// With E4M3's three bits of mantissa, a product's signal-to-noise ratio (SQNR) is about 28 dB.
constexpr double kMinSqnrDb = 25;

void check(fp8_status status) {
  if (status != FP8_SUCCESS) throw std::runtime_error(fp8_last_error());
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// A handle that `destroy` frees.
template <class T, auto destroy>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(destroy), destroy>>;

// Calls `create` with the address of a handle, and takes ownership of the handle.
template <class T, auto destroy, class Create>
Owned<T, destroy> own(Create create) {
  T* handle = nullptr;
  check(create(&handle));
  return Owned<T, destroy>(handle);
}

// A contiguous matrix of f32 or E4M3 on the device.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols, fp8_dtype dtype)
      : bytes_(static_cast<size_t>(rows * cols) * (dtype == FP8_DTYPE_F32 ? sizeof(float) : 1)),
        memory_(own<void, cudaFree>([&](void** data) { return cudaMalloc(data, bytes_); })),
        view_(fp8_make_matrix(memory_.get(), rows, cols, cols, dtype)) {}

  const fp8_matrix& view() const { return view_; }

  fp8_scales as_row_scales() const {
    return fp8_make_scales(static_cast<const float*>(view_.data), view_, 1, FP8_WHOLE_AXIS);
  }

  void upload(const std::vector<float>& values, cudaStream_t stream) {
    check(cudaMemcpyAsync(view_.data, values.data(), bytes_, cudaMemcpyHostToDevice, stream));
  }

  std::vector<float> download(cudaStream_t stream) const {
    std::vector<float> values(bytes_ / sizeof(float));
    check(cudaMemcpyAsync(values.data(), view_.data, bytes_, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return values;
  }

 private:
  size_t bytes_;
  Owned<void, cudaFree> memory_;
  fp8_matrix view_;
};

// A GEMM operand: its f32 values, and buffers for their E4M3 codes and per-row scales.
struct Operand {
  explicit Operand(int64_t rows)
      : values(rows, kInputs, FP8_DTYPE_F32),
        codes(rows, kInputs, FP8_DTYPE_E4M3),
        scales(rows, 1, FP8_DTYPE_F32) {}

  void quantize(fp8_context* context, fp8_producer producer, cudaStream_t stream) {
    fp8_quantize_args args{};
    args.struct_size = sizeof args;
    args.in = values.view();
    args.producer = producer;
    args.out.codes = codes.view();
    args.out.scales = scales.as_row_scales();
    check(fp8_quantize(context, &args, stream));
  }

  Matrix values, codes, scales;
};

// The planner's first choice. An engine could time the others in the list, and keep the fastest.
const fp8_gemm_plan* choose_plan(const fp8_context* context, const fp8_gemm_args& gemm) {
  fp8_device_info device{};
  device.struct_size = sizeof device;
  check(fp8_context_device_info(context, &device));
  fp8_gemm_problem problem{};
  problem.struct_size = sizeof problem;
  check(fp8_gemm_problem_of(&gemm, nullptr, 0, &problem));
  const fp8_gemm_plan* plan = nullptr;
  size_t count = 0;
  check(fp8_gemm_list_plans(&device, &problem, &plan, 1, &count));
  std::cout << device.name << ": " << fp8_gemm_plan_name(plan) << ", of " << count << " plans\n";
  return plan;
}

std::vector<float> normal(int64_t count, float deviation, std::mt19937& random) {
  std::normal_distribution<float> distribution(0, deviation);
  std::vector<float> values(static_cast<size_t>(count));
  std::generate(values.begin(), values.end(), [&] { return distribution(random); });
  return values;
}

// The SQNR of `y` in dB, against RMSNorm and the product on the unquantized values.
double sqnr_db(const float* x, const float* w, const float* y) {
  const auto dot = [](const float* a, const float* b) {
    return std::inner_product(a, a + kInputs, b, 0.0);
  };
  double signal = 0, noise = 0;
  for (int64_t m = 0; m < kTokens; m++, x += kInputs) {
    const double rms = std::sqrt(dot(x, x) / kInputs + kEpsilon);
    for (int64_t n = 0; n < kOutputs; n++, y++) {
      const double exact = dot(x, w + n * kInputs) / rms;
      signal += exact * exact;
      noise += (exact - *y) * (exact - *y);
    }
  }
  return 10 * std::log10(signal / noise);
}

bool run() {
  const auto context = own<fp8_context, fp8_context_destroy>(
      [](fp8_context** out) { return fp8_context_create(FP8_ABI_VERSION, 0, 0, out); });
  check(fp8_context_warm_up(context.get()));
  const auto owned_stream = own<CUstream_st, cudaStreamDestroy>(cudaStreamCreate);
  const cudaStream_t stream = owned_stream.get();

  std::mt19937 random;
  const std::vector<float> weights = normal(kOutputs * kInputs, 0.02f, random);
  Operand x(kTokens), w(kOutputs);
  const Matrix y(kTokens, kOutputs, FP8_DTYPE_F32);
  w.values.upload(weights, stream);
  w.quantize(context.get(), FP8_PRODUCER_NONE, stream);

  fp8_gemm_args gemm{};
  gemm.struct_size = sizeof gemm;
  gemm.a = x.codes.view();
  gemm.a_scales = x.scales.as_row_scales();
  gemm.b = w.codes.view();
  gemm.b_scales = w.scales.as_row_scales();
  gemm.out = y.view();
  gemm.plan = choose_plan(context.get(), gemm);

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  x.quantize(context.get(), FP8_PRODUCER_RMS_NORM, stream);
  check(fp8_gemm(context.get(), &gemm, stream));
  const auto graph = own<CUgraph_st, cudaGraphDestroy>(
      [&](cudaGraph_t* out) { return cudaStreamEndCapture(stream, out); });
  const auto step = own<CUgraphExec_st, cudaGraphExecDestroy>(
      [&](cudaGraphExec_t* out) { return cudaGraphInstantiate(out, graph.get(), 0); });

  bool all_right = true;
  for (int i = 1; i <= kSteps; i++) {
    const std::vector<float> tokens = normal(kTokens * kInputs, static_cast<float>(i), random);
    x.values.upload(tokens, stream);
    check(cudaGraphLaunch(step.get(), stream));
    const double sqnr = sqnr_db(tokens.data(), weights.data(), y.download(stream).data());
    const bool right = sqnr >= kMinSqnrDb;
    std::cout << "step " << i << ", SQNR " << sqnr << " dB: " << (right ? "right" : "WRONG")
              << "\n";
    all_right &= right;
  }
  return all_right;
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return EXIT_FAILURE;
  }
}

// Times the likeliest plans of each problem on standard input, as the benchmarks time a candidate.
#include <cuda_fp8.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "table.h"

namespace {

constexpr size_t kPoolBytes = size_t{4} << 30, kPatternBytes = 8 << 20;
// The planner's favourites, and some from further down, which keep a fit from promoting those.
constexpr size_t kFavourites = 32, kOthers = 12, kOthersFrom = 160;
constexpr int kRounds = 2;
constexpr double kGraphMicroseconds = 300;
// The card lowers its clock over milliseconds, so problems that reach its power limit run for
// longer. They get half as many plans.
constexpr double kPowerLimitedProducts = 2.5e10, kPowerLimitedMicroseconds = 2000;
// The calls of a grouped GEMM take turns among routings. These are the deviations of the logarithm
// of a group's popularity.
constexpr double kSkews[] = {0, 0.15, 1.2};
constexpr int kRoutings = std::size(kSkews);
// With so few rows, the best plan is the one that overlaps its neighbours best. In a model those
// are small kernels, so in half of these problems a norm comes before each call.
constexpr int kDecodeRows = 64;

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::cerr << "CUDA failed: " << cudaGetErrorString(result) << '\n';
  std::exit(1);
}

void check(fp8_status status) {
  if (status == FP8_SUCCESS) return;
  std::cerr << fp8_last_error() << '\n';
  std::exit(1);
}

// Device memory that repeats `pattern`.
template <class T>
char* make_pool(const std::vector<T>& pattern) {
  char* pool = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&pool), kPoolBytes));
  size_t filled = pattern.size() * sizeof(T);
  check(cudaMemcpy(pool, pattern.data(), filled, cudaMemcpyHostToDevice));
  for (; filled < kPoolBytes; filled *= 2)
    check(cudaMemcpy(pool + filled, pool, filled, cudaMemcpyDeviceToDevice));
  return pool;
}

// The power that a GEMM draws depends on its data. These are spread as quantized normal values are.
std::vector<uint8_t> normal_codes() {
  std::mt19937 random;
  std::normal_distribution<float> normal(0, 110);
  std::vector<uint8_t> codes(kPatternBytes);
  for (uint8_t& code : codes)
    code = __nv_cvt_float_to_fp8(normal(random), __NV_SATFINITE, __NV_E4M3);
  return codes;
}

std::vector<float> varied_scales() {
  std::mt19937 random;
  std::uniform_real_distribution<float> uniform(4e-3f, 9e-3f);
  std::vector<float> scales(kPatternBytes / sizeof(float));
  for (float& scale : scales) scale = uniform(random);
  return scales;
}

bool is_along_k(const fp8_gemm_problem& problem) { return problem.flags & FP8_GEMM_GROUPS_ALONG_K; }

class Sweep {
 public:
  Sweep() {
    check(fp8_context_create(FP8_ABI_VERSION, 0, FP8_CONTEXT_TRUST_POINTERS, &context_));
    check(fp8_context_warm_up(context_));
    device_.struct_size = sizeof device_;
    check(fp8_context_device_info(context_, &device_));
    check(cudaStreamCreate(&stream_));
    print_line("device", device_);
  }

  void run(const fp8_gemm_problem& problem) {
    print_line("problem", problem);
    prepare(problem);
    const double weights = std::max<int64_t>(problem.batches, 1) * double(problem.n) * problem.k;
    const bool power_limited = weights * problem.m > kPowerLimitedProducts;
    const std::vector<const fp8_gemm_plan*> plans = choose_plans(problem, power_limited ? 2 : 1);
    const double guess = 3 + weights * std::max(problem.m / 6e8, 1 / 3e6);
    int calls = std::clamp(
        int((power_limited ? kPowerLimitedMicroseconds : kGraphMicroseconds) / guess), 2, 32);
    if (problem.grouped) calls = (calls + kRoutings - 1) / kRoutings * kRoutings;
    follows_norm_ = problem.m <= kDecodeRows && !problem.batches && random_() % 2;

    std::vector<cudaGraphExec_t> graphs;
    for (const fp8_gemm_plan* plan : plans) graphs.push_back(capture(problem, plan, calls));
    std::vector<std::vector<float>> samples(plans.size());
    for (int round = 0; round < kRounds; ++round) time_round(graphs, samples);
    for (size_t i = 0; i < plans.size(); ++i) {
      const double total = std::accumulate(samples[i].begin(), samples[i].end(), 0.0);
      std::cout << "time " << fp8_gemm_plan_name(plans[i]) << ' ' << total * 1e3 / kRounds / calls
                << '\n';
      check(cudaGraphExecDestroy(graphs[i]));
    }
  }

 private:
  std::vector<const fp8_gemm_plan*> choose_plans(const fp8_gemm_problem& problem, int fewer) {
    std::vector<const fp8_gemm_plan*> plans(kOthersFrom);
    size_t count = 0;
    check(fp8_gemm_list_plans(&device_, &problem, plans.data(), plans.size(), &count));
    plans.resize(std::min(count, kOthersFrom));
    std::shuffle(plans.begin() + std::min(count, kFavourites / fewer), plans.end(), random_);
    plans.resize(std::min(count, (kFavourites + kOthers) / fewer));
    return plans;
  }

  // Fills the pool of weights with sparse ones, or the offsets with those of each routing.
  void prepare(const fp8_gemm_problem& problem) {
    weights_ = codes_;
    weight_bytes_ = std::max<int64_t>(problem.batches, 1) * problem.n * problem.k;
    if (problem.sparse) check(fp8_sparse_packed_size(problem.n, problem.k, &weight_bytes_));
    copies_ = std::max<size_t>((size_t{400} << 20) / weight_bytes_, 2);
    if (problem.sparse) {
      weights_ = packed_;
      fp8_sparse_packing_args args{};
      args.struct_size = sizeof args;
      args.dense = {codes_, problem.n, problem.k, problem.k, problem.b_dtype};
      args.packed_bytes = weight_bytes_;
      for (size_t copy = 0; copy < copies_; ++copy) {
        args.packed = packed_ + copy * weight_bytes_;
        check(fp8_sparse_prune_and_compress(context_, &args, stream_));
      }
    } else if (problem.grouped) {
      std::vector<int32_t> offsets;
      for (const double skew : kSkews) {
        std::vector<double> ends(problem.batches);
        for (double& popularity : ends) popularity = std::exp(skew * normal_(random_));
        std::partial_sum(ends.begin(), ends.end(), ends.begin());
        const int64_t total = (is_along_k(problem) ? problem.k : problem.m) * problem.batches;
        for (const double end : ends) offsets.push_back(std::lround(end / ends.back() * total));
      }
      check(cudaMemcpy(offsets_, offsets.data(), offsets.size() * sizeof(int32_t),
                       cudaMemcpyHostToDevice));
    }
  }

  fp8_scales scales(int64_t rows, int64_t k, int64_t block_rows, bool blocks) const {
    return {reinterpret_cast<float*>(scales_), (rows + block_rows - 1) / block_rows,
            blocks ? (k + 127) / 128 : 1, block_rows, blocks ? 128 : FP8_WHOLE_AXIS};
  }

  // Nothing reads its results.
  void launch_norm(int64_t m, int64_t k) {
    fp8_quantize_args args{};
    args.struct_size = sizeof args;
    args.in = {codes_, m, k, k, FP8_DTYPE_BF16};
    args.producer = FP8_PRODUCER_RMS_NORM;
    char* const spare = out_ + kPoolBytes / 2;
    args.out.codes = {spare, m, k, k, FP8_DTYPE_E4M3};
    args.out.scales = {reinterpret_cast<float*>(spare + m * k), m, 1, 1, FP8_WHOLE_AXIS};
    check(fp8_quantize(context_, &args, stream_));
  }

  void launch(const fp8_gemm_problem& problem, const fp8_gemm_plan* plan) {
    if (follows_norm_) launch_norm(problem.m, problem.k);
    const bool along_k = is_along_k(problem);
    const int64_t m = problem.m * (problem.grouped && !along_k ? problem.batches : 1),
                  n = problem.n;
    const int64_t k = along_k ? ((problem.k + 128) * problem.batches + 511) / 512 * 512 : problem.k;
    const bool blocks = problem.scaling != FP8_GEMM_SCALING_ROWS;
    fp8_gemm_args args{};
    args.struct_size = sizeof args;
    args.a = {codes_ + kPoolBytes / 2, m, k, k, problem.a_dtype};
    args.b = {weights_ + next_copy_++ % copies_ * weight_bytes_, n, k, k, problem.b_dtype};
    if (problem.a_dtype != FP8_DTYPE_BF16) args.a_scales = scales(m, k, 1, blocks);
    args.b_scales = scales(n, k, problem.scaling == FP8_GEMM_SCALING_BLOCKS ? 128 : 1, blocks);
    args.out = {out_, m, n, n, problem.out_dtype};
    args.accumulation = problem.accumulation;
    args.flags = problem.flags;
    args.plan = plan;

    fp8_gemm_batch batch{};
    batch.struct_size = sizeof batch;
    batch.count = problem.batches;
    if (along_k) {
      batch.out_stride = m * n;
    } else {
      batch.b_stride = n * k;
      batch.b_scales_stride = args.b_scales.rows * args.b_scales.cols;
    }
    if (problem.grouped) {
      batch.offsets =
          reinterpret_cast<int32_t*>(offsets_) + next_copy_ % kRoutings * problem.batches;
    } else {
      batch.a_stride = m * k;
      batch.a_scales_stride = args.a_scales.rows * args.a_scales.cols;
      batch.out_stride = m * n;
    }
    if (problem.batches) args.batch = &batch;
    if (problem.flags & FP8_GEMM_GATED) {
      args.out.cols = args.out.stride = n / 2;
      const fp8_gate gate{sizeof gate, FP8_ACTIVATION_SILU, {}, 0, {}};
      return check(fp8_gated_gemm(context_, &args, &gate, stream_));
    }
    check(problem.sparse ? fp8_sparse_gemm(context_, &args, weight_bytes_, stream_)
                         : fp8_gemm(context_, &args, stream_));
  }

  cudaGraphExec_t capture(const fp8_gemm_problem& problem, const fp8_gemm_plan* plan, int calls) {
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int call = 0; call < calls; ++call) launch(problem, plan);
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&runnable, graph, 0));
    check(cudaGraphDestroy(graph));
    check(cudaGraphUpload(runnable, stream_));
    return runnable;
  }

  // Runs each graph once, in a new order and with no pause between them.
  void time_round(const std::vector<cudaGraphExec_t>& graphs,
                  std::vector<std::vector<float>>& samples) {
    std::vector<size_t> order;
    for (size_t i = 0; i < graphs.size(); ++i) order.push_back(i);
    std::shuffle(order.begin(), order.end(), random_);
    while (events_.size() <= graphs.size()) check(cudaEventCreate(&events_.emplace_back()));
    check(cudaGraphLaunch(graphs[order.back()], stream_));
    check(cudaEventRecord(events_[0], stream_));
    for (size_t turn = 0; turn < order.size(); ++turn) {
      check(cudaGraphLaunch(graphs[order[turn]], stream_));
      check(cudaEventRecord(events_[turn + 1], stream_));
    }
    check(cudaStreamSynchronize(stream_));
    for (size_t turn = 0; turn < order.size(); ++turn) {
      check(cudaEventElapsedTime(&samples[order[turn]].emplace_back(), events_[turn],
                                 events_[turn + 1]));
    }
  }

  fp8_context* context_ = nullptr;
  fp8_device_info device_{};
  cudaStream_t stream_ = nullptr;
  std::vector<cudaEvent_t> events_;
  std::mt19937 random_;
  std::normal_distribution<double> normal_;

  char* const codes_ = make_pool(normal_codes());
  char* const scales_ = make_pool(varied_scales());
  char* const out_ = make_pool(std::vector<char>(1024));
  char* const packed_ = make_pool(std::vector<char>(1024));
  char* const offsets_ = packed_ + kPoolBytes / 2;

  // Launches rotate through copies of the weights, so that none is in L2.
  char* weights_ = nullptr;
  size_t weight_bytes_ = 0, copies_ = 0, next_copy_ = 0;
  bool follows_norm_ = false;
};

}  // namespace

int main() {
  Sweep sweep;
  for (std::string word; std::cin >> word;) sweep.run(read_fields<fp8_gemm_problem>(std::cin));
}

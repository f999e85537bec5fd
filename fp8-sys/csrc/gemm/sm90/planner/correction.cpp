#include "gemm/sm90/planner/correction.h"

#include <array>
#include <cmath>

#include "gemm/sm90/planner/weights.h"

namespace fp8::gemm::sm90 {
namespace {

// The last row of `weights` is the bias.
template <size_t Rows, size_t Outputs>
std::array<float, Outputs> apply_layer(const float (&weights)[Rows][Outputs], const float* inputs) {
  std::array<float, Outputs> outputs{};
  for (size_t i = 0; i < Rows; ++i) {
    const float input = i + 1 < Rows ? inputs[i] : 1;
    for (size_t j = 0; j < Outputs; ++j) outputs[j] += input * weights[i][j];
  }
  return outputs;
}

template <size_t Count>
std::array<float, Count> relu(std::array<float, Count> values) {
  for (float& value : values) value = std::max(value, 0.0f);
  return values;
}

}  // namespace

std::vector<float> list_features(const Plan& plan, const std::vector<Scenario>& scenarios,
                                 const fp8_device_info& device, const Costs& costs) {
  const auto& [problem, tiling, weight] = scenarios.front();
  const KernelShape& shape = plan.shape();
  const Breakdown terms = break_down(plan, scenarios.front(), device, costs);
  const int out_bytes = size_of(problem.out_dtype);
  std::vector<float> features;
  const auto add = [&](auto... values) { (features.push_back(float(values)), ...); };
  const auto add_logs = [&](auto... values) { add(std::log2(float(values))...); };

  // The card, and the problem.
  add_logs(device.memory_bandwidth);
  add_logs(problem.m, problem.n, problem.k, tiling.batches, out_bytes);
  add(problem.grouped, bool(problem.flags & FP8_GEMM_GROUPS_ALONG_K),
      bool(problem.flags & FP8_GEMM_ADD_TO_OUTPUT), problem.n * out_bytes % kTmaAlignment != 0,
      problem.k % kLineBytes != 0, problem.k % (kScaleChunk * kBlockK) != 0, problem.k % 2048 == 0);
  // The kernel.
  add_logs(shape.rows, shape.cols, shape.rows * shape.cols);
  add(shape.warpgroups(), shape.teams(), shape.accumulation == Accumulation::kFast,
      shape.accumulation == Accumulation::kPipelined, shape.sparse, shape.is_weight_only(),
      shape.is_block_scaled(), shape.scales == Scales::k1D1D, shape.gated, shape.parts() > 1,
      shape.cols % 16 == 0, shape.cols % 32 == 0, shape.cols % 64 == 0);
  // Its launch.
  add_logs(plan.a_sharers(), plan.b_sharers(), tiling.splits, tiling.stages, tiling.m_tiles,
           tiling.n_tiles, ceil_div(tiling.m_tiles, tiling.band), terms.waves);
  add(plan.swap_ab, plan.half_smem, plan.persistent, tiling.splits > 1,
      tiling.multicast_blocks() > 1, tiling.cluster_blocks() > 2, terms.waves == 1,
      tiling.m_tiles == 1, double(tiling.buffers) / shape.subtiles(),
      double(problem.m) / tiling.m_tiles / plan.cluster_m(),
      double(problem.n) / tiling.n_tiles / plan.cluster_n(), terms.last_wave,
      (terms.waves - 1 + terms.last_wave) / terms.waves);
  // What the cost model makes of them.
  add_logs(terms.total, terms.epilogue_work);
  for (const double time : {terms.tail, terms.sms, terms.power, terms.l2, terms.memory})
    add(time / terms.total);
  add(terms.mainloop, terms.mma, terms.loads);
  return features;
}

double Plan::correction(const Problem& problem, const fp8_device_info& device) const {
  if (problem.m == 0 || problem.n == 0 || problem.k == 0) return 1;
  std::vector<float> inputs = list_features(*this, list_scenarios(*this, problem, device), device);
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i] = std::clamp((inputs[i] - kFeatureCentres[i]) * kFeatureScales[i], -1.0f, 1.0f);
  const auto first = relu(apply_layer(kFirstLayer, inputs.data()));
  const auto second = relu(apply_layer(kSecondLayer, first.data()));
  return std::exp(kMaxLogCorrection * std::tanh(apply_layer(kLastLayer, second.data())[0]));
}

}  // namespace fp8::gemm::sm90

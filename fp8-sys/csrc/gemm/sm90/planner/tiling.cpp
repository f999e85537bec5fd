#include "gemm/sm90/planner/tiling.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "common/checks.h"
#include "gemm/sm90/planner/cost.h"

namespace fp8::gemm::sm90 {
namespace {

// The system keeps this much shared memory for each resident block.
constexpr int kReservedSharedBytes = 1024;
// Up to this K no plan splits: adding the parts would take about as long as it saves.
constexpr int kMaxUnsplitK = 1024;
// Splitting K fills the last wave of tiles. Beyond this many waves, that one is too small a share.
constexpr int kMaxSplitWaves = 16;
// A band of this many rows of A makes a wave of large tiles about square.
constexpr int64_t kMinBandRows = 2048;
// Half of the range, so that a block can count past its last cluster tile.
constexpr int kMaxBlocks = INT_MAX / 2;

struct SharedMemoryUse {
  int stages, buffers;
};

// The stages take what the least number of staging buffers leaves, and more buffers take the rest.
SharedMemoryUse divide_shared_memory(const Strategy& plan, fp8_dtype out,
                                     const fp8_device_info& device) {
  const KernelShape& shape = plan.shape();
  const int whole = int(std::min<int64_t>(device.shared_memory_bytes, kMaxSharedBytes));
  const int budget = (plan.half_smem ? (whole - kReservedSharedBytes) / 2 : whole) -
                     plan.kernel->fixed_shared_bytes;
  const int buffer_bytes = shape.warpgroups() * shape.buffer_bytes(out);
  const int most = std::min(ceil_div(shape.subtiles(), plan.splits), kMaxBuffers);
  const int reserved = (plan.stages_whole_tile ? most : 1) * buffer_bytes;
  int stages = std::min((budget - reserved) / shape.stage_bytes(), shape.max_stages());
  if (plan.stages_whole_tile) stages = std::max(stages, shape.min_stages());
  const int buffers = std::min((budget - stages * shape.stage_bytes()) / buffer_bytes, most);
  return {buffers > 0 ? stages : 0, buffers};
}

bool has_groups_of_rows(const Problem& problem) {
  return problem.grouped && !(problem.flags & FP8_GEMM_GROUPS_ALONG_K);
}

// As many rows of A as stay in L2 while B streams past, in bands of about equal width.
int64_t choose_band(const Plan& plan, const Problem& problem, const fp8_device_info& device) {
  if (has_groups_of_rows(problem)) return ceil_div(kMinBandRows, plan.cluster_m());
  const int64_t rows =
      std::max(kMinBandRows, device.l2_bytes / 3 / std::max<int64_t>(problem.k, 1));
  const int64_t bands = std::max<int64_t>((problem.m + rows / 2) / rows, 1);
  return std::max<int64_t>(ceil_div(ceil_div(problem.m, plan.cluster_m()), bands), 1);
}

bool is_limited(const Problem& problem, const fp8_device_info& device) {
  return problem.sm_limit > 0 && problem.sm_limit < device.sm_count;
}

// Whether another plan makes the very same launch of this problem.
bool is_redundant(const Plan& plan, const Tiling& tiling, const Problem& problem,
                  const fp8_device_info& device) {
  if (plan.stages_whole_tile) {
    Strategy other = plan;
    other.stages_whole_tile = false;
    return divide_shared_memory(other, problem.out_dtype, device).stages == tiling.stages;
  }
  if (plan.splits > 1) return tiling.splits < plan.splits;
  return !plan.persistent &&
         tiling.cluster_tiles() <= device.resident_clusters[tiling.cluster_blocks() - 1];
}

// Whether A fills at most half of an atom, and the kernel could take it as its columns instead.
// Such a plan gains nothing, and takes up the SMs on which a decode step's next GEMM would start
// early.
bool should_swap_ab(const Plan& plan, const Problem& problem) {
  return !plan.swap_ab && !plan.shape().never_swaps_ab() && problem.a_dtype == problem.b_dtype &&
         problem.batches <= 1 && problem.m <= kAtomRows / 2;
}

bool takes_scales(const KernelShape& shape, fp8_gemm_scaling scaling) {
  if (scaling == FP8_GEMM_SCALING_GROUPS) return shape.scales == Scales::k1D1D;
  return shape.is_block_scaled() == (scaling == FP8_GEMM_SCALING_BLOCKS);
}

int64_t count_batches(const Problem& problem) { return std::max<int64_t>(problem.batches, 1); }

}  // namespace

const char* Plan::find_objection(const Problem& problem, const fp8_device_info& device) const {
  const KernelShape& shape = kernel->shape;
  if (shape.sparse != (problem.sparse != 0)) {
    return shape.sparse ? "it is for a sparse `b`" : "it is for a dense `b`";
  }
  if (shape.gated != bool(problem.flags & FP8_GEMM_GATED)) {
    return shape.gated ? "it is for a gated GEMM" : "it has no gate";
  }
  if (a_dtype() != problem.a_dtype || b_dtype() != problem.b_dtype) {
    return "it is for other formats";
  }
  if (!takes_scales(shape, problem.scaling)) return "it is for other scales";
  if (problem.grouped && !persistent) return "a grouped GEMM needs a persistent plan";
  const bool has_modes = !shape.is_block_scaled() && !shape.is_weight_only();
  if (has_modes && (shape.accumulation == Accumulation::kFast) !=
                       (problem.accumulation == FP8_ACCUMULATION_FAST)) {
    return "it is for the other accumulation mode";
  }
  if (splits > 1 && problem.flags & FP8_GEMM_BATCH_INVARIANT) {
    return "it splits K, which is not batch-invariant";
  }

  const int stages = divide_shared_memory(*this, problem.out_dtype, device).stages;
  if (stages < shape.min_stages() || stages * shape.stage_bytes() < shape.reduction_bytes(splits)) {
    return "it needs more shared memory than the GPU has";
  }

  const int cluster_blocks = cluster_rows * cluster_cols * splits;
  if (device.resident_clusters[cluster_blocks - 1] < 1) return "the GPU cannot hold its cluster";
  const double tiles = double(ceil_div(problem.m, cluster_m())) * ceil_div(problem.n, cluster_n()) *
                       count_batches(problem);
  if (tiles * cluster_blocks > kMaxBlocks) return "it makes too many tiles";
  if (is_limited(problem, device) && cluster_blocks * (persistent ? 1 : tiles) > problem.sm_limit) {
    return "it needs more SMs than `sm_limit`";
  }
  return nullptr;
}

Tiling make_tiling(const Plan& plan, const Problem& problem, const fp8_device_info& device) {
  Tiling tiling{};
  tiling.cluster_rows = plan.cluster_rows;
  tiling.cluster_cols = plan.cluster_cols;
  tiling.m_tiles = ceil_div(problem.m, plan.cluster_m());
  tiling.n_tiles = ceil_div(problem.n, plan.cluster_n());
  tiling.batches = count_batches(problem);
  tiling.k_blocks = ceil_div(problem.k, plan.shape().block_k());
  tiling.splits = problem.k > kMaxUnsplitK && tiling.k_blocks >= plan.splits ? plan.splits : 1;
  tiling.band = choose_band(plan, problem, device);
  const SharedMemoryUse use = divide_shared_memory(plan, problem.out_dtype, device);
  tiling.stages = use.stages;
  tiling.buffers = use.buffers;
  tiling.clusters = tiling.cluster_tiles();
  if (plan.persistent) {
    const int blocks = tiling.cluster_blocks();
    const int resident = device.resident_clusters[blocks - 1];
    tiling.clusters = problem.grouped ? resident : std::min(tiling.clusters, resident);
    if (is_limited(problem, device)) {
      tiling.clusters = std::min(tiling.clusters, problem.sm_limit / blocks);
    }
  }
  return tiling;
}

// Only the device knows how a grouped GEMM's rows are spread. A plan should do well if the groups
// are even, if they are a little uneven, and if a few are large while the others are small.
std::vector<Scenario> list_scenarios(const Plan& plan, const Problem& problem,
                                     const fp8_device_info& device) {
  if (!has_groups_of_rows(problem)) return {{problem, make_tiling(plan, problem, device), 1}};
  struct Spread {
    double rows, groups, weight;
  };
  std::vector<Scenario> scenarios;
  for (const Spread spread : {Spread{1, 1, 1. / 3},
                              {0.85, 1, 1. / 6},
                              {1.15, 1, 1. / 6},
                              {3, 0.25, 1. / 3},
                              {0.5, 0.5, 1. / 3}}) {
    Problem part = problem;
    part.m = std::ceil(problem.m * spread.rows);
    part.batches = std::ceil(count_batches(problem) * spread.groups);
    scenarios.push_back({part, make_tiling(plan, part, device), spread.weight});
  }
  return scenarios;
}

std::optional<double> Plan::estimate(const Problem& problem, const fp8_device_info& device) const {
  const Tiling tiling = make_tiling(*this, problem, device);
  if (is_redundant(*this, tiling, problem, device) || should_swap_ab(*this, problem)) return {};
  if (splits > 1 && tiling.cluster_tiles() > kMaxSplitWaves * device.sm_count) return {};
  return estimate_microseconds(*this, list_scenarios(*this, problem, device), device);
}

}  // namespace fp8::gemm::sm90

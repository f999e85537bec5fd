#include "gemm/planner/cost.h"

#include <algorithm>
#include <cmath>

namespace fp8::gemm {

double estimate_microseconds(const Plan& plan, const Tiling& tiling, const Problem& problem,
                             const fp8_device_info& device) {
  const KernelShape& shape = plan.shape();
  const int blocks = tiling.cluster_blocks();
  const int resident = std::max(device.resident_clusters[blocks - 1], 1);
  const int at_once = std::max(std::min(tiling.clusters, resident), 1);
  const double waves = ceil_div(tiling.patches(), at_once);
  const double cols = shape.cols, slabs = shape.rows / kSlabRows;
  const double mma = slabs * (shape.sparse ? 32 + cols : std::max(2 * cols, 64 + cols));
  const double from_l2 =
      double(shape.row_bytes()) / tiling.cluster_cols + cols * kBlockK / tiling.cluster_rows;
  const double load = std::max(shape.stage_bytes() / 80.0, from_l2 * at_once * blocks / 5000);
  const double step = std::max(mma, load) + 0.15 * std::min(mma, load);
  const double epilogue = 4 * slabs * cols;
  const double cycles = waves * ceil_div(tiling.k_blocks, tiling.splits) * step +
                        epilogue * (shape.teams() == 2 ? 1 : waves) * (tiling.splits > 1 ? 2 : 1);
  const double busy = cycles / (device.sm_clock_khz * 0.85e-3);
  const double bytes = (problem.n * (shape.sparse ? 0.625 : 1) + problem.m) * problem.k;
  const double memory = bytes / (device.memory_bandwidth * 0.9e-6);
  return 1 + std::max(busy, memory) + 0.2 * std::min(busy, memory);
}

}  // namespace fp8::gemm

// Estimates the time of a plan, well enough to rank those of one problem.
#include <algorithm>
#include <cmath>

#include "gemm/sm80/plan.h"

namespace fp8::gemm::sm80 {
namespace {

// What one SM does in a cycle.
constexpr double kMultiplyAddsPerCycle = 1200, kDecodedCodesPerCycle = 32,
                 kLoadedBytesPerCycle = 28;
// One warp alone cannot keep its scheduler busy. Two for each of the four nearly can.
constexpr double kWarpsToFill = 7;
constexpr double kLoadLatencyCycles = 1300, kTileCycles = 2500, kCyclesPerOutput = 0.15;
constexpr double kMemoryEfficiency = 0.9;

}  // namespace

std::optional<double> Plan::estimate(const Problem& problem, const fp8_device_info& device) const {
  const Tiling tiling = make_tiling(problem, device);
  const double batches = std::max<int64_t>(problem.batches, 1);
  // A group of rows ends anywhere within a tile.
  const bool ragged = problem.grouped && !(problem.flags & FP8_GEMM_GROUPS_ALONG_K);
  const double m_tiles = ragged ? std::max(double(problem.m) / shape.m + 0.5, 1.0) : tiling.m_tiles;
  const double tiles = m_tiles * tiling.n_tiles * batches;
  const double sm_tiles =
      std::ceil(std::max(tiles, 1.0) / std::clamp(tiling.blocks, 1, device.sm_count));
  const double resident = tiling.blocks <= device.sm_count
                              ? 1
                              : std::min<double>(count_resident_blocks(tiling, device), sm_tiles);

  // One stage of one team, if it had the SM to itself.
  const double b_codes = shape.n * shape.depth / (shape.sparse ? 2 : 1);
  const double a_codes = shape.is_weight_only() ? 0 : shape.m * shape.depth;
  const double multiplying = b_codes * shape.m / kMultiplyAddsPerCycle / (multiplies_fp8 ? 2 : 1);
  const double decoding =
      multiplies_fp8 ? 0
                     : (b_codes * shape.warps_m + a_codes * shape.warps_n) / kDecodedCodesPerCycle;
  const double a_bytes =
      std::min<int64_t>(problem.m, shape.m) * shape.depth * size_of(problem.a_dtype);
  const double loading = (shape.b_bytes() + a_bytes) / kLoadedBytesPerCycle;

  const double teams = resident * tiling.teams;
  const double busy = std::min(1.0, teams * shape.warps() / kWarpsToFill);
  const double round = std::max({teams * std::hypot(multiplying, decoding) / busy, teams * loading,
                                 kLoadLatencyCycles / (tiling.stages - 1)});
  const double rounds = ceil_div(problem.k, shape.depth * splits);
  const double tile = rounds * round + kTileCycles + teams * shape.n * shape.m * kCyclesPerOutput;
  const double computing = sm_tiles / resident * tile / device.sm_clock_khz * 1e3;

  const double bytes = batches * problem.n * problem.k * shape.b_bytes() / shape.n / shape.depth;
  return std::hypot(computing, bytes / (device.memory_bandwidth * kMemoryEfficiency) * 1e6);
}

}  // namespace fp8::gemm::sm80

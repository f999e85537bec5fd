// Estimates the time of a plan, well enough to rank those of one problem.
//
// The rate at which a scheduler issues instructions bounds these kernels, even small ones. The
// constants are cycles, fitted to the times of an H100 that runs Ampere's code.
#include <algorithm>
#include <cmath>

#include "gemm/sm80/plan.h"

namespace fp8::gemm::sm80 {
namespace {

constexpr int kSchedulers = 4;
// What a warp's work on one stage takes of its scheduler.
constexpr double kMultiplyAddCycles = 1.0 / 350, kDecodedCodeCycles = 0.054,
                 kCopiedByteCycles = 0.039;
constexpr double kStageCycles = 180;
// A warp that has a scheduler to itself waits for its own results.
constexpr double kLoneWarpFactor = 1.2;
// What a whole SM takes.
constexpr double kL2ByteCycles = 1.0 / 34, kWaveCycles = 5900, kOutputCycles = 0.23;
// The weight of reading B once from memory, which overlaps all that.
constexpr double kMemoryWeight = 0.7;

// The cycles in which an SM computes `blocks` tiles at once.
double count_wave_cycles(const Plan& plan, const Problem& problem, const Tiling& tiling,
                         int blocks) {
  if (blocks == 0) return 0;
  const KernelShape& shape = plan.shape;
  const double b_codes = shape.n * shape.depth / (shape.sparse ? 2 : 1);
  const double a_codes = shape.is_weight_only() ? 0 : shape.m * shape.depth;
  const double decoded = b_codes * shape.warps_m + a_codes * shape.warps_n;
  const double multiplying = b_codes * shape.m * kMultiplyAddCycles;
  const double team =
      shape.operand_bytes() * kCopiedByteCycles +
      (plan.multiplies_fp8 ? multiplying / 2 : multiplying + decoded * kDecodedCodeCycles);

  const int teams = blocks * tiling.teams;
  const double turns = ceil_div(teams * shape.warps(), kSchedulers);
  const double issuing = (team / shape.warps() + kStageCycles) * std::max(turns, kLoneWarpFactor);
  const double a_bytes =
      std::min<int64_t>(problem.m, shape.m) * shape.depth * size_of(problem.a_dtype);
  const double loading = teams * (shape.b_bytes() + a_bytes) * kL2ByteCycles;
  return ceil_div(problem.k, shape.depth * plan.splits) * std::max(issuing, loading) + kWaveCycles +
         teams * shape.n * shape.m * kOutputCycles;
}

}  // namespace

std::optional<double> Plan::estimate(const Problem& problem, const fp8_device_info& device) const {
  const Tiling tiling = make_tiling(problem, device);
  const double batches = std::max<int64_t>(problem.batches, 1);
  // A group of rows ends anywhere within a tile.
  const bool ragged = problem.grouped && !(problem.flags & FP8_GEMM_GROUPS_ALONG_K);
  const double m_tiles = ragged ? std::max(double(problem.m) / shape.m + 0.5, 1.0) : tiling.m_tiles;
  const int sms = std::clamp(tiling.blocks, 1, device.sm_count);
  const int64_t sm_tiles = std::ceil(m_tiles * tiling.n_tiles * batches / sms);
  const int resident = tiling.blocks <= sms ? 1 : count_resident_blocks(tiling, device);
  const double cycles = sm_tiles / resident * count_wave_cycles(*this, problem, tiling, resident) +
                        count_wave_cycles(*this, problem, tiling, sm_tiles % resident);

  const double bytes = batches * problem.n * problem.k * shape.b_bytes() / shape.n / shape.depth;
  return std::hypot(cycles / device.sm_clock_khz * 1e3,
                    kMemoryWeight * bytes / device.memory_bandwidth * 1e6);
}

}  // namespace fp8::gemm::sm80

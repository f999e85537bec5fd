// The plans for Hopper: every compiled kernel, with every way to launch it.
#pragma once

#include <numeric>

#include "gemm/plan.h"
#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

// A kernel, and the choices about its launch that are made at run time.
struct Strategy {
  const Kernel* kernel;
  // Swap-AB: B is the row operand.
  bool swap_ab;
  // As in Tiling. A cluster multicasts or splits K, but not both.
  int cluster_rows, cluster_cols, splits;
  // A block takes half of an SM's shared memory, so that another fits beside it.
  bool half_smem;
  // One wave of blocks loops over the tiles. Otherwise each tile gets a block.
  bool persistent;
  // The epilogue has a staging buffer for each subtile, which may cost the pipeline a stage.
  bool stages_whole_tile;

  const KernelShape& shape() const { return kernel->shape; }
  // The rows of A, and of B, in a tile.
  int tile_m() const { return swap_ab ? shape().cols : shape().rows; }
  int tile_n() const { return swap_ab ? shape().rows : shape().cols; }
  // The blocks of a cluster that need the same rows of A, and of B.
  int a_sharers() const { return swap_ab ? cluster_rows : cluster_cols; }
  int b_sharers() const { return swap_ab ? cluster_cols : cluster_rows; }
  // The rows of A, and of B, in a cluster tile.
  int cluster_m() const { return tile_m() * b_sharers(); }
  int cluster_n() const { return tile_n() * a_sharers(); }
  // Whether the last tile can move back to end at row `n` of B. Sparse panels and blocks of scales
  // cannot move with it.
  bool can_end_tile_at(int64_t n) const {
    const int unit = shape().is_block_scaled() ? std::gcd(tile_n(), kBlockK) : 1;
    return !shape().sparse && !shape().gated && n >= tile_n() && n % unit == 0;
  }
  fp8_dtype a_dtype() const { return swap_ab ? shape().col_format : shape().row_format; }
  fp8_dtype b_dtype() const { return swap_ab ? shape().row_format : shape().col_format; }
};

struct Plan final : fp8_gemm_plan, Strategy {
  explicit Plan(const Strategy& strategy);

  const char* find_objection(const Problem& problem, const fp8_device_info& device) const override;
  std::optional<double> estimate(const Problem& problem,
                                 const fp8_device_info& device) const override;
  double correction(const Problem& problem, const fp8_device_info& device) const override;
  PreparedLaunch prepare(const Call& call, const fp8_device_info& device,
                         CUfunction loaded) const override;
};

const Plans& all_plans();

}  // namespace fp8::gemm::sm90

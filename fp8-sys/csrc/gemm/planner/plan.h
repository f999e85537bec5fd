// The catalogue of plans: every compiled kernel, with every way to launch it.
#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "gemm/shape.h"

struct fp8_gemm_plan {
  const fp8::gemm::Kernel* kernel;
  // B is the row operand.
  bool transposed;
  // As in Tiling. A cluster multicasts or splits K, but not both.
  int cluster_rows, cluster_cols, splits;
  // A block takes half of an SM's shared memory, so that another fits beside it.
  bool slim;
  // One wave of blocks loops over the tiles. Otherwise each tile gets a block.
  bool persistent;
  std::string name;

  const fp8::gemm::KernelShape& shape() const { return kernel->shape; }
  // The rows of A, and of B, in a tile.
  int tile_m() const { return transposed ? shape().cols : shape().rows; }
  int tile_n() const { return transposed ? shape().rows : shape().cols; }
  // The blocks of a cluster that need the same rows of A, and of B.
  int a_sharers() const { return transposed ? cluster_rows : cluster_cols; }
  int b_sharers() const { return transposed ? cluster_cols : cluster_rows; }
  // The rows of A, and of B, that one cluster covers.
  int patch_m() const { return tile_m() * b_sharers(); }
  int patch_n() const { return tile_n() * a_sharers(); }
  // Whether a tile can cover the rows of B just before `n`. Panels and blocks of scales have fixed
  // places.
  bool can_end_tile_at(int64_t n) const {
    const int unit = shape().is_block_scaled() ? std::gcd(tile_n(), fp8::gemm::kBlockK) : 1;
    return !shape().sparse && n >= tile_n() && n % unit == 0;
  }
  fp8_dtype a_dtype() const { return transposed ? shape().col_format : shape().row_format; }
  fp8_dtype b_dtype() const { return transposed ? shape().row_format : shape().col_format; }
};

namespace fp8::gemm {

using Plan = fp8_gemm_plan;
using Problem = fp8_gemm_problem;

const KernelList& all_kernels();
const std::vector<Plan>& all_plans();

}  // namespace fp8::gemm

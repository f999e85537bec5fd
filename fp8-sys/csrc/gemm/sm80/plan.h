// The plans for Ampere, Ada and Blackwell: every compiled kernel, with every split of K.
#pragma once

#include "gemm/plan.h"
#include "gemm/sm80/params.h"

namespace fp8::gemm::sm80 {

struct Plan final : fp8_gemm_plan {
  KernelShape shape;
  int splits;
  // The tensor cores multiply FP8. Otherwise they get f16 or bf16, and always accumulate in f32.
  bool multiplies_fp8;

  Plan(const Kernel& kernel, int splits, bool for_fp8_mma);

  const char* find_objection(const Problem& problem, const fp8_device_info& device) const override;
  std::optional<double> estimate(const Problem& problem,
                                 const fp8_device_info& device) const override;
  PreparedLaunch prepare(const Call& call, const fp8_device_info& device,
                         CUfunction loaded) const override;

  Tiling make_tiling(const Problem& problem, const fp8_device_info& device) const;
  // The blocks that one SM holds at once.
  int count_resident_blocks(const Tiling& tiling, const fp8_device_info& device) const;
};

// Ampere and sm_100 share one list, and Ada and sm_120 another.
const Plans& all_plans(int architecture);

}  // namespace fp8::gemm::sm80

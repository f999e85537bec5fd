// How a plan divides a problem among thread blocks. It needs no GPU.
#pragma once

#include "gemm/sm90/params.h"
#include "gemm/sm90/planner/plan.h"

namespace fp8::gemm::sm90 {

Tiling make_tiling(const Plan& plan, const Problem& problem, const fp8_device_info& device);

// A problem whose GEMMs all have one size, and its weight in the estimate for the real one.
struct Scenario {
  Problem problem;
  Tiling tiling;
  double weight;
};

std::vector<Scenario> list_scenarios(const Plan& plan, const Problem& problem,
                                     const fp8_device_info& device);

}  // namespace fp8::gemm::sm90

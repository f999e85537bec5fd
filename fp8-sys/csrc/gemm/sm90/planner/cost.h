// The cost model.
#pragma once

#include "gemm/sm90/planner/costs.h"
#include "gemm/sm90/planner/tiling.h"

namespace fp8::gemm::sm90 {

// How long a launch takes in a stream of kernels, with B in device memory rather than in L2.
double estimate_microseconds(const Plan& plan, const std::vector<Scenario>& scenarios,
                             const fp8_device_info& device, const Costs& costs = {});

}  // namespace fp8::gemm::sm90

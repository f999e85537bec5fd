// What the cost model leaves out, as a small perceptron learns it from the same timings.
//
// The model finds the few dozen plans that could be fastest, on any problem. Among those, the times
// differ by effects that are too many to write down: how tiles meet the sets of L2, how clusters
// fall on the GPCs, and what the power limit does. The correction is bounded, so on a problem
// unlike any that was timed it can do little harm.
#pragma once

#include "gemm/sm90/planner/cost.h"

namespace fp8::gemm::sm90 {

// The perceptron's inputs: flags, shares, and the logarithms of sizes.
std::vector<float> list_features(const Plan& plan, const std::vector<Scenario>& scenarios,
                                 const fp8_device_info& device, const Costs& costs = {});

}  // namespace fp8::gemm::sm90

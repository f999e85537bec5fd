// The cost model.
#pragma once

#include "gemm/sm90/planner/costs.h"
#include "gemm/sm90/planner/tiling.h"

namespace fp8::gemm::sm90 {

// How long a launch takes in a stream of kernels, with B in device memory rather than in L2.
double estimate_microseconds(const Plan& plan, const std::vector<Scenario>& scenarios,
                             const fp8_device_info& device, const Costs& costs = {});

// The terms of one scenario's estimate.
struct Breakdown {
  int waves;
  // The blocks of the last wave, as a share of the SMs.
  double last_wave;
  // The microseconds of the whole, of its end, and of each resource if nothing else were a limit.
  double total, tail, sms, power, l2, memory;
  // The shares of a tile's time on its SM: the mainloop, and within it the tensor cores and loads.
  double mainloop, mma, loads;
  double epilogue_work;
};

Breakdown break_down(const Plan& plan, const Scenario& scenario, const fp8_device_info& device,
                     const Costs& costs);

}  // namespace fp8::gemm::sm90

// Plans: the interface between the GEMM's API and the kernels of one GPU architecture.
//
// Each architecture lists its plans. A plan estimates its own time and prepares its own launch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/launch.h"
#include "gemm/arguments.h"

// A compiled kernel, and one way to spread it over the GPU. Only `prepare` needs a GPU.
struct fp8_gemm_plan {
  std::string name;
  const void* function = nullptr;

  // Why this plan cannot serve a problem, or null if it can.
  virtual const char* find_objection(const fp8_gemm_problem& problem,
                                     const fp8_device_info& device) const = 0;
  // The microseconds for a problem that it serves, or nothing if another plan makes it needless.
  virtual std::optional<double> estimate(const fp8_gemm_problem& problem,
                                         const fp8_device_info& device) const = 0;
  // A factor on that estimate. It takes longer to compute, so only the likeliest plans get one.
  virtual double correction(const fp8_gemm_problem&, const fp8_device_info&) const { return 1; }
  // The call has work to do: its output is not empty, and K is not zero.
  virtual fp8::PreparedLaunch prepare(const fp8::gemm::Call& call, const fp8_device_info& device,
                                      CUfunction loaded) const = 0;
};

namespace fp8::gemm {

using Plans = std::vector<const fp8_gemm_plan*>;

// The plans for the code of an architecture, in the order of their addresses. There are none if the
// build lacks its family of kernels.
const Plans& list_plans(int architecture);

constexpr size_t kCorrectedPlans = 32;

// Those of `plans` that serve a problem, by rising estimated time, and the first kCorrectedPlans by
// their corrected one. It fails if none does.
Plans rank_plans(const Plans& plans, const Problem& problem, const fp8_device_info& device);

}  // namespace fp8::gemm

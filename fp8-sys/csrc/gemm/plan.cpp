#include "gemm/plan.h"

#include <algorithm>

#include "common/architectures.h"
#include "gemm/sm80/plan.h"
#include "gemm/sm90/planner/plan.h"

namespace fp8::gemm {

const Plans& list_plans([[maybe_unused]] int architecture) {
  static const Plans none;
#if FP8_HAS_SM90
  if (architecture == kHopper) return sm90::all_plans();
#endif
#if FP8_HAS_SM80
  if (architecture != kHopper) return sm80::all_plans(architecture);
#endif
  return none;
}

Plans rank_plans(const Plans& plans, const Problem& problem, const fp8_device_info& device) {
  std::vector<std::pair<double, const fp8_gemm_plan*>> estimates;
  for (const fp8_gemm_plan* plan : plans) {
    if (plan->find_objection(problem, device)) continue;
    if (const auto time = plan->estimate(problem, device)) estimates.emplace_back(*time, plan);
  }
  if (estimates.empty()) {
    fail(FP8_ERROR_UNSUPPORTED, "no kernel can compute a ", Shape{problem.m, problem.n},
         " output on this GPU");
  }
  std::sort(estimates.begin(), estimates.end());
  const auto end = estimates.begin() + std::min(estimates.size(), kCorrectedPlans);
  for (auto it = estimates.begin(); it != end; ++it)
    it->first *= it->second->correction(problem, device);
  std::sort(estimates.begin(), end);
  Plans ranked;
  for (const auto& estimate : estimates) ranked.push_back(estimate.second);
  return ranked;
}

}  // namespace fp8::gemm

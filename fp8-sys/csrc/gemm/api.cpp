// The C API of the dense and the sparse GEMM.
#include <algorithm>

#include "gemm/arguments.h"
#include "gemm/cache.h"
#include "gemm/launcher.h"
#include "gemm/planner/planner.h"

namespace fp8::gemm {
namespace {

bool is_listed(const Plan* plan) {
  const std::vector<Plan>& plans = all_plans();
  const uintptr_t offset = uintptr_t(plan) - uintptr_t(plans.data());
  return offset % sizeof(Plan) == 0 && offset / sizeof(Plan) < plans.size();
}

const Plan& select_plan(fp8_context& context, const Call& call) {
  if (!context.is_hopper) {
    fail(FP8_ERROR_UNSUPPORTED, "the GEMM kernels need a Hopper GPU (compute capability 9.0), but ",
         "this is ", context.info.name, "; cuBLASLt or the reference back end would work");
  }
  const Plan* forced = call.args.plan;
  if (!forced) return context.gemm_cache->choose(call.problem);
  require(is_listed(forced), "`plan` is not one of this library's plans");
  const char* objection = find_objection(*forced, call.problem, context.info);
  require(!objection, "`plan` cannot be ", forced->name, ": ", objection);
  return *forced;
}

void run(fp8_context* context, const Call& call, Engine engine, void* raw_stream) {
  const auto stream = static_cast<cudaStream_t>(raw_stream);
  const DeviceScope scope(context, stream,
                          {call.a, call.b, call.a_scales, call.b_scales, call.bias, call.multiplier,
                           call.out, call.amax, call.ends});
  const Plan* plan = engine == Engine::kTensorCores ? &select_plan(*context, call) : nullptr;
  if (call.args.out_amax) {
    check_cuda(cudaMemsetAsync(call.args.out_amax, 0, sizeof(float), stream), "clear `out_amax`");
  }
  if (call.out.empty()) return;
  // TMA cannot describe operands with no columns, and then there is nothing to multiply.
  if (!plan || call.problem.k == 0) return launch_reference(call, stream);
  launch(call, *plan, make_tiling(*plan, call.problem, context->info),
         context->gemm_cache->load(*plan->kernel), stream);
}

}  // namespace
}  // namespace fp8::gemm

using namespace fp8;
using namespace fp8::gemm;

fp8_status fp8_gemm(fp8_context* context, const fp8_gemm_args* args, void* stream) {
  return guard("fp8_gemm", [&] {
    run(context, check_call(args, Engine::kTensorCores, {}), Engine::kTensorCores, stream);
  });
}

fp8_status fp8_gemm_reference(fp8_context* context, const fp8_gemm_args* args, void* stream) {
  return guard("fp8_gemm_reference", [&] {
    run(context, check_call(args, Engine::kReference, {}), Engine::kReference, stream);
  });
}

fp8_status fp8_sparse_gemm(fp8_context* context, const fp8_gemm_args* args, size_t packed_bytes,
                           void* stream) {
  return guard("fp8_sparse_gemm", [&] {
    run(context, check_call(args, Engine::kTensorCores, packed_bytes), Engine::kTensorCores,
        stream);
  });
}

fp8_status fp8_gemm_workspace_size(const fp8_gemm_problem* problem, size_t* bytes) {
  return guard("fp8_gemm_workspace_size", [&] {
    check_problem(problem);
    require(bytes != nullptr, "`bytes` is a null pointer");
    // Split-K adds its partial sums in the shared memory of a cluster.
    *bytes = 0;
  });
}

fp8_status fp8_gemm_list_plans(const fp8_device_info* device, const fp8_gemm_problem* problem,
                               const fp8_gemm_plan** plans, size_t capacity, size_t* count) {
  return guard("fp8_gemm_list_plans", [&] {
    require(plans != nullptr || capacity == 0, "`plans` is a null pointer");
    require(count != nullptr, "`count` is a null pointer");
    const std::vector<const Plan*> ranked =
        rank_plans(check_problem(problem), check_device(device));
    std::copy_n(ranked.begin(), std::min(capacity, ranked.size()), plans);
    *count = ranked.size();
  });
}

const char* fp8_gemm_plan_name(const fp8_gemm_plan* plan) { return plan ? plan->name.c_str() : ""; }

fp8_status fp8_gemm_find_plan(const char* name, const fp8_gemm_plan** plan) {
  return guard("fp8_gemm_find_plan", [&] {
    require(name != nullptr, "`name` is a null pointer");
    require(plan != nullptr, "`plan` is a null pointer");
    const std::vector<Plan>& plans = all_plans();
    const auto found = std::find_if(plans.begin(), plans.end(),
                                    [name](const Plan& other) { return other.name == name; });
    require(found != plans.end(), "this version of the library has no plan named `", name, "`");
    *plan = &*found;
  });
}

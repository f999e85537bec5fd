// The C API of the dense and the sparse GEMM.
#include <algorithm>

#include "gemm/arguments.h"
#include "gemm/batch.h"
#include "gemm/cache.h"
#include "gemm/realign.h"
#include "gemm/reference.h"

namespace fp8::gemm {
namespace {

const fp8_gemm_plan& select_plan(fp8_context& context, const Call& call) {
  const Plans& plans = context.gemm_cache->plans;
  const fp8_gemm_plan* forced = call.args.plan;
  if (!forced) return context.gemm_cache->choose(call.problem);
  require(std::binary_search(plans.begin(), plans.end(), forced, std::less()),
          "`plan` is not one of this library's plans for ", context.info.name);
  const char* objection = forced->find_objection(call.problem, context.info);
  require(!objection, "`plan` cannot be ", forced->name, ": ", objection);
  return *forced;
}

DeviceScope enter(const fp8_context* context, const Call& call, cudaStream_t stream) {
  return {context,
          stream,
          {call.a, call.b, call.a_scales, call.b_scales, call.bias, call.multiplier, call.out,
           call.out_scales, call.amax, call.ends}};
}

void clear_amax(const Call& call, cudaStream_t stream) {
  if (!call.args.out_amax) return;
  check_cuda(cudaMemsetAsync(call.args.out_amax, 0, sizeof(float), stream), "clear `out_amax`");
}

void run_reference(const Call& call, cudaStream_t stream) {
  clear_amax(call, stream);
  if (!call.out.empty()) launch_reference(call, stream);
}

void run(fp8_context* context, const Request& request, cudaStream_t stream) {
  const LaunchCache::Key key(request);
  if (const auto known = context ? context->gemm_cache->launches.find(key) : nullptr) {
    const DeviceScope scope = enter(context, known->call, stream);
    clear_amax(known->call, stream);
    return known->launch.run(stream);
  }

  const Call call = check_call(request, Engine::kTensorCores);
  const DeviceScope scope = enter(context, call, stream);
  const fp8_gemm_plan& plan = select_plan(*context, call);
  // TMA cannot describe operands with no columns, and then there is nothing to multiply.
  if (call.out.empty() || call.problem.k == 0) return run_reference(call, stream);
  Cache& cache = *context->gemm_cache;
  const auto prepare = [&](const fp8_gemm_plan& plan, const Call& call) {
    return plan.prepare(call, context->info, cache.load(plan.function));
  };
  if (const std::vector<Call> parts = realign(call); !parts.empty()) {
    std::vector<PreparedLaunch> launches;
    for (const Call& part : parts) launches.push_back(prepare(cache.choose(part.problem), part));
    for (const PreparedLaunch& launch : launches) launch.run(stream);
    return;
  }
  const PreparedLaunch launch = prepare(plan, call);
  cache.launches.offer(key, call, launch);
  clear_amax(call, stream);
  launch.run(stream);
}

}  // namespace
}  // namespace fp8::gemm

using namespace fp8;
using namespace fp8::gemm;

fp8_status fp8_gemm(fp8_context* context, const fp8_gemm_args* args, void* stream) {
  return guard("fp8_gemm", [&] { run(context, read_request(args, {}), cudaStream_t(stream)); });
}

fp8_status fp8_gated_gemm(fp8_context* context, const fp8_gemm_args* args, const fp8_gate* gate,
                          void* stream) {
  return guard("fp8_gated_gemm",
               [&] { run(context, read_gated_request(args, gate), cudaStream_t(stream)); });
}

fp8_status fp8_gemm_check_groups(fp8_context* context, const fp8_gemm_args* args,
                                 void* raw_stream) {
  return guard("fp8_gemm_check_groups", [&] {
    const auto stream = static_cast<cudaStream_t>(raw_stream);
    Request request = read_request(args, {});
    // The `out` of a gated GEMM has half the columns. The groups do not depend on any.
    if (fp8_gemm_args& gated = request.args; gated.b.rows / 2 == gated.out.cols) {
      gated.b.rows = gated.out.cols = 0;
      gated.b_scales.rows = gated.b_scales.block_rows == FP8_WHOLE_AXIS;
      gated.bias = {};
    }
    const Call call = check_call(request, Engine::kReference);
    require(call.problem.grouped, "`args` has no `batch` with `offsets` or `counts`");
    const DeviceScope scope = enter(context, call, stream);
    refuse_capture(stream);
    std::vector<int32_t> ends(call.batch.count);
    if (ends.empty()) return;
    check_cuda(cudaMemcpyAsync(ends.data(), Batch::of(call.args, call.batch).ends, call.ends.span(),
                               cudaMemcpyDefault, stream),
               "read the groups");
    check_cuda(cudaStreamSynchronize(stream), "read the groups");
    check_ends(call, ends);
  });
}

fp8_status fp8_gemm_reference(fp8_context* context, const fp8_gemm_args* args, void* stream) {
  return guard("fp8_gemm_reference", [&] {
    const Call call = check_call(read_request(args, {}), Engine::kReference);
    const DeviceScope scope = enter(context, call, cudaStream_t(stream));
    run_reference(call, cudaStream_t(stream));
  });
}

fp8_status fp8_sparse_gemm(fp8_context* context, const fp8_gemm_args* args, size_t packed_bytes,
                           void* stream) {
  return guard("fp8_sparse_gemm",
               [&] { run(context, read_request(args, packed_bytes), cudaStream_t(stream)); });
}

fp8_status fp8_gemm_workspace_size(const fp8_gemm_problem* problem, size_t* bytes) {
  return guard("fp8_gemm_workspace_size", [&] {
    check_problem(problem);
    require(bytes != nullptr, "`bytes` is a null pointer");
    // Split-K reduces its accumulators in shared memory: that of a cluster, or of one block.
    *bytes = 0;
  });
}

fp8_status fp8_gemm_list_plans(const fp8_device_info* device, const fp8_gemm_problem* problem,
                               const fp8_gemm_plan** plans, size_t capacity, size_t* count) {
  return guard("fp8_gemm_list_plans", [&] {
    require(plans != nullptr || capacity == 0, "`plans` is a null pointer");
    require(count != nullptr, "`count` is a null pointer");
    const fp8_device_info info = check_device(device);
    const Plans ranked = rank_plans(list_plans(info), check_problem(problem), info);
    std::copy_n(ranked.begin(), std::min(capacity, ranked.size()), plans);
    *count = ranked.size();
  });
}

const char* fp8_gemm_plan_name(const fp8_gemm_plan* plan) { return plan ? plan->name.c_str() : ""; }

fp8_status fp8_gemm_find_plan(const char* name, const fp8_gemm_plan** plan) {
  return guard("fp8_gemm_find_plan", [&] {
    require(name != nullptr, "`name` is a null pointer");
    require(plan != nullptr, "`plan` is a null pointer");
    for (const int architecture : {kHopper, kAda, kAmpere}) {
      for (const fp8_gemm_plan* candidate : list_plans(architecture)) {
        if (candidate->name != name) continue;
        *plan = candidate;
        return;
      }
    }
    fail(FP8_ERROR_INVALID_ARGUMENT, "this version of the library has no plan named `", name, "`");
  });
}

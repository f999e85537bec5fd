#include "gemm/cache.h"

#include <iterator>

#include "common/driver.h"
#include "gemm/reference.h"

namespace fp8::gemm {
namespace {

// About 8 MB. Past it, the cache starts again.
constexpr size_t kMaxChoices = 65536;

// The architecture of each GPU that this process has opened, by its name. It is leaked, as plans
// are.
std::mutex opened_mutex;
auto& opened_gpus = *new std::map<std::string, int>;

// A cluster must fit in one GPC, and the number of SMs in each GPC differs from chip to chip.
int count_resident_clusters(const void* kernel, unsigned blocks, const fp8_device_info& device) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kWarpSize), size_t(device.shared_memory_bytes),
                                  nullptr,      &cluster,        1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config),
             "count the clusters that fit the GPU");
  return count;
}

}  // namespace

Cache::Cache(const fp8_context& context)
    : plans(list_plans(context.architecture)), device_(context.info) {
  for (const fp8_gemm_plan* plan : plans) loaded_[plan->function] = nullptr;
}

const fp8_gemm_plan& Cache::choose(const Problem& problem) {
  const Key key{problem.m,
                problem.n,
                problem.k,
                problem.a_dtype,
                problem.b_dtype,
                problem.out_dtype,
                problem.accumulation,
                problem.flags,
                problem.sm_limit,
                problem.sparse,
                problem.scaling,
                problem.batches,
                problem.grouped};
  std::unique_lock lock(mutex_);
  if (const auto found = choices_.find(key); found != choices_.end()) return *found->second;
  lock.unlock();
  const fp8_gemm_plan* plan = rank_plans(plans, problem, device_).front();
  lock.lock();
  if (choices_.size() == kMaxChoices) choices_.clear();
  choices_.emplace(key, plan);
  return *plan;
}

CUfunction Cache::load(const void* kernel) {
  std::atomic<CUfunction>& loaded = loaded_.at(kernel);
  if (const CUfunction function = loaded.load()) return function;
  const CUfunction function = load_kernel(kernel);
  const auto set = [&](CUfunction_attribute attribute, int value) {
    check_driver(driver().set_function_attribute(function, attribute, value), "load a kernel");
  };
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(device_.shared_memory_bytes));
  // Two blocks can share an SM only if it gives all the memory that it can to shared memory.
  set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  return loaded = function;
}

void Cache::load_kernels() {
  load_reference_kernel();
  for (const auto& entry : loaded_) load(entry.first);
}

const Plans& list_plans(const fp8_device_info& device) {
  const std::lock_guard lock(opened_mutex);
  const auto found = opened_gpus.find({device.name, strnlen(device.name, sizeof device.name)});
  return list_plans(found == opened_gpus.end() ? kHopper : found->second);
}

void attach_cache(fp8_context& context) {
  fp8_device_info& device = context.info;
  context.gemm_cache = std::make_shared<Cache>(context);
  {
    const std::lock_guard lock(opened_mutex);
    opened_gpus[device.name] = context.architecture;
  }
  if (context.architecture != kHopper) {
    device.resident_clusters[0] = device.sm_count;
    return;
  }
  const void* kernel = context.gemm_cache->plans.front()->function;
  context.gemm_cache->load(kernel);
  for (unsigned i = 0; i < std::size(device.resident_clusters); ++i) {
    device.resident_clusters[i] = count_resident_clusters(kernel, i + 1, device);
  }
}

}  // namespace fp8::gemm

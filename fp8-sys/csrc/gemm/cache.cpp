#include "gemm/cache.h"

#include <iterator>

#include "common/launch.h"
#include "gemm/launcher.h"
#include "gemm/planner/planner.h"

namespace fp8::gemm {
namespace {

// About 8 MB. Past it, the cache starts again.
constexpr size_t kMaxChoices = 65536;

// An SM's group of neighbours limits clusters, and the groups differ from chip to chip.
int count_resident_clusters(const Kernel& kernel, unsigned blocks, const fp8_device_info& device) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks),
                                  dim3(kernel.shape.threads()),
                                  size_t(device.shared_memory_bytes),
                                  nullptr,
                                  &cluster,
                                  1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel.function, &config),
             "count the clusters that fit the GPU");
  return count;
}

}  // namespace

const Plan& Cache::choose(const Problem& problem) {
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
  const Plan* plan = rank_plans(problem, device_).front();
  lock.lock();
  if (choices_.size() == kMaxChoices) choices_.clear();
  choices_.emplace(key, plan);
  return *plan;
}

CUfunction Cache::load(const Kernel& kernel) {
  std::atomic<CUfunction>& loaded = loaded_[&kernel - all_kernels().data()];
  if (const CUfunction function = loaded.load()) return function;
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    check_cuda(cudaFuncSetAttribute(kernel.function, attribute, value), "load a kernel");
  };
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, int(device_.shared_memory_bytes));
  // A slim block leaves room for the next kernel's only if the SM is set up for both.
  set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  return loaded = load_kernel(kernel.function);
}

void Cache::load_kernels() {
  load_reference_kernel();
  // Only a Hopper has clusters counted, and only there can the other kernels be loaded.
  if (device_.resident_clusters[0] == 0) return;
  for (const Kernel& kernel : all_kernels()) load(kernel);
}

void attach_cache(fp8_context& context) {
  fp8_device_info& device = context.info;
  context.gemm_cache = std::make_shared<Cache>(device);
  if (!context.is_hopper) return;
  const Kernel& kernel = all_kernels().front();
  context.gemm_cache->load(kernel);
  for (unsigned i = 0; i < std::size(device.resident_clusters); ++i) {
    device.resident_clusters[i] = count_resident_clusters(kernel, i + 1, device);
  }
}

}  // namespace fp8::gemm

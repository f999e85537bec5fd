// What a context remembers between GEMMs, so that a call costs little more than its launch.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "common/context.h"
#include "gemm/launch_cache.h"
#include "gemm/plan.h"

namespace fp8::gemm {

class Cache {
 public:
  explicit Cache(const fp8_context& context);

  // The planner's choice.
  const fp8_gemm_plan& choose(const Problem& problem);

  // Makes a kernel ready to launch on the current device, which must be the context's.
  CUfunction load(const void* kernel);
  void load_kernels();

  // The plans that this GPU can run.
  const Plans& plans;
  LaunchCache launches;

 private:
  using Key = std::array<int64_t, 13>;

  const fp8_device_info& device_;
  // Its keys never change, so it needs no lock.
  std::unordered_map<const void*, std::atomic<CUfunction>> loaded_;
  std::mutex mutex_;
  std::map<Key, const fp8_gemm_plan*> choices_;
};

// The plans of the GPU that a context described so. Any other description is taken for a Hopper's.
// The struct itself cannot name the architecture, since Rust programs build it field by field.
const Plans& list_plans(const fp8_device_info& device);

// Gives a new context its cache, and fills in `info.resident_clusters`.
void attach_cache(fp8_context& context);

}  // namespace fp8::gemm

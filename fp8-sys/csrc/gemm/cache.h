// What a context remembers between GEMMs, so that a call costs little more than its launch.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "common/context.h"
#include "gemm/memo.h"

namespace fp8::gemm {

class Cache {
 public:
  explicit Cache(const fp8_device_info& device) : device_(device), loaded_(all_kernels().size()) {}

  // The planner's choice.
  const Plan& choose(const Problem& problem);

  // Makes a kernel ready to launch on the current device, which must be the context's.
  CUfunction load(const Kernel& kernel);
  void load_kernels();

  Memo memo;

 private:
  using Key = std::array<int64_t, 13>;

  const fp8_device_info& device_;
  std::vector<std::atomic<CUfunction>> loaded_;
  std::mutex mutex_;
  std::map<Key, const Plan*> choices_;
};

// Gives a new context its cache, and fills in `info.resident_clusters`.
void attach_cache(fp8_context& context);

}  // namespace fp8::gemm

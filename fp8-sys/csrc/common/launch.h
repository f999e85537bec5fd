// Kernel launches, with clusters and programmatic dependent launch (PDL).
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <optional>

#include "common/error.h"

namespace fp8 {

struct Launch {
  dim3 grid;
  dim3 block;
  cudaStream_t stream = nullptr;
  size_t shared_bytes = 0;
  // Blocks in a cluster, along x.
  unsigned cluster = 1;
  // If set, the kernel must call wait_for_previous_kernel() before it touches global memory.
  bool pdl = true;
};

// Loads a kernel on the current device, unless it is there already.
CUfunction load_kernel(const void* kernel);

template <class Params>
CUfunction load_kernel(void (*kernel)(Params)) {
  return load_kernel(reinterpret_cast<const void*>(kernel));
}

// Launches a kernel that takes one argument, the struct at `params`. The driver does that in less
// time than the runtime.
void launch_kernel(CUfunction function, const Launch& launch, const void* params);

template <class Params>
void launch_kernel(void (*kernel)(Params), const Launch& launch, const Params& params) {
  launch_kernel(load_kernel(kernel), launch, &params);
}

// A launch that lacks only its stream. It holds a copy of the kernel's parameters.
class PreparedLaunch {
 public:
  // If there is a `counter`, each run sets it by `assign_counter`.
  template <class Params>
  PreparedLaunch(CUfunction function, const Launch& launch, const Params& params,
                 uint32_t Params::* counter = nullptr)
      : function_(function), launch_(launch) {
    static_assert(sizeof params <= sizeof params_);
    std::memcpy(params_, &params, sizeof params);
    if (counter) {
      counter_offset_ = reinterpret_cast<const char*>(&(params.*counter)) -
                        reinterpret_cast<const char*>(&params);
    }
  }

  void run(cudaStream_t stream) const;

 private:
  CUfunction function_;
  Launch launch_;
  std::optional<size_t> counter_offset_;
  alignas(CUtensorMap) unsigned char params_[1408];
};

// Each family of kernels loads all of its own, on the current device.
namespace quantize {
void load_kernels();
}
namespace sparse {
void load_kernels();
}

}  // namespace fp8

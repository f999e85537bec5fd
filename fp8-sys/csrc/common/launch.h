// Kernel launches that may overlap the end of the kernel before them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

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
  bool overlap = true;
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

// Each family of kernels loads all of its own, on the current device.
namespace quantize {
void load_kernels();
}
namespace sparse {
void load_kernels();
}

}  // namespace fp8

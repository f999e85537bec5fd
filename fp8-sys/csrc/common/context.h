// The state that the library keeps for one GPU, and the way into it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <initializer_list>
#include <memory>

#include "common/architectures.h"
#include "common/checks.h"

namespace fp8::gemm {
class Cache;
}

struct fp8_context {
  int32_t ordinal = 0;
  bool trusts_pointers = false;
  // The GPU's own, and that of the code which it runs. Under FP8_EMULATE_ARCH, that value twice.
  int compute_capability = 0, architecture = 0;
  bool emulates = false;
  fp8_device_info info{};
  // The device's primary context, retained for as long as this lives.
  std::shared_ptr<CUctx_st> cuda;
  std::shared_ptr<fp8::gemm::Cache> gemm_cache;
};

namespace fp8 {

bool is_capturing(cudaStream_t stream);

// An op that synchronizes calls this first.
void refuse_capture(cudaStream_t stream);

// Makes a context's GPU current on this thread until the end of the scope.
//
// An op enters it after its other checks, so that those need no GPU.
class DeviceScope {
 public:
  explicit DeviceScope(const fp8_context* context);
  // Also checks that the GPU can reach every region: a bad access would poison the CUDA context.
  DeviceScope(const fp8_context* context, cudaStream_t stream,
              std::initializer_list<Region> regions);
  ~DeviceScope();

  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

// The code that runs on the GPU of this thread's latest scope.
struct CurrentCode {
  int architecture;
  bool emulated;
};
CurrentCode current_code();

}  // namespace fp8

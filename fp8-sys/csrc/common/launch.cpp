#include "common/launch.h"

#include "common/context.h"
#include "common/counters.h"
#include "common/driver.h"

namespace fp8 {

CUfunction load_kernel(const void* kernel) {
  if (const CurrentCode code = current_code(); code.emulated)
    return load_emulated_kernel(kernel, code.architecture);
  CUfunction function = nullptr;
  check_cuda(cudaGetFuncBySymbol(&function, kernel), "load a kernel");
  return function;
}

void launch_kernel(CUfunction function, const Launch& launch, const void* params) {
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  // The code for Ampere and Ada cannot wait for the previous kernel, and Blackwell is untested.
  if (launch.pdl && current_code().architecture == kHopper) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {launch.cluster, 1, 1};
  }
  const dim3 grid = launch.grid, block = launch.block;
  const CUlaunchConfig config{
      grid.x,        grid.y,     grid.z, block.x, block.y, block.z, unsigned(launch.shared_bytes),
      launch.stream, attributes, count};
  void* arguments[] = {const_cast<void*>(params)};
  check_driver(driver().launch_kernel(&config, function, arguments, nullptr), "launch the kernel");
}

void PreparedLaunch::run(cudaStream_t stream) const {
  Launch launch = launch_;
  launch.stream = stream;
  if (!counter_offset_) return launch_kernel(function_, launch, params_);
  PreparedLaunch copy = *this;
  const uint32_t counter = assign_counter(stream);
  std::memcpy(copy.params_ + *counter_offset_, &counter, sizeof counter);
  launch_kernel(function_, launch, copy.params_);
}

}  // namespace fp8

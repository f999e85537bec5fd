#include "common/launch.h"

namespace fp8 {

void launch_kernel(const void* kernel, const Launch& launch, const void* params) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (launch.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {launch.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{launch.grid,   launch.block, launch.shared_bytes,
                                  launch.stream, attributes,   count};
  void* arguments[] = {const_cast<void*>(params)};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launch the kernel");
}

void load_kernel(const void* kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
}

}  // namespace fp8

// Launches of checked, non-empty GEMMs on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "common/launch.h"
#include "gemm/arguments.h"
#include "gemm/params.h"

namespace fp8::gemm {

// A launch that lacks only its stream.
struct PreparedLaunch {
  Params params;
  CUfunction function;
  Launch launch;

  void run(cudaStream_t stream) const {
    Launch on_stream = launch;
    on_stream.stream = stream;
    launch_kernel(function, on_stream, &params);
  }
};

// K is not zero, and `function` is the plan's kernel.
PreparedLaunch prepare_launch(const Call& call, const Plan& plan, const Tiling& tiling,
                              CUfunction function);

void launch_reference(const Call& call, cudaStream_t stream);
void load_reference_kernel();

// The parts of the arguments, as both kernels take them.
Operand make_a(const Call& call);
Operand make_b(const Call& call);
Batch make_batch(const Call& call);
Output make_output(const Call& call);

}  // namespace fp8::gemm

// Launches of checked, non-empty GEMMs on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/params.h"
#include "gemm/planner/plan.h"

namespace fp8::gemm {

// K is not zero, and `function` is the plan's kernel.
void launch(const fp8_gemm_args& args, const Plan& plan, const Tiling& tiling, CUfunction function,
            cudaStream_t stream);

void launch_reference(const fp8_gemm_args& args, cudaStream_t stream);
void load_reference_kernel();

// The parts of the arguments, as both kernels take them.
Operand make_operand(const fp8_matrix& matrix, const fp8_scales& scales);
Output make_output(const fp8_gemm_args& args);

}  // namespace fp8::gemm

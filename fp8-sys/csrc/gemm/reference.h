// The reference GEMM, which runs on any GPU.
#pragma once

#include "gemm/arguments.h"

namespace fp8::gemm {

// The call's output is not empty.
void launch_reference(const Call& call, cudaStream_t stream);
void load_reference_kernel();

}  // namespace fp8::gemm

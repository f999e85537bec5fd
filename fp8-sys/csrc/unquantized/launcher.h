// The GEMM of operands that are not quantized.
#pragma once

#include <cuda_runtime_api.h>

#include "fp8.h"

namespace fp8::unquantized {

// The arguments have been checked, and `out` is not empty.
void launch(const fp8_gemm_args& args, cudaStream_t stream);

void load_kernels();

}  // namespace fp8::unquantized

// Checks and launches fp8_quantize_grouped().
#pragma once

#include "common/context.h"

namespace fp8::quantize {

// For values of this shape. It fails if they are too large for the kernels.
size_t grouped_workspace_bytes(Shape values, int64_t count);

void quantize_grouped(fp8_context* context, const fp8_quantize_grouped_args& args,
                      cudaStream_t stream);

}  // namespace fp8::quantize

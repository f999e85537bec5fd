// The row kernels (row_kernel.cuh) for f32 input.
#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {

template Kernel<RowParams> register_row_kernel<FP8_DTYPE_F32>(fp8_producer, Storage);

}  // namespace fp8::quantize

// The row kernels (row_kernel.cuh) for bf16 input.
#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {

template Kernel<RowParams> register_row_kernel<FP8_DTYPE_BF16>(fp8_producer, Storage);

}  // namespace fp8::quantize

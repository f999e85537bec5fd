#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {

template Kernel<RowParams> held_row_kernel<FP8_DTYPE_BF16>(fp8_producer, Holding);

}  // namespace fp8::quantize

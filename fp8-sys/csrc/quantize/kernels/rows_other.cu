// The row kernels for FP8 input (requantize and dequantize), and the general, streamed one. Threads
// map to data as in row_kernel.cuh.
#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {
namespace {

using ManyChunksOfCodes = RegisterRow<kAnyFp8, FP8_PRODUCER_NONE, many_chunks(kAnyFp8)>;
using OneChunkOfCodes = RegisterRow<kAnyFp8, FP8_PRODUCER_NONE, 1>;

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    dequantize_rows(const __grid_constant__ RowParams params) {
  for_each_slice<Row>(params, [&](Slice slice) {
    Row row(params, slice);
    row.combine();
    store_values(row, params.target.codes);
  });
}

}  // namespace

template Kernel<RowParams> register_row_kernel<kAnyFp8>(fp8_producer, Storage);

Kernel<RowParams> streamed_row_kernel() { return quantize_rows<StreamedRow>; }

Kernel<RowParams> dequantize_kernel(Storage storage) {
  if (storage == Storage::kStreamed) return dequantize_rows<StreamedRow>;
  if (storage == Storage::kOneChunk) return dequantize_rows<OneChunkOfCodes>;
  return dequantize_rows<ManyChunksOfCodes>;
}

}  // namespace fp8::quantize

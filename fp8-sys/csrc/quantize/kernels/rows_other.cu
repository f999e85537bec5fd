// The row kernels that read codes, and the general one.
#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {
namespace {

using HeldCodes = HeldRow<kAnyFp8, FP8_PRODUCER_NONE, many_chunks(kAnyFp8)>;
using OneChunkOfCodes = HeldRow<kAnyFp8, FP8_PRODUCER_NONE, 1>;

// Here the target's `codes` are the f32, f16 or bf16 output.
template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    dequantize_rows(const __grid_constant__ RowParams params) {
  const fp8_matrix& out = params.target.codes;
  for_each_share<Row>(params, [&](Share share) {
    Row row(params, share);
    row.combine();
    row.for_each([&](auto& batch) {
      with_wide_access<typename Row::Access>(out, [&](auto access) {
        batch.for_each([&](const Chunk& chunk, Place place) { access.store(out, place, chunk); });
      });
    });
  });
}

}  // namespace

template Kernel<RowParams> held_row_kernel<kAnyFp8>(fp8_producer, Holding);

Kernel<RowParams> streamed_row_kernel() { return quantize_rows<StreamedRow>; }

Kernel<RowParams> dequantize_kernel(Holding holding) {
  if (holding == Holding::kStreamed) return dequantize_rows<StreamedRow>;
  if (holding == Holding::kOneChunk) return dequantize_rows<OneChunkOfCodes>;
  return dequantize_rows<HeldCodes>;
}

}  // namespace fp8::quantize

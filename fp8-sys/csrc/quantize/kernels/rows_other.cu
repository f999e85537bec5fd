// The row kernels that read codes, and the general one.
#include "quantize/kernels/row_kernel.cuh"

namespace fp8::quantize {
namespace {

using HeldCodes = HeldRow<kAnyFp8, FP8_PRODUCER_NONE, many_chunks(kAnyFp8)>;
using OneChunkOfCodes = HeldRow<kAnyFp8, FP8_PRODUCER_NONE, 1>;

template <class Row, class Visit>
FP8_DEVICE void for_each_decoded_batch(const RowParams& params, Visit visit) {
  for_each_share<Row>(params, [&](Share share) {
    Row row(params, share);
    row.combine();
    row.for_each(visit);
  });
}

// Here the target's `codes` are the f32, f16 or bf16 output.
template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    dequantize_rows(const __grid_constant__ RowParams params) {
  const fp8_matrix& out = params.target.codes;
  for_each_decoded_batch<Row>(params, [&](auto& batch) {
    with_wide_access<typename Row::Access>(out, [&](auto access) {
      batch.for_each([&](const Chunk& chunk, Place place) { access.store(out, place, chunk); });
    });
  });
}

__global__ void clear_counts(const __grid_constant__ CountParams params) {
  wait_then_release();
  params.counts[threadIdx.x] = 0;
}

// The grid is large enough that a block's counts fit in 32 bits.
template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    count_codes(const __grid_constant__ CountParams params) {
  __shared__ uint32_t totals[2];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < 2) totals[thread] = 0;
  __syncthreads();

  const float largest = largest_of(params.rows.source.in.dtype);
  uint32_t counts[2] = {};
  const auto tally = [&](const Chunk& chunk, Place place) {
    if (!place.count) return;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      counts[0] += holds<typename Row::Access>(place, i) && chunk[i] == 0;
      counts[1] += fabsf(chunk[i]) == largest;
    }
  };
  for_each_decoded_batch<Row>(params.rows, [&](auto& batch) { batch.for_each(tally); });

  FP8_UNROLL for (int i = 0; i < 2; ++i) {
    const uint32_t count = __reduce_add_sync(kAllLanes, counts[i]);
    if (thread % kWarpSize == 0) atomicAdd(&totals[i], count);
  }
  __syncthreads();
  if (thread < 2 && totals[thread]) atomicAdd(&params.counts[thread], totals[thread]);
}

}  // namespace

template Kernel<RowParams> held_row_kernel<kAnyFp8>(fp8_producer, Holding);

Kernel<RowParams> streamed_row_kernel() { return quantize_rows<StreamedRow>; }

Kernel<RowParams> dequantize_kernel(Holding holding) {
  if (holding == Holding::kStreamed) return dequantize_rows<StreamedRow>;
  if (holding == Holding::kOneChunk) return dequantize_rows<OneChunkOfCodes>;
  return dequantize_rows<HeldCodes>;
}

Kernel<CountParams> count_kernel(Holding holding) {
  if (holding == Holding::kStreamed) return count_codes<StreamedRow>;
  if (holding == Holding::kOneChunk) return count_codes<OneChunkOfCodes>;
  return count_codes<HeldCodes>;
}

Kernel<CountParams> clear_counts_kernel() { return clear_counts; }

}  // namespace fp8::quantize

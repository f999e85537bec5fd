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

__global__ void clear_counts(const __grid_constant__ CountParams params) {
  wait_then_release();
  params.counts[threadIdx.x] = 0;
}

// How many of four codes have a bit of `mask` set.
FP8_DEVICE int count_nonzero(uint32_t codes, uint32_t mask) {
  constexpr uint32_t kSigns = 0x80808080;
  return __popc((((codes & ~kSigns) + ~kSigns) | (codes & mask)) & kSigns);
}

// Compares the codes as bytes, four at a time, and takes any alignment. The grid is large enough
// that a block's counts fit in 32 bits.
__global__ void __launch_bounds__(kMaxThreads, 1)
    count_codes(const __grid_constant__ CountParams params) {
  __shared__ uint32_t totals[2];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < 2) totals[thread] = 0;
  __syncthreads();
  wait_then_release();

  const fp8_matrix& in = params.rows.source.in;
  // In the FNUZ formats, 0x80 is NaN rather than -0.
  const uint32_t zero_mask = is_fnuz(in.dtype) ? 0xFFFFFFFF : 0x7F7F7F7F;
  const uint32_t largest = encode_by_bits(largest_of(in.dtype), in.dtype, true) * 0x01010101;
  uint32_t counts[2] = {};
  for_each_share<HeldCodes>(params.rows, [&](Share share) {
    const Batch<General, HeldCodes::kChunks> batch(share.row, share.col, share.remaining);
    Vector<kAnyFp8>::Raw raws[HeldCodes::kChunks];
    FP8_UNROLL for (int c = 0; c < HeldCodes::kChunks; ++c) raws[c] =
        General::gather<kAnyFp8>(in, batch.place(c));
    FP8_UNROLL for (int c = 0; c < HeldCodes::kChunks; ++c) {
      counts[0] += batch.place(c).count;
      FP8_UNROLL for (const uint32_t codes : raws[c].words) {
        counts[0] -= count_nonzero(codes, zero_mask);
        counts[1] += 4 - count_nonzero(codes ^ largest, 0x7F7F7F7F);
      }
    }
  });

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

Kernel<CountParams> count_kernel() { return count_codes; }

Kernel<CountParams> clear_counts_kernel() { return clear_counts; }

}  // namespace fp8::quantize

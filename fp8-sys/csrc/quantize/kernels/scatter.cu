// The scatter kernel: quantizes each row once, and stores its codes and scales in several rows of
// the output. Threads map to data as in row_kernel.cuh.
#include "quantize/kernels/rows.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {
namespace {

// `destinations` are the indices of the fragment's row.
template <class Access, int kChunks>
FP8_DEVICE void scatter_frag(Fragment<Access, kChunks>& frag, float row_multiplier,
                             const ScatterParams& params, const int32_t* destinations) {
  const Target& target = params.rows.target;
  const bool per_block = target.blocks.cols == k128;
  const float multiplier =
      per_block ? multiplier_for(block_amax(frag), target.rule) : row_multiplier;
  Codes codes[kChunks];
  Access::with_encoder(target, [&](auto encode) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      const float factor = __shfl_sync(kFullMask, multiplier, c, kChunksPer128);
      FP8_UNROLL for (float& value : frag.chunks[c].values) value *= factor;
      codes[c] = encode(frag.chunks[c]);
    }
  });
  if (frag.row >= params.rows.source.in.rows) return;

  const int lane = threadIdx.x % kChunksPer128;
  const bool owns = per_block ? frag.owns_block(lane) : frag.col == 0;
  float* scales = target.scales + (per_block ? (frag.col >> k128) + lane : 0);
  const float scale = __frcp_rn(multiplier);
  for (int64_t copy = 0; copy < params.indices_per_row; ++copy) {
    const int64_t row = destinations[copy];
    if (row < 0 || row >= target.codes.rows) continue;
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      const Coord coord = frag.coord(c);
      Access::store_codes(target.codes, {row, coord.col, coord.count}, codes[c]);
    }
    if (owns) scales[row * target.blocks.row_stride] = scale;
  }
}

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    scatter_rows(const __grid_constant__ ScatterParams params) {
  const Target& target = params.rows.target;
  for_each_slice<Row>(params.rows, [&](Slice slice) {
    Row row(params.rows, slice);
    const int32_t* destinations = params.indices + slice.row * params.indices_per_row;
    prefetch_to_l1_if(row.is_inside(), destinations);
    row.combine();
    float multiplier = 0;
    if (target.blocks.cols == kWhole) {
      multiplier = multiplier_for(row_reduce_amax(thread_amax(row)), target.rule);
    }
    row.for_each([&](auto& frag) { scatter_frag(frag, multiplier, params, destinations); });
  });
}

template <fp8_dtype kDtype>
Kernel<ScatterParams> scatter_kernel_for(Storage storage) {
  return storage == Storage::kOneChunk
             ? scatter_rows<RegisterRow<kDtype, FP8_PRODUCER_NONE, 1>>
             : scatter_rows<RegisterRow<kDtype, FP8_PRODUCER_NONE, many_chunks(kDtype)>>;
}

}  // namespace

Kernel<ScatterParams> scatter_kernel(fp8_dtype dtype, Storage storage) {
  if (storage == Storage::kStreamed) return scatter_rows<StreamedRow>;
  if (dtype == FP8_DTYPE_BF16) return scatter_kernel_for<FP8_DTYPE_BF16>(storage);
  if (dtype == FP8_DTYPE_F16) return scatter_kernel_for<FP8_DTYPE_F16>(storage);
  return scatter_kernel_for<FP8_DTYPE_F32>(storage);
}

}  // namespace fp8::quantize

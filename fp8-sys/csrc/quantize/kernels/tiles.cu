// The tile kernel: quantization with columnwise scales (per column, 128×1 or 128×128), and the
// fused cast and transpose. It writes one target or two from a single read of the input.
//
// A block of 16 × 16 threads keeps a 128 × 128 tile in registers, with 8 rows × 8 columns in each
// thread, or a short tile of 32 × 128, with 2 × 8 in each. It reduces the tile's amaxes through
// shared memory, and each thread computes the factor of one row or column for one target. Then
// every thread casts its own values. Transposed codes pass through shared memory.

#include "quantize/kernels/tile_cast.cuh"

namespace fp8::quantize {
namespace {

FP8_DEVICE Channel find_channel(const Target& target, const fp8_matrix& in, Corner corner) {
  const int number = threadIdx.x % kTileSize;
  const int64_t row = corner.top + (by_column(target) ? 0 : number);
  const int64_t col = corner.left + (by_column(target) ? number : 0);
  // A short tile covers all the matrix's rows, so a channel below it is outside the matrix too.
  const bool inside = row < in.rows && col < in.cols;
  return {number, target.blocks.index(row, col), inside,
          inside && target.blocks.starts_at(row, col)};
}

FP8_DEVICE Corner corner_of(const TileParams& params, uint32_t work_id) {
  const uint32_t tile = params.reversed ? params.tiles - 1 - work_id : work_id;
  const int64_t major = tile / params.raster_length, minor = tile % params.raster_length;
  return params.raster_down ? Corner{minor * kTileSize, major * kTileSize}
                            : Corner{major * kTileSize, minor * kTileSize};
}

template <class Access, int kRows>
FP8_DEVICE void quantize_tile(const TileParams& params, uint32_t work_id, BlockAmax total) {
  __shared__ TileAmaxes amaxes;
  __shared__ __align__(16) float factors[2][kTileSize];

  const Corner corner = corner_of(params, work_id);
  Tile<Access, kRows> tile(params.source, corner);
  const Target& own = params.targets[threadIdx.x / kTileSize];
  const Channel channel = find_channel(own, params.source.in, corner);
  if (work_id < params.first_wave_blocks) tile.prefetch();
  pdl_wait_and_release();
  tile.fetch();
  // A partial write to a sector that misses L2 stalls other traffic, so prefetch the sector first.
  prefetch_if(channel.owns_block && has_scattered_scales(own), own.scales + channel.index);
  float basis = own.partials > 1 && !own.blocks.is_tensor()
                    ? reduce_partials(own.given + channel.index, own.partial_stride, 0, 1,
                                      channel.inside ? own.partials : 0)
                    : read_given(own, channel.index, channel.inside);
  if (params.tiles_ahead && work_id + params.tiles_ahead < params.tiles) {
    Tile<Access, kRows>(params.source, corner_of(params, work_id + params.tiles_ahead)).prefetch();
  }

  if (params.block_amaxes || params.targets[0].is_dynamic() || params.targets[1].is_dynamic()) {
    total.add(reduce_dynamic(tile, params.targets, amaxes));
  }
  if (own.is_dynamic() && channel.inside) basis = amaxes.of_channel(own, channel.number);
  factors[threadIdx.x / kTileSize][channel.number] =
      finalize_scale(own, basis, channel.index, channel.owns_block);
  __syncthreads();

  cast_tile(tile, params.targets, factors, [&](const Codes(&codes)[kRows]) {
    store_transposed(codes, params.targets[1].codes, corner);
  });
}

template <class Access, int kRows, int kBlocksPerSm>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm)
    quantize_tiles(const __grid_constant__ TileParams params) {
  const BlockAmax total(params.block_amaxes);
  for (uint32_t work_id = blockIdx.x;; work_id += gridDim.x) {
    quantize_tile<Access, kRows>(params, work_id, total);
    if (work_id + gridDim.x >= params.tiles) break;
    __syncthreads();
  }
  total.report();
}

template <fp8_dtype kDtype>
Kernel<TileParams> vector_tile_kernel_for(bool is_short) {
  constexpr int kBlocksPerSm = size_of(kDtype) == 2 ? 3 : 2;
  return is_short ? quantize_tiles<VectorAccess<kDtype>, kShortRows, kBlocksPerSm>
                  : quantize_tiles<VectorAccess<kDtype>, kTallRows, kBlocksPerSm>;
}

}  // namespace

Kernel<TileParams> vector_tile_kernel(fp8_dtype dtype, bool is_short) {
  if (dtype == FP8_DTYPE_BF16) return vector_tile_kernel_for<FP8_DTYPE_BF16>(is_short);
  if (dtype == FP8_DTYPE_F16) return vector_tile_kernel_for<FP8_DTYPE_F16>(is_short);
  if (dtype == FP8_DTYPE_F32) return vector_tile_kernel_for<FP8_DTYPE_F32>(is_short);
  return vector_tile_kernel_for<kAnyFp8>(is_short);
}

Kernel<TileParams> general_tile_kernel() { return quantize_tiles<GeneralAccess, kTallRows, 1>; }

}  // namespace fp8::quantize

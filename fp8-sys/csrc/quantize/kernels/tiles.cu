// The tile kernel: quantization with columnwise scales (per column, 128×1 or 128×128), and the
// fused cast and transpose. It writes one target or two from a single read of the input.
//
// A block of 16 × 16 threads keeps a 128 × 128 tile in registers, with 8 rows × 8 columns in each
// thread, or a short tile of 32 × 128, with 2 × 8 in each. It reduces the tile's amaxes through
// shared memory, and each thread computes the factor of one row or column for one target. Then
// every thread casts its own values. Transposed codes pass through shared memory.

#include "quantize/kernels/scaling.cuh"
#include "quantize/kernels/tile.cuh"

namespace fp8::quantize {
namespace {

constexpr int kTileWarps = kTileThreads / kWarpSize;

// Within a tile, a target's factors vary along one axis at most. Its channels are the tile's
// columns if each has its own factor, and otherwise the tile's rows.
FP8_DEVICE bool by_column(const Target& target) { return target.blocks.cols == kOne; }
FP8_DEVICE bool by_row(const Target& target) { return target.blocks.rows == kOne; }

// Whether the scales of adjacent channels are strided in memory, as those of 1×128 blocks are.
FP8_DEVICE bool has_scattered_scales(const Target& target) {
  const ScaleBlocks& blocks = target.blocks;
  return target.scales && (by_column(target) ? blocks.col_stride : blocks.row_stride) > 1;
}

struct alignas(16) TileAmaxes {
  float columns[kTileWarps][kTileSize];
  float rows[kTileSize];
  float warps[kTileWarps];

  FP8_DEVICE float of_channel(const Target& target, int channel) const {
    if (by_row(target)) return rows[channel];
    float amax = 0;
    FP8_UNROLL for (int warp = 0; warp < kTileWarps; ++warp) {
      amax = abs_max(amax, by_column(target) ? columns[warp][channel] : warps[warp]);
    }
    return amax;
  }
};

// Fills in the amaxes that dynamic targets need, and returns the amax of this warp's values.
template <class Access, int kRows>
FP8_DEVICE float reduce(Tile<Access, kRows>& tile, const TileParams& params, TileAmaxes& amaxes) {
  bool needs_rows = false, needs_columns = false;
  for (const Target& target : params.targets) {
    needs_rows |= target.is_dynamic() && by_row(target);
    needs_columns |= target.is_dynamic() && by_column(target);
  }

  if (needs_rows) {
    float rows[kRows];
    FP8_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = tile.row_amax(r);
    const float amax = half_warp_amax(rows);
    if (thread_col() < kRows) amaxes.rows[thread_row() * kRows + thread_col()] = amax;
  }

  Chunk columns = tile.column_amaxes();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (needs_columns) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      columns[i] = abs_max(fabsf(columns[i]), __shfl_xor_sync(kFullMask, columns[i], kThreadSide));
    }
    if (lane < kThreadSide) {
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
        amaxes.columns[warp][lane * kChunk + i] = columns[i];
      }
    }
  }
  const float amax = warp_amax(chunk_amax(columns));
  if (lane == 0) amaxes.warps[warp] = amax;
  __syncthreads();
  return amax;
}

// The channel whose factor this thread computes. Threads 0 to 127 serve targets[0], and the rest
// targets[1].
struct Channel {
  int number;
  int64_t index;
  bool inside, owns_block;
};

FP8_DEVICE Channel find_channel(const Target& target, const fp8_matrix& in, Corner corner) {
  const int number = threadIdx.x % kTileSize;
  const int64_t row = corner.top + (by_column(target) ? 0 : number);
  const int64_t col = corner.left + (by_column(target) ? number : 0);
  // A short tile covers all the matrix's rows, so a channel below it is outside the matrix too.
  const bool inside = row < in.rows && col < in.cols;
  return {number, target.blocks.index(row, col), inside,
          inside && target.blocks.starts_at(row, col)};
}

template <class Access, int kRows>
FP8_DEVICE void encode_tile(Tile<Access, kRows>& tile, const Target& target, const float* factors,
                            Codes (&codes)[kRows]) {
  const int first = by_column(target) ? thread_col() * kChunk : thread_row() * kRows;
  Chunk own_factors;
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) own_factors[i] = factors[first + i];
  const auto encode_with = [&](auto factor_of) {
    Access::with_encoder(target, [&](auto encode) {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        Chunk chunk = tile.chunk(r);
        FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
          // The launcher leaves division to the general kernel.
          const bool divides = Access::kRagged && target.divides();
          chunk[i] =
              divides ? Divisor(factor_of(r, i)).divide(chunk[i]) : chunk[i] * factor_of(r, i);
        }
        codes[r] = encode(chunk);
      }
    });
  };
  if (by_column(target)) {
    encode_with([&](int, int i) { return own_factors[i]; });
  } else {
    encode_with([&](int r, int) { return own_factors[r]; });
  }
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
    total.add(reduce(tile, params, amaxes));
  }
  if (own.is_dynamic() && channel.inside) basis = amaxes.of_channel(own, channel.number);
  factors[threadIdx.x / kTileSize][channel.number] =
      finalize_scale(own, basis, channel.index, channel.owns_block);
  __syncthreads();

  _Pragma("unroll 1") for (int which = 0; which < 2; ++which) {
    const Target& target = params.targets[which];
    if (!is_present(target.codes)) continue;
    Codes codes[kRows];
    encode_tile(tile, target, factors[which], codes);
    if (which == 1) {
      store_transposed(codes, target.codes, corner);
    } else {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        Access::store_codes(target.codes, tile.coord(r), codes[r]);
      }
    }
  }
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

constexpr int kTallRows = kTileSize / kThreadSide, kShortRows = kShortTileRows / kThreadSide;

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

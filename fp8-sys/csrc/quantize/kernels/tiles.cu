// The tile kernel: scales that run down columns, and transposed codes, for one target or two.

#include "quantize/kernels/scaling.cuh"
#include "quantize/kernels/tile.cuh"

namespace fp8::quantize {
namespace {

constexpr int kTileWarps = kTileThreads / kWarpSize;

// Within a tile, a target's factors vary along one axis at most. Its lines are the columns if they
// vary across, and otherwise the rows.
FP8_DEVICE bool by_column(const Target& target) { return target.blocks.cols == kOne; }
FP8_DEVICE bool by_row(const Target& target) { return target.blocks.rows == kOne; }

// Whether the scales of neighbouring lines lie apart, as those of 1×128 groups do.
FP8_DEVICE bool has_scattered_scales(const Target& target) {
  const Blocks& blocks = target.blocks;
  return target.scales && (by_column(target) ? blocks.col_stride : blocks.row_stride) > 1;
}

struct alignas(16) TileAmaxes {
  float columns[kTileWarps][kGroup];
  float rows[kGroup];
  float warps[kTileWarps];

  FP8_DEVICE float of_line(const Target& target, int line) const {
    if (by_row(target)) return rows[line];
    float amax = 0;
    FP8_UNROLL for (int warp = 0; warp < kTileWarps; ++warp) {
      amax = join_amax(amax, by_column(target) ? columns[warp][line] : warps[warp]);
    }
    return amax;
  }
};

// Fills in the amaxes that dynamic targets need, and returns that of the thread's values.
template <class Access, int kRows>
FP8_DEVICE float measure(Tile<Access, kRows>& tile, const TileParams& params, TileAmaxes& amaxes) {
  bool needs_rows = false, needs_columns = false;
  for (const Target& target : params.targets) {
    needs_rows |= target.is_dynamic() && by_row(target);
    needs_columns |= target.is_dynamic() && by_column(target);
  }

  if (needs_rows) {
    float rows[kRows];
    FP8_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = tile.row_amax(r);
    const float amax = group_amax(rows);
    if (thread_across() < kRows) amaxes.rows[thread_down() * kRows + thread_across()] = amax;
  }

  Chunk columns = tile.column_amaxes();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (needs_columns) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      columns[i] = join_amax(fabsf(columns[i]), __shfl_xor_sync(kAllLanes, columns[i], kTileSide));
    }
    if (lane < kTileSide) {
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

// The line of the tile whose factor this thread settles. Half the threads serve each target.
struct Line {
  int number;
  int64_t index;
  bool inside, owns_block;
};

FP8_DEVICE Line find_line(const Target& target, const fp8_matrix& in, Corner corner) {
  const int number = threadIdx.x % kGroup;
  const int64_t row = corner.top + (by_column(target) ? 0 : number);
  const int64_t col = corner.left + (by_column(target) ? number : 0);
  // Short tiles are for short matrices, so a line below one is outside too.
  const bool inside = row < in.rows && col < in.cols;
  return {number, target.blocks.index(row, col), inside,
          inside && target.blocks.starts_at(row, col)};
}

template <class Access, int kRows>
FP8_DEVICE void encode_tile(Tile<Access, kRows>& tile, const Target& target, const float* factors,
                            Codes (&codes)[kRows]) {
  const int first = by_column(target) ? thread_across() * kChunk : thread_down() * kRows;
  Chunk own;
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) own[i] = factors[first + i];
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
    encode_with([&](int, int i) { return own[i]; });
  } else {
    encode_with([&](int r, int) { return own[r]; });
  }
}

FP8_DEVICE Corner corner_at(const TileParams& params, uint32_t turn) {
  const uint32_t tile = params.backward ? params.tiles - 1 - turn : turn;
  const int64_t run = tile / params.tiles_in_run, along = tile % params.tiles_in_run;
  return params.goes_down ? Corner{along * kGroup, run * kGroup}
                          : Corner{run * kGroup, along * kGroup};
}

template <class Access, int kRows>
FP8_DEVICE void quantize_tile(const TileParams& params, uint32_t turn, BlockAmax total) {
  __shared__ TileAmaxes amaxes;
  __shared__ __align__(16) float factors[2][kGroup];

  const Corner corner = corner_at(params, turn);
  Tile<Access, kRows> tile(params.source, corner);
  const Target& served = params.targets[threadIdx.x / kGroup];
  const Line line = find_line(served, params.source.in, corner);
  if (turn < params.early_blocks) tile.prefetch();
  wait_then_release();
  tile.fetch();
  // Writing part of a sector that L2 lacks holds up other traffic, so ask for the sector first.
  prefetch_if(line.owns_block && has_scattered_scales(served), served.scales + line.index);
  float basis = served.parts > 1 && !served.blocks.is_tensor()
                    ? amax_of_parts(served.given + line.index, served.part_stride, 0, 1,
                                    line.inside ? served.parts : 0)
                    : read_given(served, line.index, line.inside);
  if (params.turns_ahead && turn + params.turns_ahead < params.tiles) {
    Tile<Access, kRows>(params.source, corner_at(params, turn + params.turns_ahead)).prefetch();
  }

  if (params.block_amaxes || params.targets[0].is_dynamic() || params.targets[1].is_dynamic()) {
    total.add(measure(tile, params, amaxes));
  }
  if (served.is_dynamic() && line.inside) basis = amaxes.of_line(served, line.number);
  factors[threadIdx.x / kGroup][line.number] =
      settle_block(served, basis, line.index, line.owns_block);
  __syncthreads();

  _Pragma("unroll 1") for (int side = 0; side < 2; ++side) {
    const Target& target = params.targets[side];
    if (!is_present(target.codes)) continue;
    Codes codes[kRows];
    encode_tile(tile, target, factors[side], codes);
    if (side == 1) {
      store_transposed(codes, target.codes, corner);
    } else {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        Access::store_codes(target.codes, tile.place(r), codes[r]);
      }
    }
  }
}

template <class Access, int kRows, int kBlocksPerSm>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm)
    quantize_tiles(const __grid_constant__ TileParams params) {
  const BlockAmax total(params.block_amaxes);
  for (uint32_t turn = blockIdx.x;; turn += gridDim.x) {
    quantize_tile<Access, kRows>(params, turn, total);
    if (turn + gridDim.x >= params.tiles) break;
    __syncthreads();
  }
  total.report();
}

constexpr int kTallRows = kGroup / kTileSide, kShortRows = kShortTileRows / kTileSide;

template <fp8_dtype kDtype>
Kernel<TileParams> vector_tile_kernel_for(bool is_short) {
  constexpr int kBlocksPerSm = size_of(kDtype) == 2 ? 3 : 2;
  return is_short ? quantize_tiles<Vector<kDtype>, kShortRows, kBlocksPerSm>
                  : quantize_tiles<Vector<kDtype>, kTallRows, kBlocksPerSm>;
}

}  // namespace

Kernel<TileParams> vector_tile_kernel(fp8_dtype dtype, bool is_short) {
  if (dtype == FP8_DTYPE_BF16) return vector_tile_kernel_for<FP8_DTYPE_BF16>(is_short);
  if (dtype == FP8_DTYPE_F16) return vector_tile_kernel_for<FP8_DTYPE_F16>(is_short);
  if (dtype == FP8_DTYPE_F32) return vector_tile_kernel_for<FP8_DTYPE_F32>(is_short);
  return vector_tile_kernel_for<kAnyFp8>(is_short);
}

Kernel<TileParams> general_tile_kernel() { return quantize_tiles<General, kTallRows, 1>; }

}  // namespace fp8::quantize

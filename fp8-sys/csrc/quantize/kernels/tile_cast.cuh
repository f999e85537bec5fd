// The steps from a tile in registers to its codes: its amaxes, its factors and its casts.
#pragma once

#include "quantize/kernels/scaling.cuh"
#include "quantize/kernels/tile.cuh"

namespace fp8::quantize {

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

// Fills in the amaxes that are needed, and returns the amax of this warp's values.
template <class Access, int kRows>
FP8_DEVICE float reduce(Tile<Access, kRows>& tile, bool needs_rows, bool needs_columns,
                        TileAmaxes& amaxes) {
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

// The same, for the amaxes that dynamic targets need.
template <class Access, int kRows>
FP8_DEVICE float reduce_dynamic(Tile<Access, kRows>& tile, const Target (&targets)[2],
                                TileAmaxes& amaxes) {
  bool needs_rows = false, needs_columns = false;
  for (const Target& target : targets) {
    needs_rows |= target.is_dynamic() && by_row(target);
    needs_columns |= target.is_dynamic() && by_column(target);
  }
  return reduce(tile, needs_rows, needs_columns, amaxes);
}

// The channel whose factor this thread computes. Threads 0 to 127 serve targets[0], and the rest
// targets[1].
struct Channel {
  int number;
  int64_t index;
  bool inside, owns_block;
};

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

// Writes the codes of targets[0], and hands those of targets[1] to `store_second` to transpose.
template <class Access, int kRows, class Store>
FP8_DEVICE void cast_tile(Tile<Access, kRows>& tile, const Target (&targets)[2],
                          const float (&factors)[2][kTileSize], Store store_second) {
  _Pragma("unroll 1") for (int which = 0; which < 2; ++which) {
    const Target& target = targets[which];
    if (!is_present(target.codes)) continue;
    Codes codes[kRows];
    encode_tile(tile, target, factors[which], codes);
    if (which == 1) {
      store_second(codes);
    } else {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        Access::store_codes(target.codes, tile.coord(r), codes[r]);
      }
    }
  }
}

}  // namespace fp8::quantize

// A backward pass needs the transpose of a norm's or an activation's values, which the forward pass
// never stored, and both orientations of the activation's gradients. Two kernels compute all of
// them in registers from the same inputs: the first for their amaxes, and the second to cast them.
//
// As in the tile kernel of quantize, a block of 16 × 16 threads covers a 128 × 128 tile, and each
// thread 8 rows × 8 columns. A thread takes its rows a few at a time, since three inputs and three
// results would not fit in its registers. Elements outside the matrix are zeros in every result.
#include "backward/params.h"
#include "common/activation.cuh"
#include "quantize/kernels/scaling.cuh"
#include "quantize/kernels/tile.cuh"

namespace fp8::backward {
namespace {

using namespace quantize;

constexpr int kRows = kTileSize / kThreadSide, kWarps = kTileThreads / kWarpSize;

template <fp8_dtype kDtype>
struct Normalized {
  using Access = VectorAccess<kDtype>;
  static constexpr int kResults = 1, kRowsAtOnce = 8, kBlocksPerSm = 3;
  struct Row {
    typename Access::Raw x;
    float inverse_rms;
  };

  static FP8_DEVICE void prefetch(const Params& params, Coord coord) {
    prefetch_if(coord.count, address_of<uint16_t>(params.in, coord));
  }

  FP8_DEVICE Normalized(const Params& params, Coord columns) {
    FP8_UNROLL for (float& gain : gains.values) gain = 1;
    if (!is_present(params.weight)) return;
    with_high_precision_access<Access>(params.weight, [&](auto access) {
      gains = access.unpack(access.fetch(params.weight, columns), params.weight);
    });
  }

  static FP8_DEVICE Row fetch(const Params& params, Coord coord) {
    return {Access::fetch(params.in, coord),
            load_or(0, coord.count, params.inverse_rms + coord.row)};
  }

  FP8_DEVICE void compute(const Params& params, const Row& row, Chunk (&results)[kResults]) const {
    const Chunk x = Access::unpack(row.x, params.in);
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) results[0][i] = x[i] * row.inverse_rms * gains[i];
  }

  Chunk gains;
};

template <fp8_dtype kDtype>
struct Gated {
  using Access = VectorAccess<kDtype>;
  static constexpr int kResults = 3, kRowsAtOnce = 2, kBlocksPerSm = 2;
  struct Row {
    typename Access::Raw gate, up, grad;
  };

  static FP8_DEVICE void prefetch(const Params& params, Coord coord) {
    prefetch_if(coord.count, address_of<uint16_t>(params.in, coord));
    prefetch_if(coord.count, address_of<uint16_t>(params.up, coord));
    prefetch_if(coord.count, address_of<uint16_t>(params.grad, coord));
  }

  FP8_DEVICE Gated(const Params&, Coord) {}

  static FP8_DEVICE Row fetch(const Params& params, Coord coord) {
    return {Access::fetch(params.in, coord), Access::fetch(params.up, coord),
            Access::fetch(params.grad, coord)};
  }

  FP8_DEVICE void compute(const Params& params, const Row& row, Chunk (&results)[kResults]) const {
    const Chunk gate = Access::unpack(row.gate, params.in), up = Access::unpack(row.up, params.up),
                grad = Access::unpack(row.grad, params.grad);
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float open = sigmoid(gate[i]), silu = gate[i] * open;
      results[0][i] = silu * up[i];
      results[1][i] = grad[i] * up[i] * fmaf(silu, 1 - open, open);
      results[2][i] = grad[i] * silu;
    }
  }
};

// Finds the corner of a tile, and brings its inputs into L2 while the previous kernel ends.
template <class Op>
FP8_DEVICE Corner begin_tile(const Params& params, uint32_t tile) {
  const Corner corner{int64_t{tile / params.tiles_across} * kTileSize,
                      int64_t{tile % params.tiles_across} * kTileSize};
  // A row of the tile is two lines of 128 bytes.
  const int64_t row = corner.top + threadIdx.x / 2;
  const int64_t col = corner.left + threadIdx.x % 2 * (kTileSize / 2);
  Op::prefetch(params, {row, col, row < params.in.rows && col < params.in.cols});
  pdl_wait_and_release();
  return corner;
}

// Calls visit(r, coord, results) for each of this thread's rows.
template <class Op, class Visit>
FP8_DEVICE void for_each_row(const Params& params, Corner corner, Visit visit) {
  const int64_t top = corner.top + thread_row() * kRows, col = corner.left + thread_col() * kChunk;
  const bool has_columns = col < params.in.cols;
  const int inside = has_columns ? min(params.in.rows - top, int64_t{kRows}) : 0;
  const auto coord = [&](int r) { return Coord{top + r, col, r < inside ? kChunk : 0}; };
  const Op op(params, {0, col, has_columns ? kChunk : 0});
  FP8_UNROLL for (int first = 0; first < kRows; first += Op::kRowsAtOnce) {
    typename Op::Row rows[Op::kRowsAtOnce];
    FP8_UNROLL for (int r = 0; r < Op::kRowsAtOnce; ++r) {
      rows[r] = Op::fetch(params, coord(first + r));
    }
    FP8_UNROLL for (int r = 0; r < Op::kRowsAtOnce; ++r) {
      Chunk results[Op::kResults];
      op.compute(params, rows[r], results);
      visit(first + r, coord(first + r), results);
    }
  }
}

// Raises the amax of the scale block at this element. Every lane of a warp must call this. The
// order of the maxima does not matter, so the result has the same bits in every run.
FP8_DEVICE void raise_amax(const Target& target, int64_t row, int64_t col, bool wanted,
                           float amax) {
  auto* amaxes = reinterpret_cast<uint32_t*>(const_cast<float*>(target.given));
  if (!target.blocks.is_tensor()) {
    if (wanted) atomicMax(amaxes + target.blocks.index(row, col), __float_as_uint(amax));
    return;
  }
  // Atomics on one address run one after another, and few warps have a new maximum to report.
  const uint32_t bits = __float_as_uint(warp_amax(amax));
  if (lane_id() == 0 && bits > __ldcg(amaxes)) atomicMax(amaxes, bits);
}

template <class Op>
__global__ void __launch_bounds__(kTileThreads, Op::kBlocksPerSm)
    find_amaxes(const __grid_constant__ Params params) {
  __shared__ __align__(16) float of_warps[Op::kResults][kWarps][kTileSize];
  const Corner corner = begin_tile<Op>(params, blockIdx.x);
  Chunk columns[Op::kResults]{};
  float rows[Op::kResults][kRows];
  for_each_row<Op>(params, corner, [&](int r, Coord, const Chunk(&results)[Op::kResults]) {
    FP8_UNROLL for (int which = 0; which < Op::kResults; ++which) {
      rows[which][r] = chunk_amax(results[which]);
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
        columns[which][i] = abs_max(columns[which][i], results[which][i]);
      }
    }
  });

  const int64_t row = corner.top + thread_row() * kRows + thread_col();
  FP8_UNROLL for (int which = 1; which < Op::kResults; ++which) {
    raise_amax(params.plain[which], row, corner.left, thread_col() < kRows && row < params.in.rows,
               half_warp_amax(rows[which]));
  }
  FP8_UNROLL for (int which = 0; which < Op::kResults; ++which) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float own = columns[which][i], other = __shfl_xor_sync(kFullMask, own, kThreadSide);
      if (lane_id() < kThreadSide) {
        of_warps[which][threadIdx.x / kWarpSize][lane_id() * kChunk + i] = abs_max(own, other);
      }
    }
  }
  __syncthreads();
  for (int item = threadIdx.x; item < Op::kResults * kTileSize; item += kTileThreads) {
    const int which = item / kTileSize, channel = item % kTileSize;
    float amax = 0;
    FP8_UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      amax = abs_max(amax, of_warps[which][warp][channel]);
    }
    const int64_t col = corner.left + channel;
    raise_amax(params.transposed[which], corner.top, col, col < params.in.cols, amax);
  }
}

// The multiplier at an element. The thread at the start of a scale block also stores its scale.
FP8_DEVICE float factor_at(const Params& params, const Target& target, int64_t row, int64_t col) {
  const bool inside = row < params.in.rows && col < params.in.cols;
  const int64_t index = target.blocks.index(row, col);
  return finalize_scale(target, load_or(1, inside, target.given + index), index,
                        inside && target.blocks.starts_at(row, col));
}

template <class Op>
__global__ void __launch_bounds__(kTileThreads, Op::kBlocksPerSm)
    cast(const __grid_constant__ Params params) {
  using Access = typename Op::Access;
  __shared__ __align__(16) float of_rows[Op::kResults][kTileSize];
  __shared__ __align__(16) float of_columns[Op::kResults][kTileSize];
  // The last tiles of the first kernel are still in L2.
  const Corner corner = begin_tile<Op>(params, params.tiles - 1 - blockIdx.x);
  const int channel = threadIdx.x % kTileSize;
  FP8_UNROLL for (int which = 0; which < Op::kResults; ++which) {
    if (threadIdx.x < kTileSize) {
      of_columns[which][channel] =
          factor_at(params, params.transposed[which], corner.top, corner.left + channel);
    } else if (which > 0) {
      of_rows[which][channel] =
          factor_at(params, params.plain[which], corner.top + channel, corner.left);
    }
  }
  __syncthreads();

  const auto encode = [](const Target& target, Chunk chunk, auto factor_of) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] *= factor_of(i);
    Codes codes;
    Access::with_encoder(target, [&](auto to_codes) { codes = to_codes(chunk); });
    return codes;
  };
  Codes transposed[Op::kResults][kRows];
  for_each_row<Op>(params, corner, [&](int r, Coord coord, const Chunk(&results)[Op::kResults]) {
    FP8_UNROLL for (int which = 0; which < Op::kResults; ++which) {
      transposed[which][r] = encode(params.transposed[which], results[which], [&](int i) {
        return of_columns[which][thread_col() * kChunk + i];
      });
      if (which == 0) continue;
      const float factor = of_rows[which][thread_row() * kRows + r];
      const Target& target = params.plain[which];
      Access::store_codes(target.codes, coord,
                          encode(target, results[which], [&](int) { return factor; }));
    }
  });
  FP8_UNROLL for (int which = 0; which < Op::kResults; ++which) {
    // Each call stages its codes in the same shared memory.
    if (which > 0) __syncthreads();
    store_transposed(transposed[which], params.transposed[which].codes, corner);
  }
}

template <template <fp8_dtype> class Op>
Kernels kernels_of(fp8_dtype dtype) {
  using Bf16 = Op<FP8_DTYPE_BF16>;
  using F16 = Op<FP8_DTYPE_F16>;
  if (dtype == FP8_DTYPE_BF16) return {find_amaxes<Bf16>, cast<Bf16>};
  return {find_amaxes<F16>, cast<F16>};
}

}  // namespace

Kernels kernels_for(fp8_producer producer, fp8_dtype dtype) {
  return producer == FP8_PRODUCER_RMS_NORM ? kernels_of<Normalized>(dtype)
                                           : kernels_of<Gated>(dtype);
}

}  // namespace fp8::backward

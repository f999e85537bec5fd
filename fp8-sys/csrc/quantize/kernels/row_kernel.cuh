// The row kernel: any fused op, then quantization with scales per tensor, per row or per 1×128
// block. With no codes in its target, it only computes amaxes, and with a target that is not FP8,
// it only rounds the values.
//
// blockDim.x threads share a segment of one row, and threadIdx.y selects the row (see RowParams).
// Each half-warp covers adjacent 1×128 blocks, and each of its threads has one chunk in every one
// of them (see Fragment). A norm or a dynamic row scale makes the whole row one segment.
#pragma once

#include "quantize/kernels/rows.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {

// Scales chunk c by factor_of(c), and writes its codes.
template <class Access, int kChunks, class Factors>
FP8_DEVICE void cast_frag(Fragment<Access, kChunks>& frag, const Target& target,
                          Factors factor_of) {
  float multipliers[kChunks];
  FP8_UNROLL for (int c = 0; c < kChunks; ++c) multipliers[c] = factor_of(c);
  if (target.divides()) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      const Divisor divisor(multipliers[c]);
      FP8_UNROLL for (float& value : frag.chunks[c].values) value = divisor.divide(value);
      multipliers[c] = 1;
    }
  }
  // Quotients are multiplied too, by one: the compiler does not merge the casts of values that come
  // out of a branch.
  Access::with_encoder(target, [&](auto encode) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      FP8_UNROLL for (float& value : frag.chunks[c].values) value *= multipliers[c];
      Access::store_codes(target.codes, frag.coord(c), encode(frag.chunks[c]));
    }
  });
}

// A half-warp covers `kChunks` scale blocks, and its lane c computes the scale of block c.
template <class Access, int kChunks>
FP8_DEVICE void quantize_blocks(Fragment<Access, kChunks>& frag, const Target& target) {
  const int lane = threadIdx.x % kChunksPer128;
  const bool owns = frag.owns_block(lane);
  const int64_t index = frag.row * target.blocks.row_stride + (frag.col >> k128) + lane;
  float basis = 1;
  if (target.is_dynamic()) {
    basis = block_amax(frag);
  } else if (owns) {
    basis = target.given[index];
  }
  const float factor = finalize_scale(target, basis, index, owns);
  if (!is_present(target.codes)) return;
  cast_frag(frag, target, [&](int c) { return __shfl_sync(kFullMask, factor, c, kChunksPer128); });
}

// Rounds the row's values into `out`, which is f32, f16 or bf16.
template <class Row>
FP8_DEVICE void store_values(Row& row, const fp8_matrix& out) {
  row.for_each_last([&](auto& frag) {
    with_high_precision_access<typename Row::Access>(out, [&](auto access) {
      frag.for_each([&](const Chunk& chunk, Coord coord) { access.store(out, coord, chunk); });
    });
  });
}

template <class Row>
FP8_DEVICE void quantize_slice(const RowParams& params, Slice slice, BlockAmax total) {
  const Target& target = params.target;
  const bool per_block = target.blocks.cols == k128, per_row = target.blocks.rows == kOne;
  const int64_t index = per_row ? slice.row : 0;

  Row row(params, slice);
  float basis = read_given(target, index, !per_block && row.is_inside());
  row.combine();
  if (is_norm(row.fused_op())) row.normalize(compute_norm(row, params.source, row.fused_op()));
  const bool may_round = is_high_precision(Row::Access::dtype_of(params.source.in));
  if (may_round && is_high_precision(target.codes.dtype)) return store_values(row, target.codes);

  const bool scales_by_row = target.is_dynamic() && !per_block;
  if (params.block_amaxes || scales_by_row) {
    const float amax = thread_amax(row);
    total.add(amax);
    if (scales_by_row) basis = row_reduce_amax(amax);
  }
  if (per_block) return row.for_each_last([&](auto& frag) { quantize_blocks(frag, target); });

  const bool owns = row.is_inside() && slice.col == 0 && (per_row || slice.row == 0);
  const float factor = finalize_scale(target, basis, index, owns);
  if (!is_present(target.codes)) return;
  row.for_each_last([&](auto& frag) { cast_frag(frag, target, [&](int) { return factor; }); });
}

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    quantize_rows(const __grid_constant__ RowParams params) {
  const BlockAmax total(params.block_amaxes);
  for_each_slice<Row>(params, [&](Slice slice) { quantize_slice<Row>(params, slice, total); });
  total.report();
}

template <fp8_dtype kDtype, fp8_producer kFusedOp>
Kernel<RowParams> register_row_kernel_for(Storage storage) {
  if (storage == Storage::kOneChunk) return quantize_rows<RegisterRow<kDtype, kFusedOp, 1>>;

  return quantize_rows<RegisterRow<kDtype, kFusedOp, many_chunks(kDtype)>>;
}

template <fp8_dtype kDtype>
Kernel<RowParams> register_row_kernel(fp8_producer fused_op, Storage storage) {
  if constexpr (is_high_precision(kDtype)) {
    switch (fused_op) {
      case FP8_PRODUCER_LAYER_NORM:
        return register_row_kernel_for<kDtype, FP8_PRODUCER_LAYER_NORM>(storage);
      case FP8_PRODUCER_RMS_NORM:
        return register_row_kernel_for<kDtype, FP8_PRODUCER_RMS_NORM>(storage);
      case kAddRmsNorm:
        return register_row_kernel_for<kDtype, kAddRmsNorm>(storage);
      case FP8_PRODUCER_SILU_MUL:
        return register_row_kernel_for<kDtype, FP8_PRODUCER_SILU_MUL>(storage);
      case FP8_PRODUCER_GELU_MUL:
      case FP8_PRODUCER_GELU_TANH_MUL:
        return register_row_kernel_for<kDtype, FP8_PRODUCER_GELU_MUL>(storage);
      case FP8_PRODUCER_GATHER:
        return register_row_kernel_for<kDtype, FP8_PRODUCER_GATHER>(storage);
    }
  }
  return register_row_kernel_for<kDtype, FP8_PRODUCER_NONE>(storage);
}

}  // namespace fp8::quantize

// The row kernel: any producer, then scales for the tensor, for rows or for groups along a row.
#pragma once

#include "quantize/kernels/rows.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {

// Scales chunk c by factor_of(c), and writes its codes.
template <class Access, int kChunks, class Factors>
FP8_DEVICE void cast_batch(Batch<Access, kChunks>& batch, const Target& target, Factors factor_of) {
  float multipliers[kChunks];
  FP8_UNROLL for (int c = 0; c < kChunks; ++c) multipliers[c] = factor_of(c);
  if (target.divides()) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      const Divisor divisor(multipliers[c]);
      FP8_UNROLL for (float& value : batch.chunks[c].values) value = divisor.divide(value);
      multipliers[c] = 1;
    }
  }
  // Quotients are multiplied too: the compiler merges no casts of values that come from a branch.
  Access::with_encoder(target, [&](auto encode) {
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      FP8_UNROLL for (float& value : batch.chunks[c].values) value *= multipliers[c];
      Access::store_codes(target.codes, batch.place(c), encode(batch.chunks[c]));
    }
  });
}

// Half a warp covers `kChunks` groups, and its lane c settles the scale of group c.
template <class Access, int kChunks>
FP8_DEVICE void quantize_groups(Batch<Access, kChunks>& batch, const Target& target) {
  const int lane = threadIdx.x % kChunksPerGroup;
  // `reach` counts from this lane's own chunk in the first group.
  const bool owns = lane < kChunks && lane * (kGroup - kChunk) < batch.reach;
  const int64_t index = batch.row * target.blocks.row_stride + (batch.col >> kGrouped) + lane;
  float basis = 1;
  if (target.is_dynamic()) {
    float amaxes[kChunks];
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) amaxes[c] = chunk_amax(batch.chunks[c]);
    basis = group_amax(amaxes);
  } else if (owns) {
    basis = target.given[index];
  }
  const float factor = settle_block(target, basis, index, owns);
  if (!is_present(target.codes)) return;
  cast_batch(batch, target,
             [&](int c) { return __shfl_sync(kAllLanes, factor, c, kChunksPerGroup); });
}

template <class Row>
FP8_DEVICE void quantize_share(const RowParams& params, Share share, BlockAmax total) {
  const Target& target = params.target;
  const bool grouped = target.blocks.cols == kGrouped, per_row = target.blocks.rows == kOne;
  const int64_t index = per_row ? share.row : 0;

  Row row(params, share);
  float basis = read_given(target, index, !grouped && row.is_inside());
  row.combine();
  if (is_norm(row.producer())) row.normalize(measure_norm(row, params.source, row.producer()));

  const bool scales_by_row = target.is_dynamic() && !grouped;
  if (params.block_amaxes || scales_by_row) {
    float amax = 0;
    for_each_chunk(row,
                   [&](const Chunk& chunk, Place) { amax = join_amax(amax, chunk_amax(chunk)); });
    total.add(amax);
    if (scales_by_row) basis = team_amax(amax);
  }
  if (grouped) return row.for_each_last([&](auto& batch) { quantize_groups(batch, target); });

  const bool owns = row.is_inside() && share.col == 0 && (per_row || share.row == 0);
  const float factor = settle_block(target, basis, index, owns);
  if (!is_present(target.codes)) return;
  row.for_each_last([&](auto& batch) { cast_batch(batch, target, [&](int) { return factor; }); });
}

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    quantize_rows(const __grid_constant__ RowParams params) {
  const BlockAmax total(params.block_amaxes);
  for_each_share<Row>(params, [&](Share share) { quantize_share<Row>(params, share, total); });
  total.report();
}

template <fp8_dtype kDtype, fp8_producer kProducer>
Kernel<RowParams> held_row_kernel_for(Holding holding) {
  if (holding == Holding::kOneChunk) return quantize_rows<HeldRow<kDtype, kProducer, 1>>;

  return quantize_rows<HeldRow<kDtype, kProducer, many_chunks(kDtype)>>;
}

template <fp8_dtype kDtype>
Kernel<RowParams> held_row_kernel(fp8_producer producer, Holding holding) {
  if constexpr (is_high_precision(kDtype)) {
    switch (producer) {
      case FP8_PRODUCER_LAYER_NORM:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_LAYER_NORM>(holding);
      case FP8_PRODUCER_RMS_NORM:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_RMS_NORM>(holding);
      case kAddRmsNorm:
        return held_row_kernel_for<kDtype, kAddRmsNorm>(holding);
      case FP8_PRODUCER_SILU_MUL:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_SILU_MUL>(holding);
      case FP8_PRODUCER_GATHER:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_GATHER>(holding);
    }
  }
  return held_row_kernel_for<kDtype, FP8_PRODUCER_NONE>(holding);
}

}  // namespace fp8::quantize

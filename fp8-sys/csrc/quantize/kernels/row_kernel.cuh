// The row kernel: any producer, then scales for the tensor, for rows or for groups along a row.
#pragma once

#include "common/overlap.cuh"
#include "quantize/kernels/rows.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {

template <class Access>
FP8_DEVICE void cast_chunk(const Chunk& chunk, float factor, const Target& target, Place place) {
  if (!is_present(target.codes)) return;
  const Chunk scaled = apply_factors(chunk, target, [&](int) { return factor; });
  Access::store_codes(target.codes, place, Access::encode(scaled, target));
}

template <class Row>
FP8_DEVICE void quantize_groups(const Row& row, const Target& target) {
  row.for_each_last([&](const Chunk& chunk, Place place) {
    const int64_t index = place.row * target.blocks.row_stride + (place.col >> kGrouped);
    float basis = 1;
    if (target.is_dynamic()) {
      basis = group_amax(chunk_amax(chunk));
    } else if (place.count) {
      basis = target.given[index];
    }
    const bool owns = place.count && threadIdx.x % kChunksPerGroup == 0;
    cast_chunk<typename Row::Access>(chunk, settle_block(target, basis, index, owns), target,
                                     place);
  });
}

// Returns the amax of the thread's values, if the launch has a use for it.
template <class Row>
FP8_DEVICE float quantize_share(const RowParams& params, Share share, Team& team) {
  const Target& target = params.target;
  const bool grouped = target.blocks.cols == kGrouped, inside = share.remaining > 0;
  const bool per_row = target.blocks.rows == kOne;
  const int64_t index = per_row ? share.row : 0;

  Row row(params, share);
  float basis = grouped ? 1 : read_given(target, index, inside);
  row.combine();
  if (is_norm(row.producer()))
    row.normalize(measure_norm(row, team, params.source, row.producer()));

  float amax = 0;
  if (params.block_amaxes || (target.is_dynamic() && !grouped)) {
    row.for_each([&](const Chunk& chunk, Place) { amax = join_amax(amax, chunk_amax(chunk)); });
  }
  if (grouped) {
    quantize_groups(row, target);
    return amax;
  }

  if (target.is_dynamic()) basis = team.amax(amax);
  const bool owns = inside && share.col == 0 && (per_row || share.row == 0);
  const float factor = settle_block(target, basis, index, owns);
  if (is_present(target.codes)) {
    row.for_each_last([&](const Chunk& chunk, Place place) {
      cast_chunk<typename Row::Access>(chunk, factor, target, place);
    });
  }
  return amax;
}

template <class Row>
__global__ void __launch_bounds__(Row::kThreads, 1)
    quantize_rows(const __grid_constant__ RowParams params) {
  wait_for_previous_kernel();
  release_next_kernel();
  Team team;
  float amax = 0;
  for_each_share(params, [&](Share share) {
    amax = join_amax(amax, quantize_share<Row>(params, share, team));
  });
  if (!params.block_amaxes) return;
  amax = team.block_amax(amax);
  if (threadIdx.x == 0 && threadIdx.y == 0) params.block_amaxes[blockIdx.x] = amax;
}

template <fp8_dtype kDtype, fp8_producer kProducer>
Kernel<RowParams> held_row_kernel_for(Holding holding) {
  if (holding == Holding::kOneChunk) return quantize_rows<HeldRow<kDtype, kProducer, 1>>;
  if (holding == Holding::kTwoChunks) return quantize_rows<HeldRow<kDtype, kProducer, 2>>;
  return quantize_rows<HeldRow<kDtype, kProducer, many_chunks(kDtype)>>;
}

template <fp8_dtype kDtype>
Kernel<RowParams> held_row_kernel(fp8_producer producer, Holding holding) {
  if constexpr (is_wide(kDtype)) {
    switch (producer) {
      case FP8_PRODUCER_LAYER_NORM:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_LAYER_NORM>(holding);
      case FP8_PRODUCER_RMS_NORM:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_RMS_NORM>(holding);
      case FP8_PRODUCER_SILU_MUL:
        return held_row_kernel_for<kDtype, FP8_PRODUCER_SILU_MUL>(holding);
    }
  }
  return held_row_kernel_for<kDtype, FP8_PRODUCER_NONE>(holding);
}

}  // namespace fp8::quantize

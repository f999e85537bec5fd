// Loads the input and applies the op that is fused in front of the cast: dequantization, LayerNorm,
// RMSNorm, a gated activation or a gather. The C API calls these producers.
//
// `fused_op` is a compile-time constant after inlining, in all but the general kernels.
#pragma once

#include "common/activation.cuh"
#include "quantize/kernels/access.cuh"
#include "quantize/kernels/reduce.cuh"

namespace fp8::quantize {

// The inputs of one chunk, not yet unpacked.
template <class Access>
struct Inputs {
  typename Access::Raw first, second;
  float scale;
};

template <class Access>
FP8_DEVICE bool has_scales(const Source& source) {
  return is_fp8(Access::dtype_of(source.in)) && source.scales;
}

// The input row that a gather reads for the output row at `coord`, or a negative number for none.
FP8_DEVICE int32_t gathered_row(const Source& source, Coord coord) {
  const int32_t row = coord.count ? source.indices[coord.row] : -1;
  return row < source.stored_rows ? row : -1;
}

// Successive chunks are one row apart if `kDown`, and otherwise 128 columns apart.
template <bool kDown, class Access, int kChunks, class Places>
FP8_DEVICE void fetch_inputs(Inputs<Access> (&inputs)[kChunks], const Source& source,
                             fp8_producer fused_op, Places coord_of) {
  if (fused_op == FP8_PRODUCER_GATHER) {
    int32_t rows[kDown ? kChunks : 1];
    FP8_UNROLL for (int i = 0; i < (kDown ? kChunks : 1); ++i) rows[i] =
        gathered_row(source, coord_of(i));
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      const Coord coord = coord_of(i);
      const int32_t row = rows[kDown ? i : 0];
      inputs[i] = {Access::fetch(source.in, {row, coord.col, row < 0 ? 0 : coord.count})};
    }
    return;
  }
  FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
    inputs[i] = {Access::fetch(source.in, coord_of(i))};
    if (has_second_input(fused_op)) inputs[i].second = Access::fetch(source.second, coord_of(i));
  }
  if (!has_scales<Access>(source)) return;
  // A thread's chunks lie within one block of 128 rows, and an input's scales are row-major.
  const ScaleBlocks& blocks = source.blocks;
  const Coord first = coord_of(0);
  const float* scales =
      source.scales + (first.row >> blocks.rows) * blocks.row_stride + (first.col >> blocks.cols);
  if (kDown ? blocks.rows == kOne : blocks.cols == k128) {
    const int64_t step = kDown ? blocks.row_stride : 1;
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      inputs[i].scale = load_or(0, coord_of(i).count, scales + i * step);
    }
  } else {
    const float scale = load_or(0, first.count, scales);
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) inputs[i].scale = coord_of(i).count ? scale : 0;
  }
}

// Prefetches into L2 the inputs of the chunk at `coord`, or of the one at the distance `ahead`.
template <class Access>
FP8_DEVICE void prefetch_inputs(const Source& source, fp8_producer fused_op, Coord coord,
                                const PrefetchDistance& ahead = {}) {
  using Element = typename Access::Element;
  if (fused_op == FP8_PRODUCER_GATHER) return prefetch_if(coord.count, source.indices + coord.row);
  prefetch_if(coord.count, address_of<Element>(source.in, coord) + ahead.first);
  if (has_second_input(fused_op)) {
    prefetch_if(coord.count, address_of<Element>(source.second, coord) + ahead.second);
  }
}

// Prefetches a norm's vectors, so that the loads after its reduction do not stall.
template <class Prefetch>
FP8_DEVICE void prefetch_weight_and_bias(const Source& source, fp8_producer fused_op, Coord coord,
                                         Prefetch prefetch) {
  const auto prefetch_chunk_of = [&](const fp8_matrix& vector) {
    const char* start = static_cast<const char*>(vector.data);
    prefetch(coord.count && start, start + coord.col * size_of(vector.dtype));
  };
  prefetch_chunk_of(source.weight);
  if (fused_op == FP8_PRODUCER_LAYER_NORM) prefetch_chunk_of(source.bias);
}

template <class Access>
FP8_DEVICE void apply_scale(Chunk& chunk, float scale, Coord coord) {
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
    if (in_bounds<Access>(coord, i)) chunk[i] *= scale;
  }
}

template <class Access>
FP8_DEVICE void apply_column_scales(Chunk& chunk, const Source& source, Coord coord) {
  if (!coord.count) return;
  const float* scales = source.scales + source.blocks.index(coord.row, coord.col);
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
    if (in_bounds<Access>(coord, i)) chunk[i] *= scales[i];
  }
}

// The sum is rounded to the input's dtype, so that the residual that is stored for the next layer
// is exactly the one that was normalized.
FP8_DEVICE void add_residual(Chunk& chunk, const Chunk& residual, fp8_dtype dtype) {
  FP8_UNROLL for (int i = 0; i < kChunk; i += 2) {
    float2 sum{chunk[i] + residual[i], chunk[i + 1] + residual[i + 1]};
    if (dtype != FP8_DTYPE_F32) sum = unpack_halves(pack_halves(sum.x, sum.y, dtype), dtype);
    chunk[i] = sum.x;
    chunk[i + 1] = sum.y;
  }
}

template <class Access>
FP8_DEVICE Chunk unpack_first(const Inputs<Access>& inputs, const Source& source, Coord coord) {
  Chunk chunk = Access::unpack(inputs.first, source.in);
  if (!has_scales<Access>(source)) return chunk;
  if (source.blocks.cols == kOne) {
    apply_column_scales<Access>(chunk, source, coord);
  } else {
    apply_scale<Access>(chunk, inputs.scale, coord);
  }
  return chunk;
}

// The elementwise part of the fused op: all that comes before a norm's reduction.
template <class Access, int kChunks>
FP8_DEVICE void combine_inputs(Fragment<Access, kChunks>& frag,
                               const Inputs<Access> (&inputs)[kChunks], const Source& source,
                               fp8_producer fused_op) {
  if (!has_second_input(fused_op)) {
    Access::with_decoder(source.in, [&](auto decode) {
      FP8_UNROLL for (int c = 0; c < kChunks; ++c) frag.chunks[c] = decode(inputs[c].first);
    });
    if (!has_scales<Access>(source)) return;
    if (source.blocks.cols == kOne) {
      return frag.for_each(
          [&](Chunk& chunk, Coord coord) { apply_column_scales<Access>(chunk, source, coord); });
    }
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      apply_scale<Access>(frag.chunks[c], inputs[c].scale, frag.coord(c));
    }
    return;
  }
  FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
    Chunk& chunk = frag.chunks[c] = Access::unpack(inputs[c].first, source.in);
    const Chunk second = Access::unpack(inputs[c].second, source.second);
    if (fused_op == FP8_PRODUCER_SILU_MUL) {
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = silu(chunk[i]) * second[i];
    } else if (is_gated(fused_op)) {
      const fp8_activation gelu =
          source.fused_op == FP8_PRODUCER_GELU_MUL ? FP8_ACTIVATION_GELU : FP8_ACTIVATION_GELU_TANH;
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = activate(chunk[i], gelu) * second[i];
    } else {
      add_residual(chunk, second, Access::dtype_of(source.in));
    }
  }
}

template <class Access, int kChunks>
FP8_DEVICE void write_residual(Fragment<Access, kChunks>& frag, const Source& source,
                               fp8_producer fused_op) {
  if (fused_op != kAddRmsNorm || !is_present(source.residual_out)) return;
  frag.for_each(
      [&](const Chunk& chunk, Coord coord) { Access::store(source.residual_out, coord, chunk); });
}

// Calls visit(chunk, coord) for each of the thread's chunks of a row.
template <class Row, class Visit>
FP8_DEVICE void for_each_chunk(Row& row, Visit visit) {
  row.for_each([&](auto& frag) { frag.for_each(visit); });
}

// The amax of the thread's chunks of a row.
template <class Row>
FP8_DEVICE float thread_amax(Row& row) {
  float amax = 0;
  for_each_chunk(row, [&](const Chunk& chunk, Coord) { amax = abs_max(amax, chunk_amax(chunk)); });
  return amax;
}

// The amax of a 1×128 block. A half-warp covers `kChunks` of them, and its lane c gets block c's.
template <class Access, int kChunks>
FP8_DEVICE float block_amax(const Fragment<Access, kChunks>& frag) {
  float amaxes[kChunks];
  FP8_UNROLL for (int c = 0; c < kChunks; ++c) amaxes[c] = chunk_amax(frag.chunks[c]);
  return half_warp_amax(amaxes);
}

// A row is normalized as x * gain + offset.
struct Norm {
  float gain, offset;
};

template <class Row>
FP8_DEVICE Norm compute_rms_norm(Row& row, const Source& source) {
  float squares = 0;
  for_each_chunk(row, [&](const Chunk& chunk, Coord) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) squares = fmaf(chunk[i], chunk[i], squares);
  });
  return {rsqrtf(fmaf(row_reduce_sum(squares), source.per_element, source.epsilon)), 0};
}

template <class Access, int kChunks>
FP8_DEVICE void subtract(Fragment<Access, kChunks>& frag, float amount) {
  frag.for_each([&](Chunk& chunk, Coord coord) {
    // Elements outside the matrix must stay zero, or they would enter the sums.
    const float masked = coord.count ? amount : 0;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (in_bounds<Access>(coord, i)) chunk[i] -= masked;
    }
  });
}

// The variance is mean(x^2) - mean(x)^2, which takes one pass but suffers cancellation if the mean
// is large. Such a row is shifted by its mean and reduced again. A second shift removes the
// rounding error of the first, so that a constant row becomes exactly zero.
template <class Row>
FP8_DEVICE Norm compute_layer_norm(Row& row, const Source& source) {
  constexpr int kMaxShifts = 2;
  constexpr float kMaxMeanSquareToVariance = 4;
  _Pragma("unroll 1") for (int shifts = 0;; ++shifts) {
    float2 sums{};
    for_each_chunk(row, [&](const Chunk& chunk, Coord) {
      FP8_UNROLL for (const float x : chunk.values) sums = {sums.x + x, fmaf(x, x, sums.y)};
    });
    sums = row_reduce_sum(sums);
    const float estimate = sums.x * source.per_element;
    const float mean = fmaf(fmaf(-estimate, source.elements, sums.x), source.per_element, estimate);
    const float variance = fmaf(-mean, mean, sums.y * source.per_element);
    const bool accurate = mean * mean <= kMaxMeanSquareToVariance * variance;
    // A warp may hold two rows, and both must loop together, since the reduction shuffles.
    if (shifts == kMaxShifts || __all_sync(kFullMask, accurate)) {
      const float gain = rsqrtf((variance < 0 ? 0 : variance) + source.epsilon);
      return {gain, -mean * gain};
    }
    row.shift(accurate ? 0 : mean);
    if (row_spans_warps()) __syncthreads();
  }
}

template <class Row>
FP8_DEVICE Norm compute_norm(Row& row, const Source& source, fp8_producer fused_op) {
  return fused_op == FP8_PRODUCER_LAYER_NORM ? compute_layer_norm(row, source)
                                             : compute_rms_norm(row, source);
}

// Sets each value to combine(value, its column's element of `vector`).
template <class Access, int kChunks, class Combine>
FP8_DEVICE void apply_vector(Fragment<Access, kChunks>& frag, const fp8_matrix& vector,
                             Combine combine) {
  if (!is_present(vector)) return;
  with_high_precision_access<Access>(vector, [&](auto access) {
    frag.for_each([&](Chunk& chunk, Coord coord) {
      const Chunk other = access.unpack(access.fetch(vector, {0, coord.col, coord.count}), vector);
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = combine(chunk[i], other[i]);
    });
  });
}

template <class Access, int kChunks>
FP8_DEVICE void apply_norm(Fragment<Access, kChunks>& frag, Norm norm, const Source& source,
                           fp8_producer fused_op) {
  const bool is_layer_norm = fused_op == FP8_PRODUCER_LAYER_NORM;
  frag.for_each([&](Chunk& chunk, Coord coord) {
    const float offset = coord.count ? norm.offset : 0;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float value = is_layer_norm ? fmaf(chunk[i], norm.gain, offset) : chunk[i] * norm.gain;
      if (in_bounds<Access>(coord, i)) chunk[i] = value;
    }
  });

  // One FMA would need the weight and the bias in registers together, and they do not fit.
  apply_vector(frag, source.weight, [](float value, float weight) { return value * weight; });
  if (is_layer_norm)
    apply_vector(frag, source.bias, [](float value, float bias) { return value + bias; });
}

}  // namespace fp8::quantize

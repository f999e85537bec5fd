// From the input to the values to quantize.
//
// The functions take the producer as an argument. It is a constant in all but the general kernels.
#pragma once

#include "quantize/kernels/access.cuh"
#include "quantize/kernels/team.cuh"

namespace fp8::quantize {

// All that one chunk reads, as it comes from memory.
template <class Access>
struct Inputs {
  typename Access::Raw first, second;
  float scale;
};

template <class Access>
FP8_DEVICE bool has_scales(const Source& source) {
  return is_fp8(Access::dtype_of(source.in)) && source.scales;
}

// The row of the input that a gather takes for the one at `place`, or -1 if there is none.
FP8_DEVICE int32_t gathered_row(const Source& source, Place place) {
  const int32_t row = place.count ? source.indices[place.row] : -1;
  return row < source.stored_rows ? row : -1;
}

// Each chunk lies one row below the last if `kDown`, and otherwise one group to its right.
template <bool kDown, class Access, int kChunks, class Places>
FP8_DEVICE void fetch_inputs(Inputs<Access> (&inputs)[kChunks], const Source& source,
                             fp8_producer producer, Places place_of) {
  if (producer == FP8_PRODUCER_GATHER) {
    const int32_t row = gathered_row(source, place_of(0));
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      const Place place = place_of(i);
      inputs[i] = {Access::fetch(source.in, {row, place.col, row < 0 ? 0 : place.count})};
    }
    return;
  }
  FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
    inputs[i] = {Access::fetch(source.in, place_of(i))};
    if (has_second(producer)) inputs[i].second = Access::fetch(source.second, place_of(i));
  }
  if (!has_scales<Access>(source)) return;
  // A thread's chunks never leave a block of 128 rows, and the scales of an input are row-major.
  const Blocks& blocks = source.blocks;
  const Place first = place_of(0);
  const float* scales =
      source.scales + (first.row >> blocks.rows) * blocks.row_stride + (first.col >> blocks.cols);
  if (kDown ? blocks.rows == kOne : blocks.cols == kGrouped) {
    const int64_t step = kDown ? blocks.row_stride : 1;
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      inputs[i].scale = load_or(0, place_of(i).count, scales + i * step);
    }
  } else {
    const float scale = load_or(0, first.count, scales);
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) inputs[i].scale = place_of(i).count ? scale : 0;
  }
}

// Asks L2 for what the chunk at `place` reads, or the one that lies `ahead` of it.
template <class Access>
FP8_DEVICE void prefetch_inputs(const Source& source, fp8_producer producer, Place place,
                                const Lookahead& ahead = {}) {
  using Element = typename Access::Element;
  if (producer == FP8_PRODUCER_GATHER) return prefetch_if(place.count, source.indices + place.row);
  prefetch_if(place.count, address_of<Element>(source.in, place) + ahead.first);
  if (has_second(producer)) {
    prefetch_if(place.count, address_of<Element>(source.second, place) + ahead.second);
  }
}

// Asks for a norm's weight and bias now, so that they are near by the time that the sums are done.
FP8_DEVICE void prefetch_vectors(const Source& source, fp8_producer producer, Place place) {
  const auto prefetch = [&](const fp8_matrix& vector) {
    const char* start = static_cast<const char*>(vector.data);
    prefetch_to_l1_if(place.count && start, start + place.col * size_of(vector.dtype));
  };
  prefetch(source.weight);
  if (producer == FP8_PRODUCER_LAYER_NORM) prefetch(source.bias);
}

template <class Access>
FP8_DEVICE void apply_scale(Chunk& chunk, float scale, Place place) {
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
    if (holds<Access>(place, i)) chunk[i] *= scale;
  }
}

template <class Access>
FP8_DEVICE void apply_column_scales(Chunk& chunk, const Source& source, Place place) {
  if (!place.count) return;
  const float* scales = source.scales + source.blocks.index(place.row, place.col);
  FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
    if (holds<Access>(place, i)) chunk[i] *= scales[i];
  }
}

// The sum is rounded as if it had been stored and read back, so that the next layer sees the very
// residual that was normalized.
FP8_DEVICE void add_residual(Chunk& chunk, const Chunk& residual, fp8_dtype dtype) {
  FP8_UNROLL for (int i = 0; i < kChunk; i += 2) {
    float2 sum{chunk[i] + residual[i], chunk[i + 1] + residual[i + 1]};
    if (dtype != FP8_DTYPE_F32) sum = unpack_halves(pack_halves(sum.x, sum.y, dtype), dtype);
    chunk[i] = sum.x;
    chunk[i + 1] = sum.y;
  }
}

// The .ftz forms are one instruction each. What they flush is far below what 1 + exp(-x) keeps.
FP8_DEVICE float silu(float x) {
  constexpr float kLog2E = 1.44269504f;
  float exponential, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(x * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + exponential));
  return x * sigmoid;
}

template <class Access>
FP8_DEVICE Chunk unpack_first(const Inputs<Access>& inputs, const Source& source, Place place) {
  Chunk chunk = Access::unpack(inputs.first, source.in);
  if (!has_scales<Access>(source)) return chunk;
  if (source.blocks.cols == kOne) {
    apply_column_scales<Access>(chunk, source, place);
  } else {
    apply_scale<Access>(chunk, inputs.scale, place);
  }
  return chunk;
}

// The part of a producer that needs no other part of the row.
template <class Access, int kChunks>
FP8_DEVICE void combine_inputs(Batch<Access, kChunks>& batch,
                               const Inputs<Access> (&inputs)[kChunks], const Source& source,
                               fp8_producer producer) {
  if (!has_second(producer)) {
    Access::with_decoder(source.in, [&](auto decode) {
      FP8_UNROLL for (int c = 0; c < kChunks; ++c) batch.chunks[c] = decode(inputs[c].first);
    });
    if (!has_scales<Access>(source)) return;
    if (source.blocks.cols == kOne) {
      return batch.for_each(
          [&](Chunk& chunk, Place place) { apply_column_scales<Access>(chunk, source, place); });
    }
    FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
      apply_scale<Access>(batch.chunks[c], inputs[c].scale, batch.place(c));
    }
    return;
  }
  FP8_UNROLL for (int c = 0; c < kChunks; ++c) {
    Chunk& chunk = batch.chunks[c] = Access::unpack(inputs[c].first, source.in);
    const Chunk second = Access::unpack(inputs[c].second, source.second);
    if (producer == FP8_PRODUCER_SILU_MUL) {
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = silu(chunk[i]) * second[i];
    } else {
      add_residual(chunk, second, Access::dtype_of(source.in));
    }
  }
}

template <class Access, int kChunks>
FP8_DEVICE void write_residual(Batch<Access, kChunks>& batch, const Source& source,
                               fp8_producer producer) {
  if (producer != kAddRmsNorm || !is_present(source.residual_out)) return;
  batch.for_each(
      [&](const Chunk& chunk, Place place) { Access::store(source.residual_out, place, chunk); });
}

// Calls visit(chunk, place) for each of the thread's chunks of a row.
template <class Row, class Visit>
FP8_DEVICE void for_each_chunk(Row& row, Visit visit) {
  row.for_each([&](auto& batch) { batch.for_each(visit); });
}

// A row is normalized as x * gain + offset.
struct Norm {
  float gain, offset;
};

template <class Row>
FP8_DEVICE Norm measure_rms_norm(Row& row, const Source& source) {
  float squares = 0;
  for_each_chunk(row, [&](const Chunk& chunk, Place) {
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) squares = fmaf(chunk[i], chunk[i], squares);
  });
  return {rsqrtf(fmaf(team_sum(squares), source.per_element, source.epsilon)), 0};
}

template <class Access, int kChunks>
FP8_DEVICE void subtract(Batch<Access, kChunks>& batch, float amount) {
  batch.for_each([&](Chunk& chunk, Place place) {
    // What lies outside the matrix has to stay zero.
    const float own = place.count ? amount : 0;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (holds<Access>(place, i)) chunk[i] -= own;
    }
  });
}

// The variance is mean(x^2) - mean(x)^2, which takes one pass, but cancels if the mean is large.
// Such a row is shifted by its mean and measured again. A second shift removes the rounding error
// of the first, which leaves a constant row at exactly zero.
template <class Row>
FP8_DEVICE Norm measure_layer_norm(Row& row, const Source& source) {
  constexpr int kMaxShifts = 2;
  constexpr float kMaxMeanSquareToVariance = 4;
  _Pragma("unroll 1") for (int shifts = 0;; ++shifts) {
    float2 sums{};
    for_each_chunk(row, [&](const Chunk& chunk, Place) {
      FP8_UNROLL for (const float x : chunk.values) sums = {sums.x + x, fmaf(x, x, sums.y)};
    });
    sums = team_sum(sums);
    const float rough = sums.x * source.per_element;
    const float mean = fmaf(fmaf(-rough, source.elements, sums.x), source.per_element, rough);
    const float variance = fmaf(-mean, mean, sums.y * source.per_element);
    const bool accurate = mean * mean <= kMaxMeanSquareToVariance * variance;
    // A warp may hold two rows.
    if (shifts == kMaxShifts || __all_sync(kAllLanes, accurate)) {
      const float gain = rsqrtf((variance < 0 ? 0 : variance) + source.epsilon);
      return {gain, -mean * gain};
    }
    row.shift(accurate ? 0 : mean);
    if (team_is_block()) __syncthreads();
  }
}

template <class Row>
FP8_DEVICE Norm measure_norm(Row& row, const Source& source, fp8_producer producer) {
  return producer == FP8_PRODUCER_LAYER_NORM ? measure_layer_norm(row, source)
                                             : measure_rms_norm(row, source);
}

// Sets each value to combine(value, its column's element of `vector`).
template <class Access, int kChunks, class Combine>
FP8_DEVICE void apply_vector(Batch<Access, kChunks>& batch, const fp8_matrix& vector,
                             Combine combine) {
  if (!is_present(vector)) return;
  with_wide_access<Access>(vector, [&](auto access) {
    batch.for_each([&](Chunk& chunk, Place place) {
      const Chunk other = access.unpack(access.fetch(vector, {0, place.col, place.count}), vector);
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = combine(chunk[i], other[i]);
    });
  });
}

template <class Access, int kChunks>
FP8_DEVICE void apply_norm(Batch<Access, kChunks>& batch, Norm norm, const Source& source,
                           fp8_producer producer) {
  const bool centers = producer == FP8_PRODUCER_LAYER_NORM;
  batch.for_each([&](Chunk& chunk, Place place) {
    const float offset = place.count ? norm.offset : 0;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float value = centers ? fmaf(chunk[i], norm.gain, offset) : chunk[i] * norm.gain;
      if (holds<Access>(place, i)) chunk[i] = value;
    }
  });

  // One multiply-add would need both vectors at once, and there are no registers for that.
  apply_vector(batch, source.weight, [](float value, float weight) { return value * weight; });
  if (centers)
    apply_vector(batch, source.bias, [](float value, float bias) { return value + bias; });
}

}  // namespace fp8::quantize

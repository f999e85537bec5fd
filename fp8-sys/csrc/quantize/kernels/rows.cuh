// One thread's slice of a row: kept in registers (RegisterRow), or read from memory for each step
// (StreamedRow).
//
// Both are used in this order: construct, combine(), optionally shift() and normalize(), any number
// of for_each(), then for_each_last(). A visitor gets a Fragment. Every thread of the block calls
// it equally often, so it may shuffle. The constructors wait for the previous kernel only after the
// address arithmetic, so that it overlaps that kernel's end.
#pragma once

#include "quantize/kernels/fused_ops.cuh"

namespace fp8::quantize {

// A thread's first chunk, and the columns from there to the end of its segment.
struct Slice {
  int64_t row, col, remaining;
  // Whether the previous kernel may still be running, so that a prefetch before the wait helps.
  bool in_first_wave;
  bool prefetches_ahead;
};

// A grid-stride loop over work items, with a barrier between two. The grid never exceeds the items.
template <class Row, class Visit>
FP8_DEVICE void for_each_slice(const RowParams& params, Visit visit) {
  using Index = typename Row::Index;
  using Distance = std::make_signed_t<Index>;
  const Index rows = params.source.in.rows, segment_cols = params.segment_cols;
  for (uint32_t work_id = blockIdx.x;; work_id += gridDim.x) {
    // A volatile read in each iteration. Otherwise the compiler hoists all that derives from it out
    // of the loop, which costs registers.
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    const uint32_t offset =
        thread / kChunksPer128 * Row::kChunks * kScaleBlock + thread % kChunksPer128 * kChunk;
    const uint32_t item = params.reversed ? params.items - 1 - work_id : work_id;
    const bool is_whole_row = Row::kIsAlwaysWhole || params.segments == 1;
    const uint32_t row_block = is_whole_row ? item : rows == 1 ? 0 : item / params.segments;
    const uint32_t segment = is_whole_row ? 0 : item - row_block * params.segments;
    const Index row = Index{row_block} * blockDim.y + threadIdx.y;
    const Distance width =
        is_whole_row || segment + 1 == params.segments ? params.last_segment_cols : segment_cols;
    visit(Slice{int64_t(row), int64_t(uint64_t{segment} * segment_cols + offset),
                row < rows ? width - Distance(offset) : 0, work_id < params.first_wave_blocks,
                work_id < params.ahead.items});
    if (work_id + gridDim.x >= params.items) break;
    __syncthreads();
  }
}

// Where the input holds the chunk at `coord`. Only a row of one chunk a thread may be a head, since
// the others have no register to spare.
template <class Row>
FP8_DEVICE Coord input_coord(const Source& source, Coord coord) {
  if (Row::kChunks > 1 || source.heads == 1) return coord;
  const typename Row::Index row = coord.row, stored_row = row / source.heads;
  const int64_t head = row - stored_row * source.heads;
  return {int64_t(stored_row), head * source.in.cols + coord.col, coord.count};
}

// About one thread block for each SM: the first on an SM finds nothing in L1.
constexpr unsigned kBlocksWithColdL1 = 128;
// A grid this small leaves the GPU idle, so it releases the next kernel before its own wait. That
// one can then set itself up and prefetch, and its wait still covers all the kernels before it.
constexpr unsigned kFewBlocks = 32;

template <fp8_dtype kDtype, fp8_producer kFusedOp, int kChunksPerThread>
class RegisterRow {
 public:
  using Access = VectorAccess<kDtype>;
  // Enough for a row's index and a segment's width. Addresses still have 64 bits.
  using Index = uint32_t;
  static constexpr int kChunks = kChunksPerThread, kThreads = max_threads(kChunksPerThread);
  static constexpr bool kIsAlwaysWhole = is_norm(kFusedOp);

  FP8_DEVICE RegisterRow(const RowParams& params, Slice slice)
      : source_(params.source), frag_(slice.row, slice.col, slice.remaining) {
    // An activation gains nothing by it, and has no register to spare.
    if (!is_gated(kFusedOp) && gridDim.x <= kFewBlocks) release_next_kernel();
    if (slice.in_first_wave) prefetch({});
    // After the wait, a norm's vectors would queue behind the weights that the next GEMM
    // prefetches.
    if (gridDim.x <= kFewBlocks) prefetch_norm_vectors(prefetch_if);
    pdl_wait_and_release();
    fetch_inputs<false>(inputs_, source_, kFusedOp, [&](int i) { return place(i); });
    if (blockIdx.x < kBlocksWithColdL1) prefetch_norm_vectors(prefetch_to_l1_if);
    if (slice.prefetches_ahead) prefetch(params.ahead);
  }

  FP8_DEVICE fp8_producer fused_op() const { return kFusedOp; }
  FP8_DEVICE bool is_inside() const { return frag_.extent > 0; }

  FP8_DEVICE void combine() {
    combine_inputs(frag_, inputs_, source_, kFusedOp);
    write_residual(frag_, source_, kFusedOp);
  }

  FP8_DEVICE void shift(float amount) { subtract(frag_, amount); }

  FP8_DEVICE void normalize(Norm norm) { apply_norm(frag_, norm, source_, kFusedOp); }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) {
    visit(frag_);
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) {
    visit(frag_);
  }

 private:
  FP8_DEVICE Coord place(int i) const { return input_coord<RegisterRow>(source_, frag_.coord(i)); }

  FP8_DEVICE void prefetch(const PrefetchDistance& ahead) const {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      prefetch_inputs<Access>(source_, kFusedOp, place(i), ahead);
    }
  }

  template <class Prefetch>
  FP8_DEVICE void prefetch_norm_vectors(Prefetch prefetch) const {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      if (is_norm(kFusedOp)) prefetch_weight_and_bias(source_, kFusedOp, frag_.coord(i), prefetch);
    }
  }

  const Source& source_;
  Fragment<Access, kChunks> frag_;
  Inputs<Access> inputs_[kChunks];
};

// Reads the row again for each visit. Every read after the first hits in the caches.
class StreamedRow {
 public:
  using Access = GeneralAccess;
  using Index = uint64_t;
  static constexpr int kChunks = 1, kThreads = kMaxStreamingThreads;
  static constexpr bool kIsAlwaysWhole = false;

  FP8_DEVICE StreamedRow(const RowParams& params, Slice slice)
      : source_(params.source), slice_(slice), width_(params.segment_cols) {
    pdl_wait_and_release();
  }

  FP8_DEVICE fp8_producer fused_op() const { return source_.fused_op; }
  FP8_DEVICE bool is_inside() const { return slice_.remaining > 0; }

  FP8_DEVICE void combine() {}

  FP8_DEVICE void shift(float amount) { shift_ += amount; }

  FP8_DEVICE void normalize(Norm norm) {
    norm_ = norm;
    normalized_ = true;
  }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit, bool is_last = false) {
    for (int64_t offset = 0; offset < width_; offset += blockDim.x * kChunk) {
      const int extent = max(min(slice_.remaining - offset, int64_t{kChunk}), int64_t{0});
      Fragment<Access, kChunks> frag(slice_.row, slice_.col + offset, extent);
      Inputs<Access> inputs[kChunks];
      fetch_inputs<false>(inputs, source_, fused_op(),
                          [&](int i) { return input_coord<StreamedRow>(source_, frag.coord(i)); });
      combine_inputs(frag, inputs, source_, fused_op());
      // The residual may be updated in place, so it is written only on the last read.
      if (is_last) write_residual(frag, source_, fused_op());
      if (shift_ != 0) subtract(frag, shift_);
      if (normalized_) apply_norm(frag, norm_, source_, fused_op());
      visit(frag);
    }
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) {
    for_each(visit, true);
  }

 private:
  const Source& source_;
  Slice slice_;
  int64_t width_;
  float shift_ = 0;
  Norm norm_{};
  bool normalized_ = false;
};

}  // namespace fp8::quantize

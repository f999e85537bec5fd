// One thread's share of a row, held in registers or streamed from memory.
//
// Both kinds go through the same steps: construct, combine(), perhaps shift() and normalize(), any
// number of for_each(), and for_each_last(). A visitor gets a Batch, equally often on every thread
// of the block, so it may shuffle. The constructors wait for the previous kernel, once all the
// address arithmetic is out of the way.
#pragma once

#include "quantize/kernels/producers.cuh"

namespace fp8::quantize {

// A thread's first chunk, and the columns from there to the end of its segment.
struct Share {
  int64_t row, col, remaining;
  // Whether the previous kernel may still be running, so that a prefetch would gain time.
  bool is_early;
  bool looks_ahead;
};

// Every block has at least one item, and a barrier between any two.
template <class Row, class Visit>
FP8_DEVICE void for_each_share(const RowParams& params, Visit visit) {
  using Index = typename Row::Index;
  using Distance = std::make_signed_t<Index>;
  const Index rows = params.source.in.rows, segment_cols = params.segment_cols;
  for (uint32_t turn = blockIdx.x;; turn += gridDim.x) {
    // Read afresh in each turn. Otherwise all that follows from it is kept in registers throughout.
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    const uint32_t offset =
        thread / kChunksPerGroup * Row::kChunks * kGroup + thread % kChunksPerGroup * kChunk;
    const uint32_t item = params.backward ? params.items - 1 - turn : turn;
    const bool whole = Row::kIsAlwaysWhole || params.segments == 1;
    const uint32_t band = whole ? item : rows == 1 ? 0 : item / params.segments;
    const uint32_t segment = whole ? 0 : item - band * params.segments;
    const Index row = Index{band} * blockDim.y + threadIdx.y;
    const Distance width =
        whole || segment + 1 == params.segments ? params.last_segment_cols : segment_cols;
    visit(Share{int64_t(row), int64_t(uint64_t{segment} * segment_cols + offset),
                row < rows ? width - Distance(offset) : 0, turn < params.early_blocks,
                turn < params.ahead.turns});
    if (turn + gridDim.x >= params.items) break;
    __syncthreads();
  }
}

// About one for each SM.
constexpr unsigned kBlocksWithColdL1 = 128;

template <fp8_dtype kDtype, fp8_producer kProducer, int kHeld>
class HeldRow {
 public:
  using Access = Vector<kDtype>;
  // Wide enough for a row's number and a segment's width. Addresses have 64 bits all the same.
  using Index = uint32_t;
  static constexpr int kChunks = kHeld, kThreads = max_threads(kHeld);
  static constexpr bool kIsAlwaysWhole = is_norm(kProducer);

  FP8_DEVICE HeldRow(const RowParams& params, Share share)
      : source_(params.source), batch_(share.row, share.col, share.remaining) {
    if (share.is_early) prefetch({});
    wait_then_release();
    fetch_inputs<false>(inputs_, source_, kProducer, [&](int i) { return batch_.place(i); });
    if (is_norm(kProducer) && blockIdx.x < kBlocksWithColdL1) {
      FP8_UNROLL for (int i = 0; i < kChunks; ++i)
          prefetch_vectors(source_, kProducer, batch_.place(i));
    }
    if (share.looks_ahead) prefetch(params.ahead);
  }

  FP8_DEVICE fp8_producer producer() const { return kProducer; }
  FP8_DEVICE bool is_inside() const { return batch_.reach > 0; }

  FP8_DEVICE void combine() {
    combine_inputs(batch_, inputs_, source_, kProducer);
    write_residual(batch_, source_, kProducer);
  }

  FP8_DEVICE void shift(float amount) { subtract(batch_, amount); }

  FP8_DEVICE void normalize(Norm norm) { apply_norm(batch_, norm, source_, kProducer); }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) {
    visit(batch_);
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) {
    visit(batch_);
  }

 private:
  FP8_DEVICE void prefetch(const Lookahead& ahead) const {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      prefetch_inputs<Access>(source_, kProducer, batch_.place(i), ahead);
    }
  }

  const Source& source_;
  Batch<Access, kChunks> batch_;
  Inputs<Access> inputs_[kChunks];
};

// Reads the row again for each visit. All but the first come from the caches.
class StreamedRow {
 public:
  using Access = General;
  using Index = uint64_t;
  static constexpr int kChunks = 1, kThreads = kMaxStreamingThreads;
  static constexpr bool kIsAlwaysWhole = false;

  FP8_DEVICE StreamedRow(const RowParams& params, Share share)
      : source_(params.source), share_(share), width_(params.segment_cols) {
    wait_then_release();
  }

  FP8_DEVICE fp8_producer producer() const { return source_.producer; }
  FP8_DEVICE bool is_inside() const { return share_.remaining > 0; }

  FP8_DEVICE void combine() {}

  FP8_DEVICE void shift(float amount) { shift_ += amount; }

  FP8_DEVICE void normalize(Norm norm) {
    norm_ = norm;
    normalized_ = true;
  }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit, bool is_last = false) {
    for (int64_t offset = 0; offset < width_; offset += blockDim.x * kChunk) {
      const int reach = max(min(share_.remaining - offset, int64_t{kChunk}), int64_t{0});
      Batch<Access, kChunks> batch(share_.row, share_.col + offset, reach);
      Inputs<Access> inputs[kChunks];
      fetch_inputs<false>(inputs, source_, producer(), [&](int i) { return batch.place(i); });
      combine_inputs(batch, inputs, source_, producer());
      // The residual may be updated in place, so not before the last time that it is read.
      if (is_last) write_residual(batch, source_, producer());
      if (shift_ != 0) subtract(batch, shift_);
      if (normalized_) apply_norm(batch, norm_, source_, producer());
      visit(batch);
    }
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) {
    for_each(visit, true);
  }

 private:
  const Source& source_;
  Share share_;
  int64_t width_;
  float shift_ = 0;
  Norm norm_{};
  bool normalized_ = false;
};

}  // namespace fp8::quantize

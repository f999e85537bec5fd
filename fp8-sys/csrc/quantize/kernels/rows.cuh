// One thread's share of a row, held in registers or streamed from memory.
//
// Both kinds go through the same steps: construct, combine(), perhaps normalize(), any number of
// for_each(), and for_each_last(). A visitor is called equally often on every thread of the block,
// so it may shuffle.
#pragma once

#include "quantize/kernels/producers.cuh"

namespace fp8::quantize {

// A thread's chunks start at `col` and are a team's width apart, up to `remaining` columns on.
struct Share {
  int64_t row, col, remaining;
};

template <class Visit>
FP8_DEVICE void for_each_share(const RowParams& params, Visit visit) {
  const fp8_matrix& in = params.source.in;
  for (int64_t turn = blockIdx.x; turn < params.items; turn += gridDim.x) {
    const int64_t item = params.backward ? params.items - 1 - turn : turn;
    const int64_t band = params.segments == 1 ? item : in.rows == 1 ? 0 : item / params.segments;
    const int64_t row = band * blockDim.y + threadIdx.y;
    const int64_t start = (item - band * params.segments) * params.segment_cols;
    const int64_t width = row < in.rows ? min(params.segment_cols, in.cols - start) : 0;
    const int offset = threadIdx.x * kChunk;
    visit(Share{row, start + offset, width - offset});
  }
}

template <fp8_dtype kDtype, fp8_producer kProducer, int kChunks>
class HeldRow {
 public:
  using Access = Vector<kDtype>;
  static constexpr int kThreads = kMaxThreads;

  FP8_DEVICE HeldRow(const RowParams& params, Share share) : source_(params.source), share_(share) {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      inputs_[i] = fetch_inputs<Access>(source_, kProducer, place(i));
    }
  }

  FP8_DEVICE fp8_producer producer() const { return kProducer; }

  FP8_DEVICE void combine() {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      chunks_[i] = combine_inputs(inputs_[i], source_, kProducer, place(i));
      write_residual<Access>(chunks_[i], source_, kProducer, place(i));
    }
  }

  FP8_DEVICE void normalize(Norm norm) {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) {
      apply_norm<Access>(chunks_[i], norm, source_, kProducer, place(i));
    }
  }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) const {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) visit(chunks_[i], place(i));
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) const {
    for_each(visit);
  }

 private:
  FP8_DEVICE Place place(int i) const {
    const int offset = i * blockDim.x * kChunk;
    return place_at<Access>(share_.row, share_.col + offset, int(share_.remaining) - offset);
  }

  const Source& source_;
  Share share_;
  Inputs<Access> inputs_[kChunks];
  Chunk chunks_[kChunks];
};

// Reads the row again for each visit. All but the first come from the caches.
class StreamedRow {
 public:
  using Access = General;
  static constexpr int kThreads = kMaxStreamingThreads;

  FP8_DEVICE StreamedRow(const RowParams& params, Share share)
      : source_(params.source), share_(share), width_(params.segment_cols) {}

  FP8_DEVICE fp8_producer producer() const { return source_.producer; }

  FP8_DEVICE void combine() {}

  FP8_DEVICE void normalize(Norm norm) {
    norm_ = norm;
    normalized_ = true;
  }

  template <class Visit>
  FP8_DEVICE void for_each(Visit visit, bool is_last = false) const {
    for (int64_t offset = 0; offset < width_; offset += blockDim.x * kChunk) {
      const Place place =
          place_at<Access>(share_.row, share_.col + offset, share_.remaining - offset);
      const auto inputs = fetch_inputs<Access>(source_, producer(), place);
      Chunk chunk = combine_inputs(inputs, source_, producer(), place);
      // The residual may be updated in place, so not before the last time that it is read.
      if (is_last) write_residual<Access>(chunk, source_, producer(), place);
      if (normalized_) apply_norm<Access>(chunk, norm_, source_, producer(), place);
      visit(chunk, place);
    }
  }

  template <class Visit>
  FP8_DEVICE void for_each_last(Visit visit) const {
    for_each(visit, true);
  }

 private:
  const Source& source_;
  Share share_;
  int64_t width_;
  Norm norm_{};
  bool normalized_ = false;
};

}  // namespace fp8::quantize

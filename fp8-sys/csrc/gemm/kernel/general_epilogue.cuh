// The epilogue for any output type and alignment.
//
// Raw sums pass through shared memory a chunk at a time, laid out as the output is. So one short
// loop finishes them with coalesced stores, where registers would need the whole tile unrolled.
#pragma once

#include <algorithm>

#include "gemm/kernel/mainloop.cuh"
#include "gemm/kernel/output.cuh"

namespace fp8::gemm {

template <class K>
class GeneralEpilogue {
 public:
  FP8_DEVICE GeneralEpilogue(const Params& params, Shared<K>& shared, Group<K> group)
      : params_(params),
        facts_(shared.facts[group.team()]),
        buffer_(reinterpret_cast<float*>(shared.staging[group.index])),
        group_(group),
        writer_(params.out) {}

  FP8_DEVICE void store(const TileSums<K>& sums) {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      stage_chunk(sums, chunk);
      group_.sync();
      const Window window = locate(chunk);
      params_.store == Store::kScalars ? finish<1>(window) : finish<4>(window);
      group_.sync();
    }
    writer_.report_amax();
  }

 private:
  static constexpr int kSlabChunks = ceil_div(K::kCols, kChunkCols);
  static constexpr int kChunks = K::kSlabs * kSlabChunks;
  // Floats from one line to the next. The padding spreads a warp's writes over all banks.
  static constexpr int kPitch = kChunkCols + 8, kTransposedPitch = kSlabRows + 4;
  // The runs that a thread has in flight, as far as its share of a chunk and its registers allow.
  static constexpr int kSpareRegisters = K::shape().registers() - K::kSlabs * K::kCols / 2;
  static constexpr int kBatch = std::min(K::kCols / 8, kSpareRegisters >= 80  ? 4
                                                       : kSpareRegisters > 64 ? 2
                                                                              : 1);

  // The part of a chunk that lies inside the output, along M and N.
  struct Window {
    int m, n;  // Within the tile.
    int height, width;
    int64_t first;  // The index of its corner in the output.
  };

  // Registers can only be indexed by constants, so each chunk has its own code.
  template <int Chunk = 0>
  FP8_DEVICE void stage_chunk(const TileSums<K>& sums, int chunk) const {
    if (chunk == Chunk) return stage(sums[Chunk / kSlabChunks], Chunk % kSlabChunks * kChunkCols);
    if constexpr (Chunk + 1 < kChunks) stage_chunk<Chunk + 1>(sums, chunk);
  }

  FP8_DEVICE void stage(const Fragment<K::kCols>& sums, int first_col) const {
    const float* values = sums.values + first_col / 2;
    const int count = min(kChunkCols, K::kCols - first_col) / 2;
    const int row = group_.warp() * 16 + group_.lane() / 4, col = group_.lane() % 4 * 2;
    if (params_.transposed) {
      float* corner = buffer_ + col * kTransposedPitch + row;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        corner[(i / 4 * 8 + i % 2) * kTransposedPitch + i / 2 % 2 * 8] = values[i];
      }
    } else {
      float* corner = buffer_ + row * kPitch + col;
#pragma unroll
      for (int i = 0; i < count; i += 2) {
        auto& pair = reinterpret_cast<float2&>(corner[i / 2 % 2 * 8 * kPitch + i / 4 * 8]);
        pair = {values[i], values[i + 1]};
      }
    }
  }

  FP8_DEVICE Window locate(int chunk) const {
    const int row = (group_.first_slab() + chunk / kSlabChunks) * kSlabRows;
    const int col = chunk % kSlabChunks * kChunkCols;
    const int cols = min(kChunkCols, K::kCols - col);
    const Tile& tile = facts_.tile;
    const bool transposed = params_.transposed;
    const int m = transposed ? tile.col + col : tile.row + row;
    const int n = transposed ? tile.row + row : tile.col + col;
    const int n_end = transposed ? params_.rows.size : params_.cols.size;
    return {transposed ? col : row, transposed ? row : col,
            min(transposed ? cols : kSlabRows, tile.m_end - m),
            min(transposed ? kSlabRows : cols, n_end - n),
            tile.batch * params_.out.batch_stride + m * params_.out.stride + n};
  }

  // A thread keeps to one run of columns, and steps down the window.
  template <int Size>
  FP8_DEVICE void finish(Window window) {
    using Floats = Run<float, Size>;
    const Output& out = params_.out;
    const bool transposed = params_.transposed;
    const uint32_t element = group_.thread() * Size;
    const int n = transposed ? element % kSlabRows : element % kChunkCols;
    const int step = kGroupThreads * Size / (transposed ? kSlabRows : kChunkCols);
    if (n >= window.width) return;

    const float* a_scales = (transposed ? facts_.col_scales : facts_.row_scales) + window.m;
    const float* b_scales = (transposed ? facts_.row_scales : facts_.col_scales) + window.n;
    const Floats scales = reinterpret_cast<const Floats&>(b_scales[n]);
    const Floats bias = reinterpret_cast<const Floats&>(facts_.bias[window.n + n]);
    const int pitch = transposed ? kTransposedPitch : kPitch;

#pragma unroll 1
    for (int top = transposed ? element / kSlabRows : element / kChunkCols; top < window.height;
         top += kBatch * step) {
      // A row past the window's end repeats its last, so only the stores need a condition.
      const auto row = [&](int b) { return min(top + b * step, window.height - 1); };
      Floats runs[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        runs[b] = reinterpret_cast<const Floats&>(buffer_[row(b) * pitch + n]);
#pragma unroll
        for (int i = 0; i < Size; ++i) {
          float& value = runs[b].values[i];
          value = fmaf(value, a_scales[row(b)] * scales.values[i], bias.values[i]);
        }
      }
      writer_.write(runs, window.first + n + top * out.stride, step * out.stride,
                    [&](int b) { return b == 0 || top + b * step < window.height; });
    }
  }

  const Params& params_;
  const TileFacts<K>& facts_;
  float* const buffer_;
  const Group<K> group_;
  Writer writer_;
};

}  // namespace fp8::gemm

// The epilogue for any output type and alignment.
//
// Accumulators pass through shared memory a chunk at a time, laid out as the output is. So one
// short loop finishes them with coalesced stores, where registers would need the whole tile
// unrolled.
#pragma once

#include <algorithm>

#include "gemm/output.cuh"
#include "gemm/sm90/kernel/mainloop.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
class GeneralEpilogue {
 public:
  FP8_DEVICE GeneralEpilogue(const Params& params, SharedStorage<Config>& shared,
                             Warpgroup<Config> warpgroup)
      : params_(params),
        inputs_(shared.inputs[warpgroup.team()]),
        buffer_(reinterpret_cast<float*>(shared.staging[warpgroup.index])),
        warpgroup_(warpgroup),
        writer_(params.out) {}

  FP8_DEVICE void store(const Accumulators<Config>& accum) {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      stage_chunk(accum, chunk);
      warpgroup_.sync();
      const Window window = locate(chunk);
      params_.store == Store::kScalars ? finish<1>(window) : finish<4>(window);
      warpgroup_.sync();
    }
    writer_.report_amax();
  }

 private:
  static constexpr int kAtomChunks = ceil_div(Config::kCols, kChunkCols);
  static constexpr int kChunks = Config::kAtoms * kAtomChunks;
  // Floats from one line to the next. The padding spreads a warp's writes over all banks.
  static constexpr int kPitch = kChunkCols + 8, kSwappedPitch = kAtomRows + 4;
  // The vectors that a thread has in flight, as far as its share of a chunk and its registers
  // allow.
  static constexpr int kSpareRegisters =
      Config::shape().registers() - Config::kAtoms * Config::kCols / 2;
  static constexpr int kBatch = std::min(Config::kCols / 8, kSpareRegisters >= 80  ? 4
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
  FP8_DEVICE void stage_chunk(const Accumulators<Config>& accum, int chunk) const {
    if (chunk == Chunk) return stage(accum[Chunk / kAtomChunks], Chunk % kAtomChunks * kChunkCols);
    if constexpr (Chunk + 1 < kChunks) stage_chunk<Chunk + 1>(accum, chunk);
  }

  FP8_DEVICE void stage(const Fragment<Config::kCols>& accum, int first_col) const {
    const float* values = accum.values + first_col / 2;
    const int count = min(kChunkCols, Config::kCols - first_col) / 2;
    const int row = warpgroup_.warp() * 16 + warpgroup_.lane() / 4, col = warpgroup_.lane() % 4 * 2;
    if (params_.swap_ab) {
      float* corner = buffer_ + col * kSwappedPitch + row;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        corner[(i / 4 * 8 + i % 2) * kSwappedPitch + i / 2 % 2 * 8] = values[i];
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
    const int row = (warpgroup_.first_atom() + chunk / kAtomChunks) * kAtomRows;
    const int col = chunk % kAtomChunks * kChunkCols;
    const int cols = min(kChunkCols, Config::kCols - col);
    const Tile& tile = inputs_.tile;
    const bool swap_ab = params_.swap_ab;
    const int m = swap_ab ? tile.col + col : tile.row + row;
    const int n = swap_ab ? tile.row + row : tile.col + col;
    const int n_end = swap_ab ? params_.rows.size : params_.cols.size;
    return {swap_ab ? col : row, swap_ab ? row : col,
            min(swap_ab ? cols : kAtomRows, tile.m_end - m),
            min(swap_ab ? kAtomRows : cols, n_end - n),
            tile.batch * params_.out.batch_stride + m * params_.out.stride + n};
  }

  // A thread keeps to one vector of columns, and steps down the window.
  template <int Size>
  FP8_DEVICE void finish(Window window) {
    using Floats = Vector<float, Size>;
    const Output& out = params_.out;
    const bool swap_ab = params_.swap_ab;
    const uint32_t element = warpgroup_.thread() * Size;
    const int n = swap_ab ? element % kAtomRows : element % kChunkCols;
    const int step = kWarpgroupThreads * Size / (swap_ab ? kAtomRows : kChunkCols);
    if (n >= window.width) return;

    const float* a_scales = (swap_ab ? inputs_.col_scales : inputs_.row_scales) + window.m;
    const float* b_scales = (swap_ab ? inputs_.row_scales : inputs_.col_scales) + window.n;
    const Floats scales = reinterpret_cast<const Floats&>(b_scales[n]);
    const Floats bias = reinterpret_cast<const Floats&>(inputs_.bias[window.n + n]);
    const int pitch = swap_ab ? kSwappedPitch : kPitch;

#pragma unroll 1
    for (int top = swap_ab ? element / kAtomRows : element / kChunkCols; top < window.height;
         top += kBatch * step) {
      // A row past the window's end repeats its last, so only the stores need a condition.
      const auto row = [&](int b) { return min(top + b * step, window.height - 1); };
      Floats vectors[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        vectors[b] = reinterpret_cast<const Floats&>(buffer_[row(b) * pitch + n]);
#pragma unroll
        for (int i = 0; i < Size; ++i) {
          float& value = vectors[b].values[i];
          value = fmaf(value, a_scales[row(b)] * scales.values[i], bias.values[i]);
        }
      }
      writer_.write(vectors, window.first + n + top * out.stride, step * out.stride,
                    [&](int b) { return b == 0 || top + b * step < window.height; });
    }
  }

  const Params& params_;
  const EpilogueInputs<Config>& inputs_;
  float* const buffer_;
  const Warpgroup<Config> warpgroup_;
  OutputWriter writer_;
};

}  // namespace fp8::gemm::sm90

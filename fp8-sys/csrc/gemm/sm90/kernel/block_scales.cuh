// Scales that change along K. They pass through a ring in shared memory, and the consumers apply
// them as they promote each partial accumulator.
//
// The ring has an entry for each block of K, and no barriers of its own. Scales are row-major, so
// they arrive in chunks of four entries, 16 bytes for each row. A chunk completes on the barrier of
// the stage that holds its first block. The ring is at least three entries longer than the
// pipeline, so a free stage implies a free chunk, as long as chunks are used whole. Under split-K
// and with groups along K, a tile may start and end within one.
#pragma once

#include "gemm/sm90/kernel/tile.cuh"

namespace fp8::gemm::sm90 {

template <class Config, bool = Config::kBlockScaled>
struct ScaleRing {};

template <class Config>
struct ScaleRing<Config, true> {
  static constexpr int kChunks =
      ceil_div(Config::shape().max_stages() + kScaleChunk - 1, kScaleChunk);
  static constexpr int kRowUnit = Config::shape().row_scale_unit();
  static constexpr int kColUnit = Config::shape().col_scale_unit();
  static constexpr int kRowScales = Config::kRows / kRowUnit;
  static constexpr int kColScales = Config::kWeightOnly ? 0 : Config::kCols / kColUnit;

  struct Chunk {
    alignas(kLineBytes) float rows[kRowScales][kScaleChunk];
    alignas(kLineBytes) float cols[std::max(kColScales, 1)][kScaleChunk];
  } chunks[kChunks];

  FP8_DEVICE static uint32_t next_entry(uint32_t entry) {
    return entry + 1 == kChunks * kScaleChunk ? 0 : entry + 1;
  }
};

// A consumer's side of the ring. It adds partial accumulators to the f32 ones, with their scales.
template <class Config, bool = Config::kBlockScaled>
class Promoter {
 public:
  struct Factors {};

  FP8_DEVICE Promoter(const ScaleRing<Config>&, Warpgroup<Config>) {}
  FP8_DEVICE void start_chunk(int) {}
  FP8_DEVICE Factors fetch() { return {}; }
  FP8_DEVICE void skip() {}
  FP8_DEVICE static void add(float& accum, float partial, int, int, Factors) { accum += partial; }
};

template <class Config>
class Promoter<Config, true> {
  using Ring = ScaleRing<Config>;
  static constexpr bool kEachColumn = Ring::kColUnit == 1 && Ring::kColScales > 0;

 public:
  // A thread's scales for one block of K.
  struct Factors {
    float rows[Config::kAtoms][2];
    float cols[kEachColumn ? Config::kCols / 4 : Ring::kColScales + 1];
  };

  FP8_DEVICE Promoter(const Ring& ring, Warpgroup<Config> warpgroup)
      : ring_(ring), warpgroup_(warpgroup) {}

  // Moves to where TMA puts a tile's first block, which is in a chunk of its own.
  FP8_DEVICE void start_chunk(uint32_t block) {
    const uint32_t chunk = ceil_div(entry_, kScaleChunk);
    entry_ = (chunk == Ring::kChunks ? 0 : chunk) * kScaleChunk + block % kScaleChunk;
  }

  // Reads the next block's scales. Its stage must be full, and not yet released.
  FP8_DEVICE Factors fetch() {
    const auto& chunk = ring_.chunks[entry_ / kScaleChunk];
    const uint32_t block = entry_ % kScaleChunk;
    Factors factors;
#pragma unroll
    for (int i = 0; i < 2 * Config::kAtoms; ++i) {
      const int atom = warpgroup_.first_atom() + i / 2;
      const int row = atom * kAtomRows + warpgroup_.upper_row() + i % 2 * 8;
      factors.rows[i / 2][i % 2] = chunk.rows[Ring::kRowUnit == 1 ? row : atom][block];
    }
    if constexpr (Ring::kColScales > 0) {
#pragma unroll
      for (int i = 0; i < (kEachColumn ? Config::kCols / 4 : Ring::kColScales); ++i)
        factors.cols[i] =
            chunk.cols[kEachColumn ? i / 2 * 8 + warpgroup_.left_col() + i % 2 : i][block];
    }
    skip();
    return factors;
  }

  FP8_DEVICE void skip() { entry_ = Ring::next_entry(entry_); }

  // For register `i` of an atom.
  FP8_DEVICE static void add(float& accum, float partial, int atom, int i, const Factors& factors) {
    float scale = factors.rows[atom][i / 2 % 2];
    if constexpr (Ring::kColScales > 0)
      scale *= factors.cols[kEachColumn ? i / 4 * 2 + i % 2 : i / 4 * 8 / Ring::kColUnit];
    accum = fmaf(partial, scale, accum);
  }

 private:
  const Ring& ring_;
  const Warpgroup<Config> warpgroup_;
  uint32_t entry_ = 0;
};

}  // namespace fp8::gemm::sm90

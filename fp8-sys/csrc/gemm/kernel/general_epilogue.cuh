// The epilogue for any output type and alignment, and for split-K.
//
// Raw sums go through shared memory in chunks, laid out as the output is, so that threads can
// finish them in a short loop with coalesced stores. Under split-K each block of the cluster
// finishes a share of the tile, adding all the blocks' chunks in the order of their ranks.
#pragma once

#include "gemm/kernel/mainloop.cuh"
#include "gemm/kernel/output.cuh"

namespace fp8::gemm {

template <class K>
class GeneralEpilogue {
 public:
  FP8_DEVICE GeneralEpilogue(const Params& params, Shared<K>& shared, Group<K> group)
      : params_(params),
        facts_(shared.facts[group.team()]),
        group_(group),
        // A split tile is its block's only one, so the pipeline's stages are free to hold it.
        buffer_(is_split() ? shared.stage(0) + group.index * kChunks * kChunkBytes
                           : shared.staging[group.index]),
        writer_(params.out) {}

  FP8_DEVICE void store(const TileSums<K>& sums) {
    const int pass_chunks = is_split() ? kChunks : 1;
#pragma unroll 1
    for (int first = 0; first < kChunks; first += pass_chunks) {
      is_split() ? group_.sync_all_groups() : group_.sync();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (is_split() || chunk == first) stage(sums, chunk);
      }
      is_split() ? cute::cluster_sync() : group_.sync();
      if (params_.store == Store::kVectors) {
        finish<4>(first, first + pass_chunks);
      } else {
        finish<1>(first, first + pass_chunks);
      }
    }
    writer_.report_amax();
    // The peers may still be reading this block's memory.
    if (is_split()) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

 private:
  static constexpr int kChunks = K::shape().chunks();
  static constexpr int kSlabChunks = kChunks / K::kSlabs;
  static constexpr int kWidth = K::kCols < kChunkCols ? K::kCols : kChunkCols;
  static constexpr int kChunkSize = kSlabRows * kWidth;
  // Floats from one line to the next. The padding spreads a warp's writes over all banks.
  static constexpr int kPitch = kChunkCols + 8, kTransposedPitch = kSlabRows + 4;
  // The runs that a thread has in flight, as far as its registers and its share of a chunk allow.
  static constexpr int kBatch =
      kWidth == 8                                                           ? 1
      : kWidth == 16 || K::shape().is_light() || K::kSlabs * K::kCols > 256 ? 2
                                                                            : 4;

  // Where a run lies: in the staged chunks, and in the tile, along M and N.
  struct Position {
    const float* staged;
    int m, n;
    bool inside;
  };

  FP8_DEVICE bool is_split() const { return K::kTeams == 1 && params_.tiling.splits > 1; }

  FP8_DEVICE float* chunk_buffer(int chunk) const {
    return reinterpret_cast<float*>(buffer_ + (is_split() ? chunk * kChunkBytes : 0));
  }

  FP8_DEVICE void stage(const TileSums<K>& sums, int chunk) const {
    const int first = chunk % kSlabChunks * kChunkCols / 2;
    const float* values = sums[chunk / kSlabChunks].values + first;
    const int count = min(kChunkCols / 2, K::kCols / 2 - first);
    const int row = group_.warp() * 16 + group_.lane() / 4, col = group_.lane() % 4 * 2;
    if (params_.transposed) {
      float* corner = chunk_buffer(chunk) + col * kTransposedPitch + row;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        corner[(i / 4 * 8 + i % 2) * kTransposedPitch + i / 2 % 2 * 8] = values[i];
      }
    } else {
      float* corner = chunk_buffer(chunk) + row * kPitch + col;
#pragma unroll
      for (int i = 0; i < count; i += 2) {
        *reinterpret_cast<float2*>(&corner[i / 2 % 2 * 8 * kPitch + i / 4 * 8]) = {values[i],
                                                                                   values[i + 1]};
      }
    }
  }

  // `element` counts through this group's chunks, in the order of the output's memory.
  FP8_DEVICE Position locate(uint32_t element, uint32_t end, TileOrigin tile) const {
    const uint32_t chunk = element / kChunkSize, within = element % kChunkSize;
    const bool transposed = params_.transposed;
    const int chunk_row = transposed ? within % kSlabRows : within / kWidth;
    const int chunk_col = transposed ? within / kSlabRows : within % kWidth;
    const int row = (group_.first_slab() + chunk / kSlabChunks) * kSlabRows + chunk_row;
    const int col = chunk % kSlabChunks * kChunkCols + chunk_col;
    const int offset =
        transposed ? chunk_col * kTransposedPitch + chunk_row : chunk_row * kPitch + chunk_col;
    return {chunk_buffer(chunk) + offset, transposed ? col : row, transposed ? row : col,
            element < end && col < K::kCols && tile.row + row < params_.rows.size &&
                tile.col + col < params_.cols.size};
  }

  template <int Size>
  FP8_DEVICE void finish(int first_chunk, int end_chunk) {
    using Floats = Run<float, Size>;
    const Output& out = params_.out;
    const TileOrigin tile = facts_.origin;
    const int splits = is_split() ? params_.tiling.splits : 1;
    const int rank = is_split() ? cute::block_rank_in_cluster() : 0;
    const int step = splits * kGroupThreads * Size, end = end_chunk * kChunkSize;
    const auto index_of = [&](Position at) {
      const int m = at.m + (params_.transposed ? tile.col : tile.row);
      return m * out.stride + at.n + (params_.transposed ? tile.row : tile.col);
    };

#pragma unroll 1
    for (int element = first_chunk * kChunkSize + (rank * kGroupThreads + group_.thread()) * Size;
         element < end; element += kBatch * step) {
      Position at[kBatch];
      OldRun<Size> old[kBatch] = {};
      Floats totals[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        at[b] = locate(element + b * step, end, tile);
        if (at[b].inside && out.add) old[b].load(out, index_of(at[b]));
      }
      add_up(at, splits, totals);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (!at[b].inside) continue;
        const float* a_scales = params_.transposed ? facts_.col_scales : facts_.row_scales;
        const float* b_scales = params_.transposed ? facts_.row_scales : facts_.col_scales;
        const Floats scales = *reinterpret_cast<const Floats*>(&b_scales[at[b].n]);
        const Floats bias = *reinterpret_cast<const Floats*>(&facts_.bias[at[b].n]);
#pragma unroll
        for (int i = 0; i < Size; ++i) {
          float& value = totals[b].values[i];
          value = fmaf(value, a_scales[at[b].m] * scales.values[i], bias.values[i]);
          if (out.add) value += old[b].value(out, i);
        }
        writer_.write(index_of(at[b]), totals[b]);
      }
    }
  }

  template <int Size>
  FP8_DEVICE void add_up(const Position (&at)[kBatch], int splits,
                         Run<float, Size> (&totals)[kBatch]) const {
    using Floats = Run<float, Size>;
    if (splits == 1) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (at[b].inside) totals[b] = *reinterpret_cast<const Floats*>(at[b].staged);
      }
      return;
    }
    // A trip to a peer is slow, so a small batch visits several at once.
    constexpr int kPeers = 4 / kBatch;
#pragma unroll 1
    for (int first = 0; first < splits; first += kPeers) {
      Floats parts[kPeers][kBatch] = {};
#pragma unroll
      for (int i = 0; i < kPeers * kBatch; ++i) {
        const int peer = i / kBatch, b = i % kBatch;
        if (!at[b].inside || first + peer >= splits) continue;
        parts[peer][b] =
            *static_cast<const Floats*>(__cluster_map_shared_rank(at[b].staged, first + peer));
      }
#pragma unroll
      for (int i = 0; i < kPeers * kBatch * Size; ++i) {
        const int peer = i / (kBatch * Size), b = i / Size % kBatch;
        totals[b].values[i % Size] += parts[peer][b].values[i % Size];
      }
    }
  }

  const Params& params_;
  const TileFacts<K>& facts_;
  const Group<K> group_;
  uint8_t* const buffer_;
  Writer writer_;
};

}  // namespace fp8::gemm

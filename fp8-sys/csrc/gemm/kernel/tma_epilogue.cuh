// The fast epilogue, for aligned 16-bit output: scale in registers, then store boxes through TMA.
#pragma once

#include "common/numbers.cuh"
#include "gemm/kernel/mainloop.cuh"

namespace fp8::gemm {

template <class K, bool Transposed>
class TmaEpilogue {
 public:
  FP8_DEVICE TmaEpilogue(const Params& params, Shared<K>& shared, Group<K> group)
      : params_(params),
        facts_(shared.facts[group.team()]),
        staging_(shared.staging[group.index]),
        group_(group) {}

  FP8_DEVICE void store(const TileSums<K>& sums) const {
    // Read by every thread: a load by the sending one alone costs the whole kernel its uniform
    // registers.
    const Tile tile = facts_.tile;
    const int batch = params_.batch.packed ? 0 : tile.batch;
#pragma unroll
    for (int box = 0; box < K::kSlabs * kSlabBoxes; ++box) {
      const int slab = box / kSlabBoxes, col = box % kSlabBoxes * kBoxCols;
      const int row = (group_.first_slab() + slab) * kSlabRows;
      const int width = K::kCols - col < kBoxCols ? K::kCols - col : kBoxCols;
      uint8_t* buffer = staging_ + box % kBuffers * kBoxBytes;

      Pairs pairs;
      scale(sums[slab], row, col, width, pairs);
      // TMA must have read what the buffer held. A tile's first box cannot tell which that was.
      if (group_.thread() == 0) {
        box == 0 ? cute::tma_store_wait<0>() : cute::tma_store_wait<kBuffers - 1>();
      }
      group_.sync();
      stage(pairs, width, buffer);
      cute::tma_store_fence();
      group_.sync();
      if (group_.thread() == 0) send(buffer, width, tile.row + row, tile.col + col, batch);
    }
  }

 private:
  static constexpr int kSlabBoxes = ceil_div(K::kCols, kBoxCols);
  static constexpr int kBuffers = K::shape().box_buffers();
  // A thread's rounded values in a box: for each 8 columns, a pair in its upper and its lower row.
  using Pairs = uint32_t[kBoxCols / 8][2];

  FP8_DEVICE void scale(const Fragment<K::kCols>& sums, int first_row, int first_col, int width,
                        Pairs& pairs) const {
    const int upper_row = first_row + group_.warp() * 16 + group_.lane() / 4;
#pragma unroll
    for (int octet = 0; octet < width / 8; ++octet) {
      const int col = first_col + octet * 8 + group_.lane() % 4 * 2;
      const float2 col_scales = *reinterpret_cast<const float2*>(&facts_.col_scales[col]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = upper_row + half * 8;
        const float row_scale = facts_.row_scales[row];
        const float2 bias = Transposed ? float2{facts_.bias[row], facts_.bias[row]}
                                       : *reinterpret_cast<const float2*>(&facts_.bias[col]);
        const float* values = &sums.values[first_col / 2 + octet * 4 + half * 2];
        pairs[octet][half] =
            pack_halves(fmaf(values[0], row_scale * col_scales.x, bias.x),
                        fmaf(values[1], row_scale * col_scales.y, bias.y), params_.out.dtype);
      }
    }
  }

  // Writes 8×8 matrices, four at a time. Lane l gives the address of line l % 8 of matrix l / 8.
  FP8_DEVICE void stage(const Pairs& pairs, int width, uint8_t* buffer) const {
    const int lane = group_.lane();
    const int row_octet = group_.warp() * 2 + lane / 8 % 2;
#pragma unroll
    for (int octet = 0; octet < width / 8; octet += 2) {
      const int col_octet = octet + lane / 16;
      const int line = (Transposed ? col_octet : row_octet) * 8 + lane % 8;
      const int unit = Transposed ? row_octet : col_octet;
      // Lines of 128 bytes are swizzled. Shorter ones are packed.
      const int offset = Transposed || width == kBoxCols ? line * 128 + (unit ^ lane % 8) * 16
                                                         : line * width * 2 + unit * 16;
      auto& target = *reinterpret_cast<cute::uint128_t*>(buffer + offset);
      if (octet + 1 < width / 8) {
        using Store =
            std::conditional_t<Transposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
        Store::copy(pairs[octet][0], pairs[octet][1], pairs[octet + 1][0], pairs[octet + 1][1],
                    target);
      } else {
        using Store =
            std::conditional_t<Transposed, cute::SM90_U16x4_STSM_T, cute::SM90_U32x2_STSM_N>;
        Store::copy(pairs[octet][0], pairs[octet][1], target);
      }
    }
  }

  FP8_DEVICE void send(const uint8_t* buffer, int width, int row, int col, int batch) const {
    const CUtensorMap* map = width == kBoxCols ? &params_.out_map : &params_.out_edge_map;
    cute::SM90_TMA_STORE_3D::copy(map, buffer, Transposed ? row : col, Transposed ? col : row,
                                  batch);
    cute::tma_store_arrive();
  }

  const Params& params_;
  const TileFacts<K>& facts_;
  uint8_t* const staging_;
  const Group<K> group_;
};

}  // namespace fp8::gemm

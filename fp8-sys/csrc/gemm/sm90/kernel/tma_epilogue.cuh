// The fast epilogue, for aligned 16-bit output: scale in registers, then store boxes through TMA.
#pragma once

#include "common/numbers.cuh"
#include "gemm/sm90/kernel/mainloop.cuh"

namespace fp8::gemm::sm90 {

template <class Config, bool SwapAB>
class TmaEpilogue {
 public:
  FP8_DEVICE TmaEpilogue(const Params& params, SharedStorage<Config>& shared,
                         Warpgroup<Config> warpgroup)
      : params_(params),
        inputs_(shared.inputs[warpgroup.team()]),
        staging_(shared.staging[warpgroup.index]),
        warpgroup_(warpgroup) {}

  FP8_DEVICE void store(const Accumulators<Config>& accum) const {
    // Every thread reads the tile. If only the storing thread did, ptxas would stop keeping the
    // mainloop's addresses in uniform registers.
    const Tile tile = inputs_.tile;
    const int batch = params_.batch.contiguous ? 0 : tile.batch;
#pragma unroll
    for (int box = 0; box < Config::kAtoms * kAtomBoxes; ++box) {
      const int atom = box / kAtomBoxes, col = box % kAtomBoxes * kBoxCols;
      const int row = (warpgroup_.first_atom() + atom) * kAtomRows;
      const int width = Config::kCols - col < kBoxCols ? Config::kCols - col : kBoxCols;
      uint8_t* buffer = staging_ + box % kBuffers * kBoxBytes;

      Pairs pairs;
      scale(accum[atom], row, col, width, pairs);
      // TMA must have finished reading this buffer. A tile's first box does not know which buffer
      // the previous tile used last, so it waits for all stores.
      if (warpgroup_.thread() == 0) {
        box == 0 ? cute::tma_store_wait<0>() : cute::tma_store_wait<kBuffers - 1>();
      }
      warpgroup_.sync();
      stage(pairs, width, buffer);
      cute::tma_store_fence();
      warpgroup_.sync();
      if (warpgroup_.thread() == 0) send(buffer, width, tile.row + row, tile.col + col, batch);
    }
  }

 private:
  static constexpr int kAtomBoxes = ceil_div(Config::kCols, kBoxCols);
  static constexpr int kBuffers = Config::shape().box_buffers();
  // A thread's rounded values in a box: for each 8 columns, a pair in its upper and its lower row.
  using Pairs = uint32_t[kBoxCols / 8][2];

  FP8_DEVICE void scale(const Fragment<Config::kCols>& accum, int first_row, int first_col,
                        int width, Pairs& pairs) const {
    const int upper_row = first_row + warpgroup_.warp() * 16 + warpgroup_.lane() / 4;
#pragma unroll
    for (int octet = 0; octet < width / 8; ++octet) {
      const int col = first_col + octet * 8 + warpgroup_.lane() % 4 * 2;
      const float2 col_scales = *reinterpret_cast<const float2*>(&inputs_.col_scales[col]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = upper_row + half * 8;
        const float row_scale = inputs_.row_scales[row];
        const float2 bias = SwapAB ? float2{inputs_.bias[row], inputs_.bias[row]}
                                   : *reinterpret_cast<const float2*>(&inputs_.bias[col]);
        const float* values = &accum.values[first_col / 2 + octet * 4 + half * 2];
        pairs[octet][half] =
            pack_halves(fmaf(values[0], row_scale * col_scales.x, bias.x),
                        fmaf(values[1], row_scale * col_scales.y, bias.y), params_.out.dtype);
      }
    }
  }

  // Writes 8×8 matrices, four at a time. Lane l gives the address of line l % 8 of matrix l / 8.
  FP8_DEVICE void stage(const Pairs& pairs, int width, uint8_t* buffer) const {
    const int lane = warpgroup_.lane();
    const int row_octet = warpgroup_.warp() * 2 + lane / 8 % 2;
#pragma unroll
    for (int octet = 0; octet < width / 8; octet += 2) {
      const int col_octet = octet + lane / 16;
      const int line = (SwapAB ? col_octet : row_octet) * 8 + lane % 8;
      const int unit = SwapAB ? row_octet : col_octet;
      // Lines of 128 bytes are swizzled. Shorter ones are packed.
      const int offset = SwapAB || width == kBoxCols ? line * 128 + (unit ^ lane % 8) * 16
                                                     : line * width * 2 + unit * 16;
      auto& target = *reinterpret_cast<cute::uint128_t*>(buffer + offset);
      if (octet + 1 < width / 8) {
        using Store = std::conditional_t<SwapAB, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
        Store::copy(pairs[octet][0], pairs[octet][1], pairs[octet + 1][0], pairs[octet + 1][1],
                    target);
      } else {
        using Store = std::conditional_t<SwapAB, cute::SM90_U16x4_STSM_T, cute::SM90_U32x2_STSM_N>;
        Store::copy(pairs[octet][0], pairs[octet][1], target);
      }
    }
  }

  FP8_DEVICE void send(const uint8_t* buffer, int width, int row, int col, int batch) const {
    const CUtensorMap* map = width == kBoxCols ? &params_.out_map : &params_.out_edge_map;
    cute::SM90_TMA_STORE_3D::copy(map, buffer, SwapAB ? row : col, SwapAB ? col : row, batch);
    cute::tma_store_arrive();
  }

  const Params& params_;
  const EpilogueInputs<Config>& inputs_;
  uint8_t* const staging_;
  const Warpgroup<Config> warpgroup_;
};

}  // namespace fp8::gemm::sm90

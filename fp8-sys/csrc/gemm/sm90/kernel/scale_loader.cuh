// Two ways to fill the ring of block scales.
//
// Where each row of scales consists of whole, aligned chunks, the producer adds them to its loads.
// Otherwise the epilogue-load warp copies them one by one, which costs about 6% of the GEMM's
// speed: its instructions take issue slots from the consumers' promotion.
#pragma once

#include "gemm/sm90/kernel/shared.cuh"

namespace fp8::gemm::sm90 {

// Loads one side's part of the chunk that starts at `block`, through TMA.
template <int Unit, int Run, int Count>
FP8_DEVICE void load_scales(const CUtensorMap& map, const Operand& operand, int batch, int origin,
                            int block, float (&target)[Count][kScaleChunk], uint64_t* barrier) {
  if constexpr (Unit == 1) {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kEvictNormal, target, block, origin,
                                 operand.scales_stride ? batch : 0);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = operand_row<Run>(origin, i * Unit, operand.size);
      cute::SM90_BULK_COPY_G2S::copy(operand.scales_of(batch) + operand.scale_index(row) + block,
                                     barrier, target[i], sizeof target[i]);
    }
  }
}

// Returns the bytes that `barrier` is to expect.
template <class Config>
FP8_DEVICE int load_scale_chunk(const Params& params, const Tile& tile, int block,
                                typename ScaleRing<Config>::Chunk& chunk, uint64_t* barrier) {
  using Ring = ScaleRing<Config>;
  load_scales<Ring::kRowUnit, Config::kRows>(params.row_scales_map, params.rows, tile.batch,
                                             tile.row, block, chunk.rows, barrier);
  if constexpr (Ring::kColScales > 0)
    load_scales<Ring::kColUnit, Config::kOutCols>(params.col_scales_map, params.cols, tile.batch,
                                                  tile.col, block, chunk.cols, barrier);
  return (Ring::kRowScales + Ring::kColScales) * kScaleChunk * sizeof(float);
}

// For scales at any alignment. A chunk may then hold the end of one tile and the start of the next.
template <class Config>
class ScaleCopier {
 public:
  FP8_DEVICE ScaleCopier(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  // The whole warp follows the producer through the stages, and arrives on each.
  FP8_DEVICE void copy(const Work& work) {
    const auto& [tile, k] = work;
    using Ring = ScaleRing<Config>;
#pragma unroll 1
    for (int block = k.begin; block < k.end; ++block) {
      wait_until_empty();
      if (block == k.begin || entry_ % kScaleChunk == 0) {
        auto& chunk = shared_.scales.chunks[entry_ / kScaleChunk];
        copy_side<Ring::kRowUnit, Config::kRows>(params_.rows, work, tile.row, block, chunk.rows);
        if constexpr (Ring::kColScales > 0)
          copy_side<Ring::kColUnit, Config::kOutCols>(params_.cols, work, tile.col, block,
                                                      chunk.cols);
        asm volatile("cp.async.wait_all;" ::: "memory");
      }
      entry_ = Ring::next_entry(entry_);
      arrive();
    }
  }

  // The stages of old values have no scales. They may only become free once the epilogue has
  // started.
  FP8_DEVICE void pass_old_stages() {
#pragma unroll 1
    for (int i = 0; i < params_.old_stages; ++i) wait_until_empty(), arrive();
  }

 private:
  FP8_DEVICE void wait_until_empty() const {
    shared_.stage_empty[state_.stage].wait(state_.phase ^ 1);
  }

  FP8_DEVICE void arrive() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) shared_.stage_full[state_.stage].arrive();
    state_.advance(params_.tiling.stages);
  }

  // Neighbouring lanes take neighbouring blocks of K. A block of zeros gets scales of zero.
  template <int Unit, int Run, int Count>
  FP8_DEVICE void copy_side(const Operand& operand, const Work& work, int origin, int first_block,
                            float (&target)[Count][kScaleChunk]) const {
    const int lane = threadIdx.x % kWarpSize, ahead = lane % kScaleChunk;
    const int column = entry_ % kScaleChunk + ahead;
    if (column >= kScaleChunk || first_block + ahead >= work.k.end) return;
    const int bytes = work.is_all_zeros(params_) ? 0 : sizeof(float);
    const float* scales = operand.scales_of(work.tile.batch) + (bytes ? first_block + ahead : 0);
#pragma unroll 2
    for (int i = lane / kScaleChunk; i < Count; i += kWarpSize / kScaleChunk) {
      asm volatile(
          "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
              cute::cast_smem_ptr_to_uint(&target[i][column])),
          "l"(scales + operand.scale_index(operand_row<Run>(origin, i * Unit, operand.size))),
          "r"(bytes));
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  PipelineState state_;
  uint32_t entry_ = 0;
};

}  // namespace fp8::gemm::sm90

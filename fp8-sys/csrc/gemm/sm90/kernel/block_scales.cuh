// Scales that change along K. The epilogue-load warp copies them into a ring of their own, a few
// blocks of K at a time, and the consumers apply them as they promote each partial accumulator.
//
// They need no TMA, so they can lie in plain row-major order, at any alignment.
#pragma once

#include "gemm/sm90/kernel/scheduler.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
class ScaleFeeder {
 public:
  FP8_DEVICE ScaleFeeder(const Params& params, SharedStorage<Config>& shared)
      : params_(params), ring_(shared.scales) {}

  FP8_DEVICE void feed(const Tile& tile) {
    const KRange k(params_);
#pragma unroll 1
    for (int block = k.begin; block < k.end; block += kScaleBlocks) {
      auto& slot = ring_.slots[state_.stage];
      ring_.empty[state_.stage].wait(state_.phase ^ 1);
      copy(params_.rows, tile.batch, tile.row, block, slot.rows);
      copy(params_.cols, tile.batch, tile.col, block, slot.cols);
      __syncwarp();
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&ring_.full[state_.stage]));
      state_.advance(ring_.kSlots);
    }
  }

  // A thread must outlive its copies.
  FP8_DEVICE static void drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  // Neighbouring lanes take neighbouring blocks of K. Stale scales only reach values that are not
  // stored.
  template <class Side>
  FP8_DEVICE void copy(const Operand& operand, int batch, int origin, int first_block,
                       Side& side) const {
    constexpr int kLinesAtOnce = kWarpSize / kScaleBlocks;
    const int lane = threadIdx.x % kWarpSize, block = lane % kScaleBlocks;
    if (first_block + block >= params_.tiling.k_blocks) return;
    const float* scales = operand.scales_of(batch) + first_block + block;
    const int lines = min(Side::kLines, ceil_div(max(operand.size - origin, 0), Side::kUnit));
#pragma unroll(Config::shape().scales == Scales::k1D1D ? 2 : 4)
    for (int line = lane / kScaleBlocks; line < lines; line += kLinesAtOnce) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&side.values[block][line])),
                   "l"(scales + operand.scale_index(origin + line * Side::kUnit)));
    }
  }

  const Params& params_;
  ScaleRing<Config>& ring_;
  PipelineState state_;
};

// Adds a warpgroup's partial accumulators to its f32 ones, for each block of K and each atom.
template <class Config, bool = Config::kBlockScaled>
class Promoter {
 public:
  struct Factors {};

  FP8_DEVICE Promoter(SharedStorage<Config>&, Warpgroup<Config>) {}
  FP8_DEVICE Factors fetch(int) { return {}; }
  FP8_DEVICE void add(Fragment<Config::kCols>& accum, const Fragment<Config::kCols>& partial,
                      Factors) {
    accum.add(partial);
  }
  FP8_DEVICE void end_block() {}
  FP8_DEVICE void end_tile() {}
};

template <class Config>
class Promoter<Config, true> {
  using Rows = typename ScaleRing<Config>::Rows;
  using Cols = typename ScaleRing<Config>::Cols;

 public:
  // The scales that are few enough to be held in registers while the wgmma runs.
  struct Factors {
    float rows[2], cols[Cols::kUnit == 1 ? 1 : Cols::kLines];
  };

  FP8_DEVICE Promoter(SharedStorage<Config>& shared, Warpgroup<Config> warpgroup)
      : ring_(shared.scales), warpgroup_(warpgroup) {}

  FP8_DEVICE Factors fetch(int atom) {
    if (atom == 0 && block_ == 0) ring_.full[state_.stage].wait(state_.phase);
    const auto& slot = ring_.slots[state_.stage];
    const int tile_atom = warpgroup_.first_atom() + atom;
    const int upper_row = tile_atom * kAtomRows + warpgroup_.warp() * 16 + warpgroup_.lane() / 4;
    Factors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors.rows[half] =
          slot.rows.values[block_][Rows::kUnit == 1 ? upper_row + half * 8 : tile_atom];
    }
    if constexpr (Cols::kUnit > 1) {
#pragma unroll
      for (int i = 0; i < Cols::kLines; ++i) factors.cols[i] = slot.cols.values[block_][i];
    }
    return factors;
  }

  FP8_DEVICE void add(Fragment<Config::kCols>& accum, const Fragment<Config::kCols>& partial,
                      const Factors& factors) {
#pragma unroll
    for (int octet = 0; octet < Config::kCols / 8; ++octet) {
      const float2 cols = col_scales(octet, factors);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = factors.rows[i / 2] * (i % 2 == 0 ? cols.x : cols.y);
        float& sum = accum.values[octet * 4 + i];
        sum = fmaf(partial.values[octet * 4 + i], scale, sum);
      }
    }
  }

  FP8_DEVICE void end_block() {
    if (++block_ == kScaleBlocks) release_slot();
  }

  FP8_DEVICE void end_tile() {
    if (block_ != 0) release_slot();
  }

 private:
  // Of this thread's two columns among these eight.
  FP8_DEVICE float2 col_scales(int octet, const Factors& factors) const {
    if constexpr (Cols::kUnit == 1) {
      const float* scales = ring_.slots[state_.stage].cols.values[block_];
      return reinterpret_cast<const float2*>(scales)[octet * 4 + warpgroup_.lane() % 4];
    } else {
      const float scale = factors.cols[octet * 8 / Cols::kUnit];
      return {scale, scale};
    }
  }

  FP8_DEVICE void release_slot() {
    __syncwarp();
    if (warpgroup_.lane() == 0) ring_.empty[state_.stage].arrive();
    state_.advance(ring_.kSlots);
    block_ = 0;
  }

  ScaleRing<Config>& ring_;
  const Warpgroup<Config> warpgroup_;
  PipelineState state_;
  int block_ = 0;  // Within the slot.
};

}  // namespace fp8::gemm::sm90

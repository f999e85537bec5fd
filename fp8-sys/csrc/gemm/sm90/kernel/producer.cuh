// The producer: one thread that keeps the pipeline's stages full, through TMA.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/kernel/old_values.cuh"
#include "gemm/sm90/kernel/scale_loader.cuh"
#include "gemm/sm90/kernel/scheduler.cuh"

namespace fp8::gemm::sm90 {

// The rows of an operand's tile that this block loads, and multicasts to the blocks that share it.
struct Slice {
  int first, rows;
  uint16_t receivers;  // A bit for each of those blocks.

  // `blocks` is 1, 2 or 4, so half of it is its logarithm.
  FP8_DEVICE Slice(int all_rows, int blocks, int rank, int receivers)
      : first(rank * (all_rows >> blocks / 2)),
        rows(all_rows >> blocks / 2),
        receivers(receivers) {}
};

// Completes a block of K that has only one panel. Its metadata keeps positions 0 and 1.
struct alignas(16) ZeroPanel {
  uint8_t bytes[sparse::kPanelBytes] = {};

  constexpr ZeroPanel() {
    for (int i = sparse::kValueBytes; i < sparse::kPanelBytes; ++i) bytes[i] = 0x44;
  }
};
static __device__ const ZeroPanel kZeroPanel;

template <class Config>
class Producer {
 public:
  FP8_DEVICE Producer(const Params& params, SharedStorage<Config>& shared)
      : params_(params),
        shared_(shared),
        position_(params.tiling),
        rows_(Config::kRows, params.tiling.cluster_cols, position_.col,
              params.row_receivers << position_.row),
        cols_(Config::kCols, params.tiling.cluster_rows, position_.row,
              params.col_receivers << position_.col * params.tiling.cluster_rows) {}

  // Warms the caches, and keeps the memory bus busy between two kernels. It is only a hint: if the
  // previous kernel is still writing B, the loads see its values all the same.
  FP8_DEVICE void prefetch() const {
    if constexpr (!Config::kSparse) cute::prefetch_tma_descriptor(&params_.row_map);
    cute::prefetch_tma_descriptor(&params_.col_map);
    if constexpr (Config::kBlockScaled) {
      using Ring = ScaleRing<Config>;
      if (params_.tma_scales && Ring::kRowUnit == 1)
        cute::prefetch_tma_descriptor(&params_.row_scales_map);
      if (params_.tma_scales && Ring::kColScales == Config::kCols)
        cute::prefetch_tma_descriptor(&params_.col_scales_map);
    }

    // The clusters of the first band that read these weights take turns along K. If one asked for
    // them all, its own loads would queue behind those requests, and hold up the whole launch.
    if (params_.prefetch_stages == 0) return;
    const auto [first, k] = find_regular_work(params_, 0);
    const Tile tile = locate_tile<Config>(params_, position_, first);
    const int m = params_.swap_ab ? tile.col - position_.col * Config::kCols
                                  : tile.row - position_.row * Config::kRows;
    const int turn = params_.by.cluster_m.quotient(m + params_.by.cluster_m.value - 1);
    const int turns = min(params_.tiling.band, params_.tiling.m_tiles);
    if (turn >= turns) return;
    const int batch = tile.batch * (params_.swap_ab ? params_.rows : params_.cols).batch_step;
    const int end = min(k.end * kBlockStages, k.begin * kBlockStages + params_.prefetch_stages);
#pragma unroll 1
    for (int step = k.begin * kBlockStages + turn; step < end; step += turns) {
      if constexpr (Config::kSparse) {
        for_each_panel<true>(tile, step, [](const uint8_t* panel, int) {
          cute::SM90_BULK_COPY_G2S::PREFETCH::copy(panel, sparse::kPanelBytes);
        });
      } else if constexpr (Config::kGated) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&params_.col_map, step * kStageK,
                                               tile.col + cols_.first % Config::kOutCols,
                                               cols_.first / Config::kOutCols, batch);
      } else {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(
            params_.swap_ab ? &params_.row_map : &params_.col_map, step * kStageK,
            params_.swap_ab ? tile.row + rows_.first : tile.col + cols_.first, batch);
      }
    }
  }

  FP8_DEVICE void run() {
    const Tiling& tiling = params_.tiling;
    PipelineState state;
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      const Work work = next_work<Config, Caller::kThread>(params_, shared_.queue, turn);
      if (!work.exists()) break;
      load(work, state);
    }
    // Any sooner, and the next kernel's prefetch would compete with our loads for bandwidth.
    release_next_kernel();

    // The peers' consumers arrive on this block's barriers, so it must outlive their last arrival.
    if (tiling.multicast_blocks() == 1) return;
#pragma unroll 1
    for (int i = 0; i < tiling.stages; ++i) {
      wait_until_empty(state);
      state.advance(tiling.stages);
    }
  }

 private:
  static constexpr int kStageK = Config::shape().stage_k(),
                       kBlockStages = Config::shape().block_stages();

  FP8_DEVICE void load(const Work& work, PipelineState& state) {
    const bool rows = params_.tiling.cluster_cols > 1, cols = params_.tiling.cluster_rows > 1;
    wait_for_previous_kernel();
    const bool claims = is_grouped<Config>(params_) && params_.claims_tiles();
    KRange k{work.k.begin, claims ? max(work.k.end - kClaimLead, work.k.begin) : work.k.end};
#pragma unroll 1
    for (;; k = {k.end, work.k.end}) {
      // Small tiles are bound by how fast this thread issues loads, so its loop has no branch.
      if (rows) {
        cols ? load_range<true, true>(work, k, state) : load_range<true, false>(work, k, state);
      } else {
        cols ? load_range<false, true>(work, k, state) : load_range<false, false>(work, k, state);
      }
      if (Config::kSparse || k.end == work.k.end) break;
      shared_.queue.ask_for_more();
    }
    load_old_stages(work.tile, state);
  }

  FP8_DEVICE void load_old_stages(const Tile& tile, PipelineState& state) const {
#pragma unroll 1
    for (int i = 0; i < params_.old_stages; ++i) {
      wait_until_empty(state);
      shared_.stage_full[state.stage].arrive_and_expect_tx(load_old_values<Config>(
          params_, tile, i, shared_.stage(state.stage), full_barrier(state.stage)));
      state.advance(params_.tiling.stages);
    }
  }

  template <bool MulticastRows, bool MulticastCols>
  FP8_DEVICE void load_range(const Work& work, KRange k, PipelineState& state) {
#pragma unroll 1
    for (int step = k.begin * kBlockStages; step < k.end * kBlockStages; ++step) {
      wait_until_empty(state);
      load_stage<MulticastRows, MulticastCols>(work.tile, step, state.stage);
      // The count includes what the peers send. Bytes may arrive before they are expected.
      int bytes = params_.stage_load_bytes;
      if constexpr (Config::kBlockScaled) {
        if (params_.tma_scales && (step % kScaleChunk == 0 || step == work.k.begin))
          bytes += load_next_chunk(work, step, state);
      }
      shared_.stage_full[state.stage].arrive_and_expect_tx(bytes);
      state.advance(params_.tiling.stages);
    }
  }

  // Loads the block scales from `step` on, and returns their bytes.
  FP8_DEVICE int load_next_chunk(const Work& work, int step, PipelineState state) {
    using Ring = ScaleRing<Config>;
    const int first = step - step % kScaleChunk;
    if constexpr (Config::shape().scales == Scales::k1D1D) {
      // If the newer chunks serve few blocks, the oldest may still be in use. Its last stage tells.
      constexpr uint32_t kNewer = (1 << (Ring::kChunks - 1) * kScaleChunk) - 1;
      if (const int ahead = params_.tiling.stages - 1 - __popc(used_entries_ & kNewer); ahead > 0) {
        PipelineState last_user = state;
        last_user.skip(ahead, params_.by.stages);
        wait_until_empty(last_user);
      }
      const int blocks = min(first + kScaleChunk, work.k.end) - step;
      used_entries_ = used_entries_ << kScaleChunk | ((1 << blocks) - 1);
    }
    auto& chunk = shared_.scales.chunks[chunk_];
    if (++chunk_ == Ring::kChunks) chunk_ = 0;
    return load_scale_chunk<Config>(params_, work.tile, first, chunk, full_barrier(state.stage));
  }

  FP8_DEVICE void wait_until_empty(PipelineState state) const {
    shared_.stage_empty[state.stage].wait(state.phase ^ 1);
  }

  FP8_DEVICE uint64_t* full_barrier(int stage) const {
    return reinterpret_cast<uint64_t*>(&shared_.stage_full[stage]);
  }

  // `step` counts along K, in stages.
  template <bool MulticastRows, bool MulticastCols>
  FP8_DEVICE void load_stage(const Tile& tile, int step, int stage) const {
    uint64_t* const barrier = full_barrier(stage);
    uint8_t* const atoms = shared_.stage(stage);
    if constexpr (Config::kSparse) {
      for_each_panel<MulticastRows>(tile, step, [&](const uint8_t* panel, int atom) {
        load_panel<MulticastRows>(panel, atoms + atom * sparse::kPanelBytes, barrier);
      });
    } else {
      load_box<MulticastRows, kStageK>(params_.row_map, params_.rows, rows_,
                                       {step * kStageK, tile.row, tile.batch}, atoms, barrier);
    }
    uint8_t* const lines = atoms + Config::shape().row_bytes();
    if constexpr (Config::kGated) {
      load_halves<MulticastCols>(tile, step, lines, barrier);
    } else {
#pragma unroll
      for (int line = 0; line < Config::shape().col_lines(); ++line) {
        const int k = step * kStageK + line * kStageK / Config::shape().col_lines();
        load_box<MulticastCols, kLineBytes>(params_.col_map, params_.cols, cols_,
                                            {k, tile.col, tile.batch},
                                            lines + line * Config::kCols * kLineBytes, barrier);
      }
    }
  }

  struct Corner {
    int k, row, batch;
  };

  template <bool Multicast, int Pitch>
  FP8_DEVICE void load_box(const CUtensorMap& map, const TiledOperand& operand, Slice slice,
                           Corner at, uint8_t* lines, uint64_t* barrier) const {
    const int batch = at.batch * operand.batch_step;
    if constexpr (Multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, slice.receivers, operand.cache_hint,
                                             lines + slice.first * Pitch, at.k,
                                             at.row + slice.first, batch);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, operand.cache_hint, lines, at.k, at.row, batch);
    }
  }

  // The map of a gated B has an axis for its halves, so one box holds rows of both.
  template <bool Multicast>
  FP8_DEVICE void load_halves(const Tile& tile, int step, uint8_t* lines, uint64_t* barrier) const {
    const TiledOperand& b = params_.cols;
    const int k = step * kStageK, batch = tile.batch * b.batch_step;
    if constexpr (Multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&params_.col_map, barrier, cols_.receivers,
                                             b.cache_hint, lines + cols_.first * kLineBytes, k,
                                             tile.col + cols_.first % Config::kOutCols,
                                             cols_.first / Config::kOutCols, batch);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&params_.col_map, barrier, b.cache_hint, lines, k, tile.col, 0,
                                   batch);
    }
  }

  // Visits the panels of this block's slice. Past the matrix's edge, the last panel repeats.
  template <bool Multicast, class Visit>
  FP8_DEVICE void for_each_panel(const Tile& tile, int step, Visit visit) const {
    const uint32_t last = uint32_t(params_.rows.size - 1) / kAtomRows;
#pragma unroll
    for (int row = 0; row < Config::kRows; row += kAtomRows) {
      if (Multicast && row >= rows_.rows) break;
      const uint32_t atom = uint32_t((Multicast ? rows_.first : 0) + row) / kAtomRows;
      const uint64_t panel_row = min(uint32_t(tile.row) / kAtomRows + atom, last);
      const uint8_t* panel =
          params_.panels + (panel_row * params_.panels_per_row + step) * sparse::kPanelBytes;
      if constexpr (kBlockStages > 1)
        panel = step < params_.panels_per_row ? panel : kZeroPanel.bytes;
      visit(panel, atom);
    }
  }

  // CuTe's bulk copy has neither a multicast form nor a cache hint.
  template <bool Multicast>
  FP8_DEVICE void load_panel(const uint8_t* panel, uint8_t* target, uint64_t* barrier) const {
    const uint32_t to = cute::cast_smem_ptr_to_uint(target);
    const uint32_t signal = cute::cast_smem_ptr_to_uint(barrier);
    if constexpr (!Multicast) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(to),
          "l"(panel), "n"(sparse::kPanelBytes), "r"(signal), "l"(params_.rows.cache_hint)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
          "l"(panel), "n"(sparse::kPanelBytes), "r"(signal), "h"(rows_.receivers),
          "l"(params_.rows.cache_hint)
          : "memory");
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const ClusterPosition position_;
  const Slice rows_, cols_;
  uint32_t chunk_ = 0;  // Where the next block scales go in their ring.
  // A bit for each of the ring's entries that serves a block, with the newest chunk's lowest.
  uint32_t used_entries_ = ~0u;
};

}  // namespace fp8::gemm::sm90

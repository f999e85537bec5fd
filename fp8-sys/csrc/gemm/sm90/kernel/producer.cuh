// The producer: one thread that keeps the pipeline's stages full, through TMA.
#pragma once

#include "common/pdl.cuh"
#include "gemm/sm90/kernel/scheduler.cuh"

namespace fp8::gemm::sm90 {

// The rows of an operand's tile that this block loads, and multicasts to the blocks that share it.
struct Slice {
  int first, rows;

  // `blocks` is 1, 2 or 4, so half of it is its logarithm.
  FP8_DEVICE Slice(int all_rows, int blocks, int rank)
      : first(rank * (all_rows >> blocks / 2)), rows(all_rows >> blocks / 2) {}
};

template <class Config>
class Producer {
 public:
  FP8_DEVICE Producer(const Params& params, SharedStorage<Config>& shared)
      : params_(params),
        shared_(shared),
        position_(params.tiling),
        k_(params),
        rows_(Config::kRows, params.tiling.cluster_cols, position_.col),
        cols_(Config::kCols, params.tiling.cluster_rows, position_.row),
        whole_cluster_((1 << params.tiling.multicast_blocks()) - 1) {}

  // Warms the caches, and keeps the memory bus busy between two kernels. It is only a hint: if the
  // previous kernel is still writing B, the loads see its values all the same.
  FP8_DEVICE void prefetch() const {
    if constexpr (!Config::kSparse) cute::prefetch_tma_descriptor(&params_.row_map);
    cute::prefetch_tma_descriptor(&params_.col_map);

    // Of the clusters that read these weights, only the first along M asks for them.
    if (params_.prefetch_blocks == 0) return;
    const Tile tile =
        locate_tile<Config>(params_, position_, find_in_batch(params_, first_cluster_tile()));
    const int m = params_.swap_ab ? tile.col - position_.col * Config::kCols
                                  : tile.row - position_.row * Config::kRows;
    if (m > 0) return;
    const int batch = tile.batch * (params_.swap_ab ? params_.rows : params_.cols).batch_step;
    const int end = min(k_.end, k_.begin + params_.prefetch_blocks);
#pragma unroll 1
    for (int block = k_.begin; block < end; ++block) {
      if constexpr (Config::kSparse) {
        for_each_panel<true>(tile, block, [](const uint8_t* panel, int) {
          cute::SM90_BULK_COPY_G2S::PREFETCH::copy(panel, sparse::kPanelBytes);
        });
      } else {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(
            params_.swap_ab ? &params_.row_map : &params_.col_map, block * kBlockK,
            params_.swap_ab ? tile.row + rows_.first : tile.col + cols_.first, batch);
      }
    }
  }

  // The whole warp finds the tiles, and one thread of it loads them.
  FP8_DEVICE void run() const {
    const Tiling& tiling = params_.tiling;
    PipelineState state;
    for_each_tile<Config>(params_, [&](const Tile& tile) {
      wait_for_previous_kernel();
      if (cute::elect_one_sync()) {
        // Small tiles are bound by how fast this thread issues loads, so its loop has no branch.
        if (tiling.cluster_cols > 1) {
          load_tile<true, false>(tile, state);
        } else if (tiling.cluster_rows > 1) {
          load_tile<false, true>(tile, state);
        } else {
          load_tile<false, false>(tile, state);
        }
      }
      __syncwarp();
      state.skip(k_.size(), params_.by.stages);
    });
    // Any sooner, and the next kernel's prefetch would compete with our loads for bandwidth.
    release_next_kernel();

    // The peers' consumers arrive on this block's barriers, so it must outlive their last arrival.
    if (tiling.multicast_blocks() == 1) return;
#pragma unroll 1
    for (int i = 0; i < tiling.stages; ++i) {
      shared_.stage_empty[state.stage].wait(state.phase ^ 1);
      state.advance(tiling.stages);
    }
  }

 private:
  template <bool MulticastRows, bool MulticastCols>
  FP8_DEVICE void load_tile(const Tile& tile, PipelineState state) const {
#pragma unroll 1
    for (int block = k_.begin; block < k_.end; ++block) {
      TransactionBarrier& full = shared_.stage_full[state.stage];
      auto* barrier = reinterpret_cast<uint64_t*>(&full);
      uint8_t* atoms = shared_.stage(state.stage);
      shared_.stage_empty[state.stage].wait(state.phase ^ 1);
      if constexpr (Config::kSparse) {
        for_each_panel<MulticastRows>(tile, block, [&](const uint8_t* panel, int atom) {
          load_panel<MulticastRows>(panel, atoms + atom * sparse::kPanelBytes, barrier);
        });
      } else {
        load_box<MulticastRows>(params_.row_map, params_.rows, rows_,
                                {block * kBlockK, tile.row, tile.batch}, atoms, barrier);
      }
#pragma unroll
      for (int line = 0; line < Config::shape().col_lines(); ++line) {
        const int k = block * kBlockK + line * kBlockK / Config::shape().col_lines();
        load_box<MulticastCols>(
            params_.col_map, params_.cols, cols_, {k, tile.col, tile.batch},
            atoms + Config::shape().row_bytes() + line * Config::kCols * kBlockK, barrier);
      }
      // The count includes what the peers send. Bytes may arrive before they are expected.
      full.arrive_and_expect_tx(params_.stage_load_bytes);
      state.advance(params_.tiling.stages);
    }
  }

  struct Corner {
    int k, row, batch;
  };

  template <bool Multicast>
  FP8_DEVICE void load_box(const CUtensorMap& map, const TiledOperand& operand, Slice slice,
                           Corner at, uint8_t* lines, uint64_t* barrier) const {
    const int batch = at.batch * operand.batch_step;
    if constexpr (Multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, whole_cluster_, operand.cache_hint,
                                             lines + slice.first * kBlockK, at.k,
                                             at.row + slice.first, batch);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, operand.cache_hint, lines, at.k, at.row, batch);
    }
  }

  // Visits the panels of this block's slice. Past the matrix's edge, the last panel repeats.
  template <bool Multicast, class Visit>
  FP8_DEVICE void for_each_panel(const Tile& tile, int block, Visit visit) const {
    const uint32_t last = uint32_t(params_.rows.size - 1) / kAtomRows;
#pragma unroll
    for (int row = 0; row < Config::kRows; row += kAtomRows) {
      if (Multicast && row >= rows_.rows) break;
      const uint32_t atom = uint32_t((Multicast ? rows_.first : 0) + row) / kAtomRows;
      const uint64_t panel_row = min(uint32_t(tile.row) / kAtomRows + atom, last);
      visit(params_.panels + (panel_row * params_.tiling.k_blocks + block) * sparse::kPanelBytes,
            atom);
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
          "l"(panel), "n"(sparse::kPanelBytes), "r"(signal), "h"(whole_cluster_),
          "l"(params_.rows.cache_hint)
          : "memory");
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const ClusterPosition position_;
  const KRange k_;
  const Slice rows_, cols_;
  const uint16_t whole_cluster_;  // A bit for each block.
};

}  // namespace fp8::gemm::sm90

// The producer: one thread that keeps the pipeline's stages full, through TMA.
#pragma once

#include "common/overlap.cuh"
#include "gemm/kernel/scheduler.cuh"

namespace fp8::gemm {

// The part of an operand that this block loads for all the blocks that need it.
struct Share {
  int first, rows;

  // `blocks` is 1, 2 or 4, so half of it is its logarithm.
  FP8_DEVICE Share(int all_rows, int blocks, int rank)
      : first(rank * (all_rows >> blocks / 2)), rows(all_rows >> blocks / 2) {}
};

template <class K>
class Producer {
 public:
  FP8_DEVICE Producer(const Params& params, Shared<K>& shared)
      : params_(params),
        shared_(shared),
        place_(params.tiling),
        k_(params),
        rows_(K::kRows, params.tiling.cluster_cols, place_.col),
        cols_(K::kCols, params.tiling.cluster_rows, place_.row),
        whole_cluster_((1 << params.tiling.multicast_blocks()) - 1) {}

  // Warms the caches, and keeps the memory bus busy between two kernels. It is only a hint: if the
  // previous kernel is still writing B, the loads see its values all the same.
  FP8_DEVICE void prefetch() const {
    if constexpr (!K::kSparse) cute::prefetch_tma_descriptor(&params_.row_map);
    cute::prefetch_tma_descriptor(&params_.col_map);

    // Of the clusters that read these weights, only the first along M asks for them.
    if (params_.prefetch_blocks == 0) return;
    const Tile tile = locate_tile<K>(params_, place_, find_in_batch(params_, first_patch()));
    const int m =
        params_.transposed ? tile.col - place_.col * K::kCols : tile.row - place_.row * K::kRows;
    if (m > 0) return;
    const int batch = tile.batch * (params_.transposed ? params_.rows : params_.cols).batch_step;
    const int end = min(k_.end, k_.begin + params_.prefetch_blocks);
#pragma unroll 1
    for (int block = k_.begin; block < end; ++block) {
      if constexpr (K::kSparse) {
        for_each_panel<true>(tile, block, [](const uint8_t* panel, int) {
          cute::SM90_BULK_COPY_G2S::PREFETCH::copy(panel, sparse::kPanelBytes);
        });
      } else {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(
            params_.transposed ? &params_.row_map : &params_.col_map, block * kBlockK,
            params_.transposed ? tile.row + rows_.first : tile.col + cols_.first, batch);
      }
    }
  }

  // The whole warp finds the tiles, and one thread of it loads them.
  FP8_DEVICE void run() const {
    const Tiling& tiling = params_.tiling;
    Cursor cursor;
    for_each_tile<K>(params_, [&](const Tile& tile) {
      wait_for_previous_kernel();
      if (cute::elect_one_sync()) {
        // Narrow tiles are bound by how fast this thread issues loads, so its loop has no branch.
        if (tiling.cluster_cols > 1) {
          load_tile<true, false>(tile, cursor);
        } else if (tiling.cluster_rows > 1) {
          load_tile<false, true>(tile, cursor);
        } else {
          load_tile<false, false>(tile, cursor);
        }
      }
      __syncwarp();
      cursor.skip(k_.size(), params_.by.stages);
    });
    // Not sooner: the next kernel's prefetch should use the memory bus when ours has done with it.
    release_next_kernel();

    // The peers' consumers arrive on this block's barriers, so it must outlive their last arrival.
    if (tiling.multicast_blocks() == 1) return;
#pragma unroll 1
    for (int i = 0; i < tiling.stages; ++i) {
      shared_.stage_empty[cursor.stage].wait(cursor.phase ^ 1);
      cursor.advance(tiling.stages);
    }
  }

 private:
  template <bool MulticastRows, bool MulticastCols>
  FP8_DEVICE void load_tile(const Tile& tile, Cursor cursor) const {
#pragma unroll 1
    for (int block = k_.begin; block < k_.end; ++block) {
      TransactionBarrier& full = shared_.stage_full[cursor.stage];
      auto* barrier = reinterpret_cast<uint64_t*>(&full);
      uint8_t* slabs = shared_.stage(cursor.stage);
      shared_.stage_empty[cursor.stage].wait(cursor.phase ^ 1);
      if constexpr (K::kSparse) {
        for_each_panel<MulticastRows>(tile, block, [&](const uint8_t* panel, int slab) {
          load_panel<MulticastRows>(panel, slabs + slab * sparse::kPanelBytes, barrier);
        });
      } else {
        load_box<MulticastRows>(params_.row_map, params_.rows, rows_,
                                {block * kBlockK, tile.row, tile.batch}, slabs, barrier);
      }
#pragma unroll
      for (int line = 0; line < K::shape().col_lines(); ++line) {
        const int k = block * kBlockK + line * kBlockK / K::shape().col_lines();
        load_box<MulticastCols>(params_.col_map, params_.cols, cols_, {k, tile.col, tile.batch},
                                slabs + K::shape().row_bytes() + line * K::kCols * kBlockK,
                                barrier);
      }
      // The count includes what the peers send. Bytes may arrive before they are expected.
      full.arrive_and_expect_tx(params_.stage_load_bytes);
      cursor.advance(params_.tiling.stages);
    }
  }

  struct Corner {
    int k, row, batch;
  };

  template <bool Multicast>
  FP8_DEVICE void load_box(const CUtensorMap& map, const Operand& operand, Share share, Corner at,
                           uint8_t* lines, uint64_t* barrier) const {
    const int batch = at.batch * operand.batch_step;
    if constexpr (Multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, whole_cluster_, operand.cache_hint,
                                             lines + share.first * kBlockK, at.k,
                                             at.row + share.first, batch);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, operand.cache_hint, lines, at.k, at.row, batch);
    }
  }

  // Visits the panels of this block's share. Past the matrix's edge, its last panel stands in.
  template <bool Multicast, class Visit>
  FP8_DEVICE void for_each_panel(const Tile& tile, int block, Visit visit) const {
    const uint32_t last = uint32_t(params_.rows.size - 1) / kSlabRows;
#pragma unroll
    for (int row = 0; row < K::kRows; row += kSlabRows) {
      if (Multicast && row >= rows_.rows) break;
      const uint32_t slab = uint32_t((Multicast ? rows_.first : 0) + row) / kSlabRows;
      const uint64_t panel_row = min(uint32_t(tile.row) / kSlabRows + slab, last);
      visit(params_.panels + (panel_row * params_.tiling.k_blocks + block) * sparse::kPanelBytes,
            slab);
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
  Shared<K>& shared_;
  const Place place_;
  const KRange k_;
  const Share rows_, cols_;
  const uint16_t whole_cluster_;  // A bit for each block.
};

}  // namespace fp8::gemm

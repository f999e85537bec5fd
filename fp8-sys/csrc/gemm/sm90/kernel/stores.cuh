// How subtiles get from a warpgroup's staging buffers to the output, through TMA.
//
// Issuing a store takes one thread about as long as staging a subtile takes the warpgroup. So where
// a block has warps to spare, each warpgroup has a store warp, which follows it from tile to tile.
// Otherwise warp i of the warpgroup issues the stores of buffer i.
#pragma once

#include "gemm/sm90/kernel/scheduler.cuh"
#include "gemm/sm90/kernel/subtile.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
class Stores {
 public:
  FP8_DEVICE Stores(const Params& params, SharedStorage<Config>& shared,
                    Warpgroup<Config> warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  FP8_DEVICE uint8_t* buffer_at(int slot, int buffer_bytes) const {
    const int index = Config::kWarpgroups == 1 ? 0 : warpgroup_.index;
    return reinterpret_cast<uint8_t*>(&shared_) + params_.staging_offset +
           index * params_.warpgroup_staging_bytes + slot * buffer_bytes;
  }

  // Waits until TMA has read all the buffers. Each tile starts with this.
  FP8_DEVICE void acquire_all() const {
    if (!Config::kStoreWarps && cute::elect_one_sync()) cute::tma_store_wait<0>();
    wait_until_empty();
  }

  // Waits until TMA has read a buffer that this tile has used.
  FP8_DEVICE void acquire(int slot) const {
    if (!Config::kStoreWarps && warpgroup_.leads(slot)) cute::tma_store_wait<0>();
    wait_until_empty();
  }

  // Each subtile leaves at once. All the SMs store at the same time, so L2 is what limits them, and
  // the next tile's loads wait behind the stores.
  template <class Part>
  FP8_DEVICE void send(const Part& subtile, int slot, const uint8_t* buffer) const {
    if constexpr (Config::kStoreWarps) {
      warpgroup_.arrive(kFirstFull + slot, kThreads);
    } else {
      cute::tma_store_fence();
      warpgroup_.sync();
      if (!warpgroup_.leads(slot)) return;
      subtile.for_each_box([&](const CUtensorMap* map, int offset, OutputCorner at) {
        store_box(map, buffer + offset, at);
      });
      cute::tma_store_arrive();
    }
  }

  // Shared memory must outlive the stores that read it.
  FP8_DEVICE void finish() const {
    if (!Config::kStoreWarps && cute::elect_one_sync()) cute::tma_store_wait<0>();
  }

  FP8_DEVICE void run_store_warp() const {
    if (!params_.out_kind.has(OutputKind::kTma)) return;
    const SubtileRange range = find_own_subtiles(params_, warpgroup_);
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      const Work work = next_work<Config>(params_, shared_.queue, turn);
      if (!work.exists()) break;
      if (turn % Config::kTeams == warpgroup_.team() && !sits_out(params_, work.tile, warpgroup_))
        store_tile(work.tile, range);
    }
  }

 private:
  // The named barriers at which a warpgroup meets its store warp.
  static constexpr int kEmpty = 1, kFirstFull = 2, kThreads = kWarpgroupThreads + kWarpSize;

  FP8_DEVICE void wait_until_empty() const {
    const bool has_warp = Config::kStoreWarps && params_.out_kind.has(OutputKind::kTma);
    warpgroup_.sync(kEmpty, has_warp ? kThreads : kWarpgroupThreads);
  }

  FP8_DEVICE static void store_box(const CUtensorMap* map, const uint8_t* box, OutputCorner at) {
    cute::SM90_TMA_STORE_4D::copy(map, box, at.n, at.row, at.more_rows, at.batch);
  }

  FP8_DEVICE void store_tile(const Tile& tile, SubtileRange range) const {
    const AnyOutput output{params_.out_kind.bytes(), params_.swap_ab};
    const int buffers = params_.tiling.buffers;
    warpgroup_.arrive(kEmpty, kThreads);
    // The barrier in `reduce_splits` counts every thread of the cluster that has not ended.
    if (params_.tiling.splits > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
#pragma unroll 1
    for (int count = 0, slot = 0; range.first < Config::kSubtiles; range.first += range.step) {
      if (++count > buffers) {
        wait_for_all_but(buffers - 1);
        warpgroup_.arrive(kEmpty, kThreads);
      }
      const Subtile<Config, AnyOutput> subtile(params_, output, tile, warpgroup_.first_atom(),
                                               range.first);
      const uint8_t* const buffer = buffer_at(slot, params_.buffer_bytes);
      // It waits only once it has the coordinates. A proxy fence may stand anywhere between the
      // writes and the store, within one block, and here it does not hold up the warpgroup.
      subtile.for_each_box([&](const CUtensorMap* map, int offset, OutputCorner at) {
        if (offset == 0) warpgroup_.sync(kFirstFull + slot, kThreads), cute::tma_store_fence();
        if (cute::elect_one_sync()) store_box(map, buffer + offset, at);
      });
      cute::tma_store_arrive();
      if (++slot == buffers) slot = 0;
    }
    cute::tma_store_wait<0>();
  }

  FP8_DEVICE static void wait_for_all_but(int stores) {
    static_assert(kMaxBuffers == 4);
    stores == 0   ? cute::tma_store_wait<0>()
    : stores == 1 ? cute::tma_store_wait<1>()
    : stores == 2 ? cute::tma_store_wait<2>()
                  : cute::tma_store_wait<3>();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  const Warpgroup<Config> warpgroup_;
};

}  // namespace fp8::gemm::sm90

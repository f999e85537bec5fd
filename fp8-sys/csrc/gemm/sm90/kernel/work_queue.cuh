// Hands the work of a grouped GEMM from one warp of a cluster to all the others.
//
// The groups' sizes are in global memory, where another stream may be changing them. If each warp
// read them for itself, two could disagree on the number of stages, and wait for each other
// forever.
#pragma once

#include "gemm/sm90/kernel/tile.cuh"

namespace fp8::gemm::sm90 {

// Writes 16 bytes into another block's shared memory, and counts them on its barrier.
FP8_DEVICE void send(uint32_t address, uint4 words, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
      : "memory");
}

// The address of the same place in block `rank` of the cluster.
FP8_DEVICE uint32_t in_block(int rank, const void* local) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
}

// Who takes a warp's turn: all of it, or its one elected thread.
enum class Caller { kWarp, kThread };

// Every block has a copy of the slots. `turn` counts a cluster's tiles.
class WorkQueue {
 public:
  static constexpr uint32_t kSlots = 4;

  FP8_DEVICE void init(int reader_warps) {
    init_all(full_, 1);
    init_all(empty_, reader_warps);
    wanted_.init(1);
  }

  // One whole warp of the cluster's first block pushes.
  FP8_DEVICE void push(uint32_t turn, const Work& work, int blocks) {
    wait_for_room(turn);
    const int rank = threadIdx.x % kWarpSize;
    Work& slot = slots_[turn % kSlots];
    TransactionBarrier& full = full_[turn % kSlots];
    if (rank == 0) {
      slot = work;
      full.arrive();
    } else if (rank < blocks) {
      const auto& [row, col, batch, m_end] = work.tile;
      full.arrive_and_expect_tx(sizeof slot, rank);
      send(in_block(rank, &slot.tile), make_uint4(row, col, batch, m_end), in_block(rank, &full));
      send(in_block(rank, &slot.k), make_uint4(work.k.begin, work.k.end, 0, 0),
           in_block(rank, &full));
    }
    __syncwarp();
  }

  FP8_DEVICE void wait_for_room(uint32_t turn) const {
    empty_[turn % kSlots].wait((turn / kSlots + 1) % 2);
  }

  // The producer calls this towards the end of each tile, if tiles are claimed.
  FP8_DEVICE void ask_for_more() { wanted_.arrive(); }
  FP8_DEVICE void wait_until_wanted(uint32_t turn) const { wanted_.wait((turn - 1) % 2); }

  // Nobody reports having read the end of the work, since the first block may be gone by then.
  template <Caller By>
  FP8_DEVICE Work pop(uint32_t turn) const {
    full_[turn % kSlots].wait(turn / kSlots % 2);
    const Work work = slots_[turn % kSlots];
    if (By == Caller::kWarp) __syncwarp();
    empty_[turn % kSlots].arrive(
        0, work.exists() && (By == Caller::kThread || threadIdx.x % kWarpSize == 0));
    return work;
  }

 private:
  static_assert(sizeof(Work) == 2 * sizeof(uint4));

  Work slots_[kSlots];
  TransactionBarrier full_[kSlots];
  Barrier empty_[kSlots];
  Barrier wanted_;
};

}  // namespace fp8::gemm::sm90

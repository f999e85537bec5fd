// The mainloop: a consumer warpgroup sums its slabs of one tile over K.
//
// It advances in steps, each one batch of asynchronous instructions. With fast sums a step is a
// block of K. With promoted sums it is one slab of a block, which lands in a partial sum and is
// then added in f32. With weights that are decoded it is half of a block.
#pragma once

#include "gemm/kernel/block_scales.cuh"
#include "gemm/kernel/decoder.cuh"

namespace fp8::gemm {

template <class K>
using TileSums = Fragment<K::kCols>[K::kSlabs];

template <class K>
class Mainloop {
 public:
  FP8_DEVICE Mainloop(const Params& params, Shared<K>& shared, Group<K> group)
      : params_(params),
        tiling_(params.tiling),
        shared_(shared),
        group_(group),
        promoter_(shared, group) {
    // Lane i of each warp reports to block i of the cluster. Under split-K, blocks share no stage.
    peer_ = tiling_.splits == 1 ? group.lane() : cute::block_rank_in_cluster();
    reports_ = group.lane() < tiling_.multicast_blocks();
  }

  // Passes over the stages of the other team's tile.
  FP8_DEVICE void skip(int blocks) { next_.skip(blocks, params_.by.stages); }

  // Calls `all_started` once the tensor cores have been given the last step.
  template <class Callback>
  FP8_DEVICE void run(TileSums<K>& sums, int blocks, Callback all_started) {
    oldest_ = next_.stage;
    if constexpr (K::kWeightOnly) {
      run_decoded(sums[0], blocks, all_started);
    } else if constexpr (K::kSums == Sums::kFast) {
      run_fast(sums, blocks, all_started);
    } else {
#pragma unroll
      for (auto& slab : sums) slab = {};
      if constexpr (K::kSums == Sums::kPipelined) {
        run_pipelined(sums, blocks, all_started);
      } else {
        run_promoted(sums, blocks);
        all_started();
      }
      promoter_.end_tile();
    }
  }

 private:
  using Slab = Fragment<K::kCols>;
  using Factors = typename Promoter<K>::Factors;
  static constexpr int kLineBytes = K::kSparse ? sparse::kValueRowBytes : kBlockK;
  // An instruction reads 32 bytes of each line of the row operand.
  static constexpr int kInstructions = kLineBytes / 32;

  // Keeps two steps in flight: `finish(slot)` runs while the next step has the tensor cores. Slots
  // alternate, and are constants once the calls are inlined, so they can index registers.
  template <class Start, class Finish, class Callback>
  FP8_DEVICE static void overlap_steps(int steps, Start start, Finish finish,
                                       Callback all_started) {
    start(0, true);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      start(1, false);
      cute::warpgroup_wait<1>();
      finish(0);
      start(0, false);
      cute::warpgroup_wait<1>();
      finish(1);
    }
    if (steps == 2) {
      start(1, false);
      all_started();
      cute::warpgroup_wait<1>();
      finish(0);
      cute::warpgroup_wait<0>();
      finish(1);
    } else {
      all_started();
      cute::warpgroup_wait<0>();
      finish(0);
    }
  }

  template <class Callback>
  FP8_DEVICE void run_fast(TileSums<K>& sums, int blocks, Callback all_started) {
    const auto start = [&](int, bool first) {
      wait_for_stage();
      start_step<K::kSlabs>(sums, 0, !first);
      next_.advance(tiling_.stages);
    };
    overlap_steps(blocks, start, [&](int) { release_stage(); }, all_started);
#pragma unroll
    for (Slab& slab : sums) slab.pin();
  }

  // One half of a block is decoded while the tensor cores multiply the other.
  template <class Callback>
  FP8_DEVICE void run_decoded(Slab& sums, int blocks, Callback all_started) {
    static_assert(K::kSlabs == 1);
    constexpr int kHalfInstructions = kBlockK / 2 / 16;
    uint32_t rows[2][kHalfInstructions][4];
    const auto start = [&](int half, bool first) {
      if (half == 0) wait_for_stage();
      const uint8_t* stage = shared_.stage(next_.stage);
      const uint8_t* slab = stage + group_.first_slab() * K::shape().slab_bytes();
      const Descriptor<kBlockK> cols(cute::cast_smem_ptr_to_uint(stage + K::shape().row_bytes()));
#pragma unroll
      for (int i = 0; i < kHalfInstructions; ++i)
        decode_rows(slab, half * kHalfInstructions + i, group_, rows[half][i]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kHalfInstructions; ++i) {
        start_wide_mma<K>(rows[half][i], cols.at(half * K::kCols * kBlockK + i * 32),
                          !first || i > 0, sums, std::make_index_sequence<Slab::kSize>{});
      }
      cute::warpgroup_commit_batch();
      if (half == 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int half) {
      if (half == 1) release_stage();
    };
    overlap_steps(2 * blocks, start, finish, all_started);
    sums.pin();
  }

  template <class Callback>
  FP8_DEVICE void run_pipelined(TileSums<K>& sums, int blocks, Callback all_started) {
    static_assert(K::kSlabs <= 2, "a slot stands for one slab");
    Slab partials[2];
    const auto start = [&](int slot, bool) {
      const int slab = slot % K::kSlabs;
      if (slab == 0) wait_for_stage();
      start_step<1>(&partials[slot], slab, false);
      if (slab == K::kSlabs - 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int slot) {
      const int slab = slot % K::kSlabs;
      promote(partials[slot], sums, slab, promoter_.fetch(slab));
      if (slab == K::kSlabs - 1) promoter_.end_block();
    };
    overlap_steps(blocks * K::kSlabs, start, finish, all_started);
  }

  // The other group covers the gap between two steps only if the gap is short. Two slabs are
  // narrow, so they wait for the next stage ahead of the gap, and no branch parts a promotion from
  // the next step. One slab would wait a whole block early, and the loads could not keep up.
  FP8_DEVICE void run_promoted(TileSums<K>& sums, int blocks) {
    Slab partial;
    const auto start = [&](int slab) {
      start_step<1>(&partial, slab, false);
      if (slab == K::kSlabs - 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int slab) {
      const Factors factors = promoter_.fetch(slab);
      cute::warpgroup_wait<0>();
      promote(partial, sums, slab, factors);
    };

    if constexpr (K::kSlabs == 1) {
#pragma unroll 1
      for (; blocks > 0; --blocks) {
        wait_for_stage();
        start(0);
        finish(0);
        promoter_.end_block();
      }
    } else {
      static_assert(K::kSlabs == 2);
      wait_for_stage();
      start(0);
#pragma unroll 1
      for (; blocks > 1; --blocks) {
        finish(0);
        start(1);
        wait_for_stage();
        finish(1);
        start(0);
        promoter_.end_block();
      }
      finish(0);
      start(1);
      finish(1);
      promoter_.end_block();
    }
  }

  FP8_DEVICE void promote(Slab& partial, TileSums<K>& sums, int slab, const Factors& factors) {
    if (slab == K::kSlabs - 1) release_stage();
    partial.pin();
    promoter_.add(sums[slab], partial, factors);
    sums[slab].pin();
  }

  // Starts the product of `Count` of this group's slabs, from `first` on, in the next stage.
  template <int Count>
  FP8_DEVICE void start_step(Slab* targets, int first, bool add) {
    constexpr int kSlabBytes = K::shape().slab_bytes();
    const uint8_t* stage = shared_.stage(next_.stage);
    const uint8_t* slabs = stage + (group_.first_slab() + first) * kSlabBytes;
    const Descriptor<kLineBytes> rows(cute::cast_smem_ptr_to_uint(slabs));
    const Descriptor<kBlockK> cols(cute::cast_smem_ptr_to_uint(stage + K::shape().row_bytes()));

    uint2 metadata[Count] = {};
    if constexpr (K::kSparse) {
#pragma unroll
      for (int slab = 0; slab < Count; ++slab) {
        const uint8_t* words = slabs + slab * kSlabBytes + sparse::kValueBytes;
        metadata[slab] = reinterpret_cast<const uint2*>(words)[group_.thread()];
      }
    }

    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
#pragma unroll
      for (int slab = 0; slab < Count; ++slab) {
        start_mma<K>(rows.at(slab * kSlabBytes + i * 32), cols.at(i * kBlockK / kInstructions),
                     i == 0 ? metadata[slab].x : metadata[slab].y, add || i > 0, targets[slab],
                     std::make_index_sequence<Slab::kSize>{});
      }
    }
    cute::warpgroup_commit_batch();
  }

  FP8_DEVICE void wait_for_stage() { shared_.stage_full[next_.stage].wait(next_.phase); }

  FP8_DEVICE void release_stage() {
    shared_.stage_empty[oldest_].arrive(peer_, reports_);
    if (++oldest_ == tiling_.stages) oldest_ = 0;
  }

  const Params& params_;
  const Tiling& tiling_;
  Shared<K>& shared_;
  const Group<K> group_;
  Promoter<K> promoter_;
  uint32_t peer_;
  bool reports_;
  Cursor next_;  // The stage that the next step reads.
  int oldest_;   // The stage to release next.
};

}  // namespace fp8::gemm

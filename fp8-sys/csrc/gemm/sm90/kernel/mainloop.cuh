// The mainloop: a consumer warpgroup accumulates its atoms of one tile over K.
//
// It advances in steps, each of which is one wgmma group. With fast accumulation a step is a block
// of K. With promotion it is one atom of a block, which goes to a partial accumulator and is then
// added in f32. With weights that are decoded it is half of a block.
#pragma once

#include "gemm/sm90/kernel/block_scales.cuh"
#include "gemm/sm90/kernel/decoder.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
using Accumulators = Fragment<Config::kCols>[Config::kAtoms];

template <class Config>
class Mainloop {
 public:
  FP8_DEVICE Mainloop(const Params& params, SharedStorage<Config>& shared,
                      Warpgroup<Config> warpgroup)
      : params_(params),
        tiling_(params.tiling),
        shared_(shared),
        warpgroup_(warpgroup),
        promoter_(shared, warpgroup) {
    // Lane i of each warp releases a stage to block i of the cluster. Split-K shares no stages.
    peer_ = tiling_.splits == 1 ? warpgroup.lane() : cute::block_rank_in_cluster();
    reports_ = warpgroup.lane() < tiling_.multicast_blocks();
  }

  // Passes over the stages of the other team's tile.
  FP8_DEVICE void skip(int blocks) { next_.skip(blocks, params_.by.stages); }

  // Calls `all_started` once the tensor cores have been given the last step.
  template <class Callback>
  FP8_DEVICE void run(Accumulators<Config>& accum, int blocks, Callback all_started) {
    oldest_ = next_.stage;
    if constexpr (Config::kWeightOnly) {
      run_decoded(accum[0], blocks, all_started);
    } else if constexpr (Config::kAccumulation == Accumulation::kFast) {
      run_fast(accum, blocks, all_started);
    } else {
#pragma unroll
      for (auto& atom : accum) atom = {};
      if constexpr (Config::kAccumulation == Accumulation::kPipelined) {
        run_pipelined(accum, blocks, all_started);
      } else {
        run_promoted(accum, blocks);
        all_started();
      }
      promoter_.end_tile();
    }
  }

 private:
  using Atom = Fragment<Config::kCols>;
  using Factors = typename Promoter<Config>::Factors;
  static constexpr int kLineBytes = Config::kSparse ? sparse::kValueRowBytes : kBlockK;
  // An instruction reads 32 bytes of each line of the row operand.
  static constexpr int kInstructions = kLineBytes / 32;

  // Keeps two steps in flight: `finish(slot)` runs while the next step has the tensor cores. The
  // slot is 0 or 1 in turn. It is a constant once the calls are inlined, so it can index registers.
  template <class Start, class Finish, class Callback>
  FP8_DEVICE static void pipeline_steps(int steps, Start start, Finish finish,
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
  FP8_DEVICE void run_fast(Accumulators<Config>& accum, int blocks, Callback all_started) {
    const auto start = [&](int, bool first) {
      wait_for_stage();
      start_step<Config::kAtoms>(accum, 0, !first);
      next_.advance(tiling_.stages);
    };
    pipeline_steps(blocks, start, [&](int) { release_stage(); }, all_started);
#pragma unroll
    for (Atom& atom : accum) atom.fence_registers();
  }

  // One half of a block is decoded while the tensor cores multiply the other.
  template <class Callback>
  FP8_DEVICE void run_decoded(Atom& accum, int blocks, Callback all_started) {
    static_assert(Config::kAtoms == 1);
    constexpr int kHalfInstructions = kBlockK / 2 / 16;
    uint32_t rows[2][kHalfInstructions][4];
    const auto start = [&](int half, bool first) {
      if (half == 0) wait_for_stage();
      const uint8_t* stage = shared_.stage(next_.stage);
      const uint8_t* atom = stage + warpgroup_.first_atom() * Config::shape().atom_bytes();
      const MatrixDescriptor<kBlockK> cols(
          cute::cast_smem_ptr_to_uint(stage + Config::shape().row_bytes()));
#pragma unroll
      for (int i = 0; i < kHalfInstructions; ++i)
        decode_rows(atom, half * kHalfInstructions + i, warpgroup_, rows[half][i]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kHalfInstructions; ++i) {
        start_16bit_mma<Config>(rows[half][i], cols.at(half * Config::kCols * kBlockK + i * 32),
                                !first || i > 0, accum, std::make_index_sequence<Atom::kSize>{});
      }
      cute::warpgroup_commit_batch();
      if (half == 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int half) {
      if (half == 1) release_stage();
    };
    pipeline_steps(2 * blocks, start, finish, all_started);
    accum.fence_registers();
  }

  template <class Callback>
  FP8_DEVICE void run_pipelined(Accumulators<Config>& accum, int blocks, Callback all_started) {
    static_assert(Config::kAtoms <= 2, "a slot stands for one atom");
    Atom partials[2];
    const auto start = [&](int slot, bool) {
      const int atom = slot % Config::kAtoms;
      if (atom == 0) wait_for_stage();
      start_step<1>(&partials[slot], atom, false);
      if (atom == Config::kAtoms - 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int slot) {
      const int atom = slot % Config::kAtoms;
      promote(partials[slot], accum, atom, promoter_.fetch(atom));
      if (atom == Config::kAtoms - 1) promoter_.end_block();
    };
    pipeline_steps(blocks * Config::kAtoms, start, finish, all_started);
  }

  // While this warpgroup promotes, the other keeps the tensor cores busy, but only for the length
  // of one step. Steps are short with two atoms, so that loop waits for the next stage early, which
  // leaves no branch between a promotion and the next wgmma. With one atom the same wait would come
  // a whole block of K early, and the loads could not keep up.
  FP8_DEVICE void run_promoted(Accumulators<Config>& accum, int blocks) {
    Atom partial;
    const auto start = [&](int atom) {
      start_step<1>(&partial, atom, false);
      if (atom == Config::kAtoms - 1) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int atom) {
      const Factors factors = promoter_.fetch(atom);
      cute::warpgroup_wait<0>();
      promote(partial, accum, atom, factors);
    };

    if constexpr (Config::kAtoms == 1) {
#pragma unroll 1
      for (; blocks > 0; --blocks) {
        wait_for_stage();
        start(0);
        finish(0);
        promoter_.end_block();
      }
    } else {
      static_assert(Config::kAtoms == 2);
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

  FP8_DEVICE void promote(Atom& partial, Accumulators<Config>& accum, int atom,
                          const Factors& factors) {
    if (atom == Config::kAtoms - 1) release_stage();
    partial.fence_registers();
    promoter_.add(accum[atom], partial, factors);
    accum[atom].fence_registers();
  }

  // Starts the product of `Count` of this warpgroup's atoms, from `first` on, in the next stage.
  template <int Count>
  FP8_DEVICE void start_step(Atom* targets, int first, bool add) {
    constexpr int kAtomBytes = Config::shape().atom_bytes();
    const uint8_t* stage = shared_.stage(next_.stage);
    const uint8_t* atoms = stage + (warpgroup_.first_atom() + first) * kAtomBytes;
    const MatrixDescriptor<kLineBytes> rows(cute::cast_smem_ptr_to_uint(atoms));
    const MatrixDescriptor<kBlockK> cols(
        cute::cast_smem_ptr_to_uint(stage + Config::shape().row_bytes()));

    uint2 metadata[Count] = {};
    if constexpr (Config::kSparse) {
#pragma unroll
      for (int atom = 0; atom < Count; ++atom) {
        const uint8_t* words = atoms + atom * kAtomBytes + sparse::kValueBytes;
        metadata[atom] = reinterpret_cast<const uint2*>(words)[warpgroup_.thread()];
      }
    }

    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
#pragma unroll
      for (int atom = 0; atom < Count; ++atom) {
        start_mma<Config>(rows.at(atom * kAtomBytes + i * 32), cols.at(i * kBlockK / kInstructions),
                          i == 0 ? metadata[atom].x : metadata[atom].y, add || i > 0, targets[atom],
                          std::make_index_sequence<Atom::kSize>{});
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
  SharedStorage<Config>& shared_;
  const Warpgroup<Config> warpgroup_;
  Promoter<Config> promoter_;
  uint32_t peer_;
  bool reports_;
  PipelineState next_;  // The stage that the next step reads.
  int oldest_;          // The stage to release next.
};

}  // namespace fp8::gemm::sm90

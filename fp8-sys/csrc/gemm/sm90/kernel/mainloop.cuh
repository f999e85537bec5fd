// The mainloop: a consumer warpgroup accumulates its atoms of one tile over K.
//
// It advances in steps, each of which is one wgmma group. With fast accumulation a step is a block
// of K. With promotion it is one part of a block, an atom or half of one, which goes to a partial
// accumulator and is then added in f32. With weights that are decoded it is half of a block.
//
// Shared memory answers slowly while wgmma reads it. So what a step needs from there, metadata and
// scales, is loaded a step before it is used wherever the registers allow.
//
// The promoted loops are sensitive to how ptxas schedules them: a few vector instructions between
// two wgmma can cost 8%. Time any change to them, however small.
#pragma once

#include "gemm/sm90/kernel/decoder.cuh"

namespace fp8::gemm::sm90 {

template <class Config>
class Mainloop {
 public:
  FP8_DEVICE Mainloop(const Params& params, SharedStorage<Config>& shared,
                      Warpgroup<Config> warpgroup)
      : params_(params),
        tiling_(params.tiling),
        shared_(shared),
        warpgroup_(warpgroup),
        promoter_(shared.scales, warpgroup) {
    // Lane i of each warp releases a stage to block i of the cluster. Split-K shares no stages.
    releases_ = warpgroup.lane() < tiling_.multicast_blocks();
    const uint32_t peer =
        tiling_.splits == 1 && releases_ ? warpgroup.lane() : cute::block_rank_in_cluster();
    first_empty_ = cute::set_block_rank(cute::cast_smem_ptr_to_uint(shared.stage_empty), peer);
  }

  FP8_DEVICE void start_tile(KRange k) {
    if (params_.tma_scales) promoter_.start_chunk(k.begin);
  }

  // Passes over the stages of the other team's tile.
  FP8_DEVICE void skip(int blocks) { next_.skip(blocks * kBlockStages, params_.by.stages); }

  // Waits for the next stage, and returns its memory.
  FP8_DEVICE uint8_t* wait_for_stage() {
    wait_for(next_);
    return shared_.stage(next_.stage);
  }

  // Releases the next stage without multiplying it.
  FP8_DEVICE void pass_stage() {
    wait_for(next_);
    __syncwarp();
    oldest_empty_ = first_empty_ + next_.stage * kBarrierBytes;
    release_stage();
    next_.advance(tiling_.stages);
  }

  FP8_DEVICE void sit_out(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) pass_stage(), promoter_.skip();
  }

  // Calls `all_started` once the tensor cores have been given the last step.
  template <class Callback>
  FP8_DEVICE void run(Accumulators<Config>& accum, int blocks, Callback all_started) {
    oldest_empty_ = first_empty_ + next_.stage * kBarrierBytes;
    if constexpr (Config::kAccumulation != Accumulation::kFast) {
#pragma unroll
      for (auto& atom : accum) atom = {};
    }
    if constexpr (Config::kAccumulation == Accumulation::kPipelined) {
      run_pipelined(accum, blocks, all_started);
    } else if constexpr (Config::kAccumulation == Accumulation::kPromoted) {
      run_promoted(accum, blocks, all_started);
    } else if constexpr (Config::kWeightOnly) {
      run_decoded(accum[0], blocks, all_started);
    } else {
      run_fast(accum, blocks, all_started);
    }
  }

 private:
  using Atom = Fragment<Config::kCols>;
  using Partial = Fragment<Config::kMmaCols>;
  using Factors = typename Promoter<Config>::Factors;
  // The row operand of half a block of K, decoded: the registers of four instructions.
  using DecodedHalf = uint32_t[kBlockK / 2 / 16][4];
  static constexpr int kAtoms = Config::kAtoms, kAtomBytes = Config::shape().atom_bytes();
  static constexpr int kParts = Config::shape().parts(), kAtomParts = kParts / kAtoms;
  static constexpr uint32_t kBarrierBytes = sizeof(Barrier);
  static constexpr int kBlockStages = Config::shape().block_stages();
  static constexpr int kRowBytes = Config::kSparse ? sparse::kValueRowBytes : kLineBytes;
  // An instruction reads 32 bytes of each row of the row operand.
  static constexpr int kInstructions = kRowBytes / 32;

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
      wait_for(next_);
      uint2 metadata[kAtoms];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) metadata[atom] = load_metadata(next_, atom);
      multiply<kAtoms>(next_, accum, 0, metadata, !first);
      cute::warpgroup_commit_batch();
      next_.advance(tiling_.stages);
    };
    pipeline_steps(blocks, start, [&](int) { release_block(); }, all_started);
#pragma unroll
    for (Atom& atom : accum) atom.fence_registers();
  }

  // One half of a block is decoded while the tensor cores multiply the other.
  template <class Callback>
  FP8_DEVICE void run_decoded(Atom& accum, int blocks, Callback all_started) {
    DecodedHalf rows[2];
    const auto start = [&](int half, bool first) {
      if (half == 0 || kBlockStages == 2) wait_for(next_);
      multiply_decoded(accum, half, rows[half], !first);
      cute::warpgroup_commit_batch();
      if (half == 1 || kBlockStages == 2) next_.advance(tiling_.stages);
    };
    const auto finish = [&](int half) {
      if (half == 1 || kBlockStages == 2) release_stage();
    };
    pipeline_steps(2 * blocks, start, finish, all_started);
    accum.fence_registers();
  }

  template <class Callback>
  FP8_DEVICE void run_pipelined(Accumulators<Config>& accum, int blocks, Callback all_started) {
    static_assert(kParts == kAtoms && kAtoms <= 2, "a slot stands for one atom");
    Partial partials[2];
    Factors factors;
    const auto start = [&](int slot, bool) {
      const int atom = slot % kAtoms;
      if (atom == 0) wait_for(next_);
      start_partial(partials[slot], atom, load_metadata(next_, atom));
    };
    const auto finish = [&](int slot) {
      const int atom = slot % kAtoms;
      if (atom == 0) factors = promoter_.fetch();
      promote(partials[slot], accum, atom, factors);
    };
    pipeline_steps(blocks * kAtoms, start, finish, all_started);
  }

  // While this warpgroup promotes, the other keeps the tensor cores busy, but only for the length
  // of one step. Steps are short with two parts, so that loop waits for the next stage early, which
  // leaves no branch between a promotion and the next wgmma. With one part the same wait would come
  // a whole block of K early, and the loads could not keep up.
  template <class Callback>
  FP8_DEVICE void run_promoted(Accumulators<Config>& accum, int blocks, Callback all_started) {
    Partial partial;
    // With a scale for each column, there are no registers for a second block's.
    constexpr bool kFetchEarly = sizeof(Factors) <= 12 * sizeof(float);
    Factors factors, fetched;
    uint2 metadata;
    const auto prepare = [&](int part) {
      if (part == 0) wait_for(next_);
      metadata = load_metadata(next_, part / kAtomParts);
      if (part == 0 && kFetchEarly) fetched = promoter_.fetch();
    };
    const auto start = [&](int part) {
      start_partial(partial, part, metadata);
      if (part == 0 && kFetchEarly) factors = fetched;
    };
    const auto finish = [&](int part) {
      if (part == 0 && !kFetchEarly) factors = promoter_.fetch();
      cute::warpgroup_wait<0>();
      promote(partial, accum, part, factors);
    };

    if constexpr (kParts == 1) {
#pragma unroll 1
      for (; blocks > 0; --blocks) {
        prepare(0);
        start(0);
        if (blocks == 1) all_started();
        finish(0);
      }
    } else {
      static_assert(kParts == 2);
      prepare(0);
      start(0);
#pragma unroll(Config::kBlockScaled&& kFetchEarly ? 2 : 1)
      for (; blocks > 1; --blocks) {
        prepare(1);
        finish(0);
        start(1);
        if (kFetchEarly) prepare(0);
        finish(1);
        if (!kFetchEarly) prepare(0);
        start(0);
      }
      prepare(1);
      finish(0);
      start(1);
      all_started();
      finish(1);
    }
  }

  // Starts the product of one part over the next block of K, whose first stage is full.
  FP8_DEVICE void start_partial(Partial& partial, int part, uint2 metadata) {
    const int atom = part / kAtomParts;
    PipelineState state = next_;
    if constexpr (Config::kWeightOnly) {
      DecodedHalf rows[2];
      multiply_decoded(partial, 0, rows[0], false);
      multiply_decoded(partial, 1, rows[1], true);
    } else if constexpr (kBlockStages == 1) {
      multiply<1>(state, &partial, part, &metadata, false);
    } else {
      static_assert(kAtomParts == 1);
      // The first atom waits for the second stage as late as it can.
      state.advance(tiling_.stages);
      uint2 second;
      if (atom > 0) second = load_metadata(state, atom);
      multiply<1>(next_, &partial, atom, &metadata, false);
      if (atom == 0) {
        wait_for(state);
        second = load_metadata(state, atom);
      }
      multiply<1>(state, &partial, atom, &second, true);
    }
    cute::warpgroup_commit_batch();
    if (part < kParts - 1) return;
    next_ = state;
    next_.advance(tiling_.stages);
  }

  FP8_DEVICE void promote(Partial& partial, Accumulators<Config>& accum, int part,
                          const Factors& factors) {
    if (part == kParts - 1) release_block();
    const int atom = part / kAtomParts, first = part % kAtomParts * Partial::kSize;
    partial.fence_registers();
#pragma unroll
    for (int i = 0; i < Partial::kSize; ++i)
      promoter_.add(accum[atom].values[first + i], partial.values[i], atom, first + i, factors);
    accum[atom].fence_registers(first, Partial::kSize);
  }

  FP8_DEVICE const uint8_t* atom_in(PipelineState state, int atom) const {
    return shared_.stage(state.stage) + (warpgroup_.first_atom() + atom) * kAtomBytes;
  }

  FP8_DEVICE MatrixDescriptor<kLineBytes> cols_in(PipelineState state) const {
    return MatrixDescriptor<kLineBytes>(shared_.stage(state.stage) + Config::shape().row_bytes());
  }

  FP8_DEVICE uint2 load_metadata(PipelineState state, int atom) const {
    if constexpr (!Config::kSparse)
      return {};
    else
      return reinterpret_cast<const uint2*>(atom_in(state, atom) +
                                            sparse::kValueBytes)[warpgroup_.thread()];
  }

  // Issues the products of `Count` of this warpgroup's parts, from `first` on, over one stage.
  template <int Count>
  FP8_DEVICE void multiply(PipelineState state, Partial* targets, int first, const uint2* metadata,
                           bool add) const {
    const MatrixDescriptor<kRowBytes> rows(atom_in(state, first / kAtomParts));
    const int first_line = first % kAtomParts * Config::kMmaCols;
    const MatrixDescriptor<kLineBytes> cols = cols_in(state);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
#pragma unroll
      for (int atom = 0; atom < Count; ++atom) {
        start_mma<Config>(rows.at(atom * kAtomBytes + i * 32),
                          cols.at(first_line * kLineBytes + i * kLineBytes / kInstructions),
                          i == 0 ? metadata[atom].x : metadata[atom].y, add || i > 0, targets[atom],
                          std::make_index_sequence<Partial::kSize>{});
      }
    }
  }

  // Decodes half of a block from the next stage, and issues its products.
  FP8_DEVICE void multiply_decoded(Atom& target, int half, DecodedHalf& rows, bool add) const {
    static_assert(kAtoms == 1);
    constexpr int kCount = std::extent_v<DecodedHalf>;
    const int line = kBlockStages == 2 ? 0 : half;
    const MatrixDescriptor<kLineBytes> cols = cols_in(next_);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      decode_rows(atom_in(next_, 0), line * kCount + i, warpgroup_, rows[i]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      start_16bit_mma<Config>(rows[i], cols.at(line * Config::kCols * kLineBytes + i * 32),
                              add || i > 0, target, std::make_index_sequence<Atom::kSize>{});
    }
  }

  FP8_DEVICE void wait_for(PipelineState state) {
    shared_.stage_full[state.stage].wait(state.phase);
  }

  FP8_DEVICE void release_stage() {
    if (releases_)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(oldest_empty_) : "memory");
    oldest_empty_ += kBarrierBytes;
    if (oldest_empty_ == first_empty_ + tiling_.stages * kBarrierBytes)
      oldest_empty_ = first_empty_;
  }

  FP8_DEVICE void release_block() {
#pragma unroll
    for (int i = 0; i < kBlockStages; ++i) release_stage();
  }

  const Params& params_;
  const Tiling& tiling_;
  SharedStorage<Config>& shared_;
  const Warpgroup<Config> warpgroup_;
  Promoter<Config> promoter_;
  bool releases_;
  PipelineState next_;  // The stage that the next step reads.
  // In the peer's memory: the first stage's empty barrier, and that of the stage to release next.
  uint32_t first_empty_, oldest_empty_;
};

}  // namespace fp8::gemm::sm90

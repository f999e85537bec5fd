// The mainloop: a team multiplies its part of K, one step behind its reads of shared memory.
#pragma once

#include "gemm/sm80/kernel/multiplier.cuh"

namespace fp8::gemm::sm80 {

// Adds a stage's accumulators to the f32 ones, with its block scales if there are any.
template <class Config>
class Promoter {
  using Sums = Accumulators<Config>;

 public:
  // The stage must not yet be released.
  FP8_DEVICE Promoter(const Params& params, Stage<Config> stage, float factor) {
    const bool scaled = Config::kTakesBlockScales && params.block_scaled;
    const float* b = stage.b_scales() + Team<Config>::warp_n();
    const float* a = stage.a_scales() + Team<Config>::warp_m();
    unroll<2 * Config::kAtomsN>(
        [&](int i) { b_[i] = (scaled ? b[i / 2 * kAtomN + Sums::n_of(i % 2 * 2)] : 1) * factor; });
    unroll<2 * Config::kAtomsM>([&](int j) {
      a_[j] = scaled && !Config::kWeightOnly ? a[j / 2 * kAtomM + Sums::m_of(j % 2)] : 1;
    });
  }

  FP8_DEVICE void add(const Sums& partial, Sums& sums) const {
    Sums::for_each([&](int i, int j, int value) {
      const float scale = b_[2 * i + value / 2] * a_[2 * j + value % 2];
      sums.atoms[i][j][value] = fmaf(partial.atoms[i][j][value], scale, sums.atoms[i][j][value]);
    });
  }

 private:
  float b_[2 * Config::kAtomsN], a_[2 * Config::kAtomsM];
};

// Every stage is loading or full. The team meets once for each, just after it has read that stage's
// last step: the next stage is then known to be full, and this one to be free for a new load.
//
// It calls `meanwhile` once the first loads are on their way.
template <class Config, class Meanwhile>
FP8_DEVICE Accumulators<Config> run_mainloop(const Params& params, const Tile& tile,
                                             uint8_t* shared, Meanwhile meanwhile) {
  using Policy = Multiplier<Config>;
  constexpr int kSteps = Config::kDepth / Policy::kStepK;
  constexpr int kFixedStages = Config::shape().fixed_stages();
  const int stages = kFixedStages ? kFixedStages : params.tiling.stages;
  const int stage_bytes = params.tiling.stage_bytes;
  uint8_t* const ring = shared + Team<Config>::index() * stages * stage_bytes;
  Loader<Config> loader(params, tile);
#pragma unroll 1
  for (int i = 0; i < stages; ++i) loader.load({ring + i * stage_bytes});
  meanwhile();
  const Policy policy(params);
  wait_for_copies(stages - 1);
  Team<Config>::sync();

  Accumulators<Config> sums{};
  auto fragments = policy.read({ring}, 0);
  int depth = tile.k_end - tile.k - loader.k_offset();
#pragma unroll 1
  for (int slot = 0; depth > 0; depth -= loader.k_step()) {
    const Stage<Config> stage{ring + slot * stage_bytes};
    Accumulators<Config> partial{};
    const auto advance = [&](Stage<Config> from, int step) {
      const auto next = policy.read(from, step);
      policy.multiply(fragments, Config::kPromotes ? partial : sums);
      fragments = next;
    };
    unroll<kSteps - 1>([&](int step) { advance(stage, step + 1); });
    [[maybe_unused]] const Promoter<Config> promoter(params, stage, policy.factor());
    wait_for_copies(stages - 2);
    Team<Config>::sync();
    slot = slot + 1 == stages ? 0 : slot + 1;
    advance({ring + slot * stage_bytes}, 0);
    loader.load(stage);
    if constexpr (Config::kPromotes) promoter.add(partial, sums);
  }
  wait_for_copies(0);
  // This team may have had one stage fewer than the first. racecheck overlooks the epilogue's
  // barriers unless all teams have met equally often.
  if (Config::shape().warps() > 1 && depth + loader.k_offset() > 0) Team<Config>::sync();

  if constexpr (!Config::kPromotes)
    sums.for_each([&](int i, int j, int value) { sums.atoms[i][j][value] *= policy.factor(); });
  return sums;
}

}  // namespace fp8::gemm::sm80

// To add to the output, a tile's old values come through the pipeline, in the stages that follow
// its last block of K. So they load while the tile is still being multiplied.
//
// Each subtile lies as in a staging buffer. The warpgroups' first subtiles come first, and so on.
#pragma once

#include "gemm/sm90/kernel/mainloop.cuh"
#include "gemm/sm90/kernel/subtile.cuh"

namespace fp8::gemm::sm90 {

// The producer's side: fills one of these stages, and returns the bytes that `barrier` is to
// expect.
template <class Config>
FP8_DEVICE int load_old_values(const Params& params, const Tile& tile, int stage_index,
                               uint8_t* stage, uint64_t* barrier) {
  constexpr int kWarpgroups = Config::kWarpgroups;
  const AnyOutput output{params.out_kind.bytes(), params.swap_ab};
  const int first = stage_index * params.by.old_subtiles.value;
  const int end = min(first + params.by.old_subtiles.value, kWarpgroups * Config::kSubtiles);
  int bytes = 0;
#pragma unroll 1
  for (int number = first; number < end; ++number, stage += params.buffer_bytes) {
    const Subtile<Config, AnyOutput> subtile(
        params, output, tile, number % kWarpgroups * Config::kAtoms, number / kWarpgroups);
    subtile.for_each_box([&](const CUtensorMap* map, int offset, OutputCorner at) {
      cute::SM90_TMA_LOAD_4D::copy(map, barrier, kEvictNormal, stage + offset, at.n, at.row,
                                   at.more_rows, at.batch);
    });
    bytes += subtile.bytes();
  }
  return bytes;
}

// A consumer's side, for one tile.
template <class Config>
class OldValues {
 public:
  FP8_DEVICE OldValues(const Params& params, Mainloop<Config>& mainloop)
      : params_(params), mainloop_(mainloop) {}

  // Returns one of a warpgroup's subtiles, and releases the stages before it.
  FP8_DEVICE uint8_t* wait_for(int warpgroup, int subtile) {
    const Divisor each = params_.by.old_subtiles;
    const int number = subtile * Config::kWarpgroups + warpgroup, stage = each.quotient(number);
    release_until(stage);
    return mainloop_.wait_for_stage() + (number - stage * each.value) * params_.buffer_bytes;
  }

  FP8_DEVICE void release_all() { release_until(params_.old_stages); }

 private:
  FP8_DEVICE void release_until(int stage) {
#pragma unroll 1
    for (; released_ < stage; ++released_) mainloop_.pass_stage();
  }

  const Params& params_;
  Mainloop<Config>& mainloop_;
  int released_ = 0;
};

}  // namespace fp8::gemm::sm90

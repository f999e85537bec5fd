// The epilogue's policies: what it knows about the output when it is compiled.
#pragma once

#include "gemm/sm90/params.h"

namespace fp8::gemm::sm90 {

// One kind of output. Its epilogue is unrolled over the subtiles, with constant addresses.
template <int Bytes, bool SwapAB, bool Add = false, bool Tma = true>
struct FixedOutput {
  static constexpr bool kFixed = true, kStraight = false;
  static constexpr int bytes = Bytes;
  static constexpr bool swap_ab = SwapAB, add = Add, by_tma = Tma;
  static constexpr bool may_add = Add, may_lack_tma = !Tma, may_track_amax = Bytes == 1;
  static constexpr uint32_t bits = Bytes | SwapAB * OutputKind::kSwapAB |
                                   Add * (OutputKind::kAdd | OutputKind::kOldInStages) |
                                   Tma * OutputKind::kTma;
};

// The commonest case, as straight-line code. Branches would take a third of its time.
template <int Bytes, bool SwapAB, bool Add = false>
struct StraightOutput : FixedOutput<Bytes, SwapAB, Add> {
  static constexpr fp8_dtype dtype = Bytes == 1 ? FP8_DTYPE_E4M3 : FP8_DTYPE_BF16;
  static constexpr bool kStraight = true;
  static constexpr uint32_t bits = FixedOutput<Bytes, SwapAB, Add>::bits | OutputKind::kStraight;
};

// Any output. Its epilogue is one loop that decides everything at run time, which is slower.
struct AnyOutput {
  static constexpr bool kFixed = false, kStraight = false;
  static constexpr bool may_add = true, may_lack_tma = true, may_track_amax = true;
  int bytes;
  bool swap_ab, add, by_tma;
};

// Calls `use` with the best policy that this kernel has. Each one costs compile time, so most
// kernels have fixed policies only for the commonest output.
template <class Config, class Use>
FP8_DEVICE void with_output_policy(OutputKind kind, Use use) {
  constexpr KernelShape kShape = Config::shape();
  const auto use_if_fitting = [&](auto fixed) {
    constexpr uint32_t kIgnored = (fixed.may_track_amax ? OutputKind::kAmax : 0) |
                                  (fixed.kStraight ? 0 : OutputKind::kStraight);
    const bool fits = (kind.bits & ~kIgnored) == fixed.bits;
    if (fits) use(fixed);
    return fits;
  };
  const auto use_16_bits = [&](auto swap_ab) {
    // One subtile has few branches to save.
    if constexpr (Config::shape().can_stage_whole_tile() && Config::kSubtiles > 1) {
      if (use_if_fitting(StraightOutput<2, swap_ab()>{})) return true;
    }
    return use_if_fitting(FixedOutput<2, swap_ab()>{});
  };
  if constexpr (!kShape.always_swaps_ab()) {
    if (use_16_bits(std::false_type{})) return;
  }
  if constexpr (!kShape.never_swaps_ab()) {
    if (use_16_bits(std::true_type{})) return;
  }
  if constexpr ((kShape.has_every_policy() || kShape.gated) && kShape.can_stage_whole_tile()) {
    if (use_if_fitting(StraightOutput<1, false>{})) return;
  }
  // Two ping-pong teams have room for a buffer for each subtile only at the cost of a stage.
  if constexpr (kShape.has_every_policy() && kShape.teams() == 2) {
    if (use_if_fitting(FixedOutput<1, false>{})) return;
  }
  if constexpr (kShape.has_every_policy()) {
    if (use_if_fitting(FixedOutput<4, false>{})) return;
  }
  if constexpr (kShape.has_every_policy() && kShape.teams() == 1) {
    if (use_if_fitting(StraightOutput<2, false, true>{}) ||
        use_if_fitting(FixedOutput<2, false, true>{}) ||
        use_if_fitting(FixedOutput<4, false, true>{}))
      return;
  }
  if constexpr (kShape.has_unaligned_policy()) {
    if (use_if_fitting(FixedOutput<2, false, false, false>{})) return;
  }
  const bool swap_ab =
      kShape.always_swaps_ab() || (!kShape.never_swaps_ab() && kind.has(OutputKind::kSwapAB));
  use(AnyOutput{kind.bytes(), swap_ab, kind.has(OutputKind::kAdd), kind.has(OutputKind::kTma)});
}

}  // namespace fp8::gemm::sm90

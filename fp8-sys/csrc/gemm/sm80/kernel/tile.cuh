// A block's work, and each thread's place in it.
#pragma once

#include "gemm/sm80/kernel/instructions.cuh"
#include "gemm/sm80/params.h"

namespace fp8::gemm::sm80 {

// Calls visit(0) to visit(Count - 1), unrolled, so that they can index registers.
template <int Count, class Visit>
FP8_DEVICE void unroll(Visit visit) {
#pragma unroll
  for (int i = 0; i < Count; ++i) visit(i);
}

// Past the last tile, `batch` is the count of GEMMs or more.
struct Tile {
  int batch;
  int m, m_end, n;
  int k, k_end;
};

// The warps that share a pipeline, as one of their threads sees them.
template <class Config>
struct Team {
  static constexpr int kThreads = Config::shape().threads();
  static constexpr int kMostTeams = kMaxWarps * kWarpSize / kThreads;

  FP8_DEVICE static int index(unsigned in_block = threadIdx.x) {
    return kMostTeams == 1 ? 0 : in_block / kThreads;
  }
  FP8_DEVICE static int thread(unsigned in_block = threadIdx.x) { return in_block % kThreads; }
  // Where this warp's part of the tile starts.
  FP8_DEVICE static int warp_n(unsigned in_block = threadIdx.x) {
    return thread(in_block) / kWarpSize % Config::shape().warps_n * Config::kAtomsN * kAtomN;
  }
  FP8_DEVICE static int warp_m(unsigned in_block = threadIdx.x) {
    return thread(in_block) / kWarpSize / Config::shape().warps_n * Config::kAtomsM * kAtomM;
  }

  // With a barrier's number in a register, a block would be given all 16, and fewer would fit an
  // SM.
  template <int Index = 0>
  FP8_DEVICE static void sync() {
    if constexpr (kThreads == kWarpSize) {
      __syncwarp();
    } else if constexpr (Index < kMostTeams) {
      asm volatile("{.reg .pred p; setp.eq.s32 p, %0, %1; @p bar.sync %2, %3;}" ::"r"(index()),
                   "n"(Index), "n"(Index + 1), "n"(kThreads)
                   : "memory");
      sync<Index + 1>();
    }
  }
};

// A warp's accumulators, as `mma` lays them out.
template <class Config>
struct Accumulators {
  float atoms[Config::kAtomsN][Config::kAtomsM][4];

  // Where value i of an atom lies in it.
  FP8_DEVICE static int n_of(int i, unsigned in_block = threadIdx.x) {
    return in_block % kWarpSize / 4 + i / 2 * 8;
  }
  FP8_DEVICE static int m_of(int i, unsigned in_block = threadIdx.x) {
    return in_block % 4 * 2 + i % 2;
  }

  // Calls `visit` with the three indices of each value.
  template <class Visit>
  FP8_DEVICE static void for_each(Visit visit) {
    unroll<Config::kAtomsN * Config::kAtomsM * 4>(
        [&](int i) { visit(i / 4 / Config::kAtomsM, i / 4 % Config::kAtomsM, i % 4); });
  }
};

}  // namespace fp8::gemm::sm80

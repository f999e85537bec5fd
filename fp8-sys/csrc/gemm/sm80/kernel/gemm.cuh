// The GEMM kernel for Ampere, Ada and Blackwell: cp.async pipelines and mma.sync.
//
// A block is one or more teams of warps, all on the same tile. Each team loads and multiplies in a
// pipeline of its own, and meets only at its own barrier until the epilogue. A launch chooses how
// many there are:
//
//   split-K    The teams take turns along K, and the epilogue adds their sums in a fixed order. So
//              a tile can be small enough for every SM to get one, and no workspace is needed.
//   gate       Half of the teams multiply the gate's rows of B, and half the up projection's.
#pragma once

#include "gemm/sm80/kernel/epilogue.cuh"
#include "gemm/sm80/kernel/mainloop.cuh"
#include "gemm/sm80/kernel/scheduler.cuh"

namespace fp8::gemm::sm80 {

// A KernelShape as a type.
template <bool Sparse, fp8_dtype AFormat, fp8_dtype BFormat, int N, int M, int WarpsN, int WarpsM,
          int Depth, bool Promotes>
struct KernelConfig {
  FP8_HOST_DEVICE static constexpr KernelShape shape() {
    return {N, M, WarpsN, WarpsM, Depth, Promotes, Sparse, AFormat, BFormat};
  }
  static constexpr fp8_dtype kAFormat = AFormat, kBFormat = BFormat;
  static constexpr bool kSparse = Sparse, kWeightOnly = shape().is_weight_only();
  static constexpr bool kPromotes = Promotes, kTakesBlockScales = kPromotes && !Sparse;
  static constexpr bool kTakesGate = shape().takes_gate();
  static constexpr int kDepth = Depth;
  // The atoms of one warp.
  static constexpr int kAtomsN = N / WarpsN / kAtomN;
  static constexpr int kAtomsM = M / WarpsM / kAtomM;
  static constexpr bool kIsLarge = kAtomsN * kAtomsM >= 16;
};

template <class Config>
__global__ __launch_bounds__(kMaxWarps* kWarpSize, 1)  //
    void gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t shared[];
  Scheduler<Config> scheduler(params);
#pragma unroll 1
  for (uint32_t number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = scheduler.find(number, shared);
    if (tile.batch >= params.batch.count) return;
    Epilogue<Config> epilogue(params, tile);
    const auto sums = run_mainloop<Config>(params, tile, shared, [&] { epilogue.start_loads(); });
    epilogue.run(sums, reinterpret_cast<float*>(shared));
    if (!params.tiling.loops) return;
    __syncthreads();
  }
}

template <bool Sparse, fp8_dtype AFormat, fp8_dtype BFormat>
struct Kernels {
  // Compiles a kernel.
  template <int N, int M, int WarpsN, int WarpsM, int Depth = kBlockK, bool Promotes = true>
  static void add(KernelList& list) {
    using Config = KernelConfig<Sparse, AFormat, BFormat, N, M, WarpsN, WarpsM, Depth, Promotes>;
    list.push_back({Config::shape(), reinterpret_cast<const void*>(&gemm_kernel<Config>)});
  }
};

}  // namespace fp8::gemm::sm80

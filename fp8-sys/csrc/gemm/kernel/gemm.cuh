// The GEMM kernel. Its warps have fixed roles, and meet only at barriers in shared memory:
//
//   producer ──stages──▶ consumers (mainloop, then epilogue) ◀──scales and bias── facts warp
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/kernel/consumer.cuh"
#include "gemm/kernel/facts.cuh"
#include "gemm/kernel/producer.cuh"

namespace fp8::gemm {

// A KernelShape as a type.
template <Schedule Sharing, int Rows, int Cols, Sums Summing, bool Sparse, Scales Scaling,
          fp8_dtype RowFormat, fp8_dtype ColFormat>
struct Config {
  FP8_HOST_DEVICE static constexpr KernelShape shape() {
    return {Sharing, Rows, Cols, Summing, Sparse, Scaling, RowFormat, ColFormat};
  }
  static constexpr int kRows = Rows, kCols = Cols;
  static constexpr Sums kSums = Summing;
  static constexpr bool kSparse = Sparse, kBlockScaled = shape().is_block_scaled();
  static constexpr bool kWeightOnly = shape().is_weight_only();
  static constexpr int kGroups = shape().groups(), kTeams = shape().teams();
  static constexpr int kTeamGroups = shape().team_groups(), kSlabs = shape().slabs();
  static constexpr int kStageBytes = shape().stage_bytes();
};

template <class K>
__global__ __launch_bounds__(K::shape().threads(), K::shape().is_light() ? 2 : 1)  //
    void gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<K>*>(memory);
  // The shuffle tells the compiler that a warp's lanes agree, so addresses stay in uniform
  // registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
  constexpr int kProducerWarp = K::kGroups * kGroupWarps, kFactsWarp = kProducerWarp + 1;

  if (cute::elect_one_sync()) {
    if (warp < 2) shared.init_barriers(params.tiling, warp);
    if (warp == kFactsWarp && params.store == Store::kTma) {
      if constexpr (K::kCols >= kBoxCols) cute::prefetch_tma_descriptor(&params.out_map);
      if constexpr (K::kCols % kBoxCols != 0) cute::prefetch_tma_descriptor(&params.out_edge_map);
    }
    if (warp == kProducerWarp) Producer<K>(params, shared).prefetch();
  }
  __syncthreads();
  if (params.tiling.multicast_blocks() > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp >= kProducerWarp) {
    if constexpr (!K::shape().is_light())
      cutlass::arch::warpgroup_reg_dealloc<K::shape().loader_registers()>();
    if (warp == kProducerWarp) {
      Producer<K>(params, shared).run();
    } else if (warp == kFactsWarp) {
      fetch_tile_facts(params, shared);
    }
  } else {
    if constexpr (!K::shape().is_light())
      cutlass::arch::warpgroup_reg_alloc<K::shape().registers()>();
    consume(params, shared, Group<K>{warp / kGroupWarps});
  }
}

// Compiles kernels: one for each of `Cols`.
template <bool Sparse, Scales Scaling, fp8_dtype RowFormat, fp8_dtype ColFormat>
struct Family {
  template <Sums Summing, Schedule Sharing, int Rows, int... Cols>
  static void add(KernelList& list) {
    (list.push_back(
         compile<Config<Sharing, Rows, Cols, Summing, Sparse, Scaling, RowFormat, ColFormat>>()),
     ...);
  }

 private:
  template <class K>
  static Kernel compile() {
    return {K::shape(), reinterpret_cast<const void*>(&gemm_kernel<K>), sizeof(Shared<K>)};
  }
};

template <fp8_dtype RowFormat = FP8_DTYPE_E4M3, fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using Dense = Family<false, Scales::kOuter, RowFormat, ColFormat>;
template <fp8_dtype RowFormat = FP8_DTYPE_E4M3, fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using Sparse = Family<true, Scales::kOuter, RowFormat, ColFormat>;
template <Scales Scaling, fp8_dtype RowFormat = FP8_DTYPE_E4M3,
          fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using BlockScaled = Family<false, Scaling, RowFormat, ColFormat>;

}  // namespace fp8::gemm

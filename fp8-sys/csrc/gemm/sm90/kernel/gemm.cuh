// The GEMM kernel for Hopper: warp-specialized, with TMA loads and wgmma.
//
// Warp roles
//   consumers       One or two warpgroups, in teams that share a tile. Mainloop, then epilogue.
//   producer        The next warp. One thread loads A and B into the pipeline's stages.
//   epilogue load   The warp after that. It loads each tile's scales and bias, and schedules
//                   the tiles of groups.
//   store           In a block that has an SM to itself, one more warp for each warpgroup. It sends
//                   the subtiles that the warpgroup has staged, and meets it at named barriers.
//
// The other roles meet only at these mbarriers in shared memory (`SharedStorage`):
//
//   barrier          who waits          who arrives
//   stage_full       consumers          the producer, and the bytes of TMA, a peer's multicast too;
//                                       also the epilogue-load warp, if it copies block scales
//   stage_empty      those two warps    each warp of the consumer team, in every multicast peer
//   inputs_full      consumers          each thread of the epilogue-load warp
//   inputs_empty     epilogue load      each warp of the consumer team, after its epilogue
//   mainloop_turn    a ping-pong team   each warp of the other team, after its last wgmma
//   reduction_full   a warpgroup        its first thread, and the bytes from the other splits of K
//
// A grouped GEMM's tiles reach all the warps of a cluster through a `WorkQueue`, which has three
// more.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90/kernel/consumer.cuh"
#include "gemm/sm90/kernel/epilogue_load.cuh"
#include "gemm/sm90/kernel/producer.cuh"

namespace fp8::gemm::sm90 {

// A KernelShape as a type.
template <Schedule Sched, int Rows, int Cols, Accumulation Mode, bool Sparse, Scales Scaling,
          fp8_dtype RowFormat, fp8_dtype ColFormat, bool Gated>
struct KernelConfig {
  FP8_HOST_DEVICE static constexpr KernelShape shape() {
    return {Sched, Rows, Cols, Mode, Sparse, Scaling, RowFormat, ColFormat, Gated};
  }
  static constexpr int kRows = Rows, kCols = Cols;
  static constexpr int kMmaCols = shape().mma_cols(), kOutCols = shape().out_cols();
  static constexpr Accumulation kAccumulation = Mode;
  static constexpr bool kSparse = Sparse, kBlockScaled = shape().is_block_scaled();
  static constexpr bool kWeightOnly = shape().is_weight_only(), kGated = Gated;
  static constexpr int kWarpgroups = shape().warpgroups(), kTeams = shape().teams();
  static constexpr int kTeamWarpgroups = shape().team_warpgroups(), kAtoms = shape().atoms();
  static constexpr int kSubtileCols = shape().subtile_cols(), kSubtiles = shape().subtiles();
  static constexpr int kAtomSubtiles = kSubtiles / kAtoms;
  static constexpr int kStageBytes = shape().stage_bytes(), kStoreWarps = shape().store_warps();
};

template <class Config>
__global__ __launch_bounds__(Config::shape().threads(), Config::shape().fits_twice() ? 2 : 1)  //
    void gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t memory[];
  // A shuffle tells the compiler that a value is warp-uniform, so addresses stay in uniform
  // registers. It also keeps the compiler from recomputing `base` in the mainloop, which is slow.
  const uint32_t base = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(memory), 0);
  auto& shared = *static_cast<SharedStorage<Config>*>(__cvta_shared_to_generic(base));
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
  constexpr int kProducerWarp = Config::kWarpgroups * kWarpgroupWarps,
                kEpilogueLoadWarp = kProducerWarp + 1;

  if (cute::elect_one_sync()) {
    if (warp < 2) shared.init_barriers(params, warp);
    if (warp == kEpilogueLoadWarp && params.out_kind.has(OutputKind::kTma)) {
      cute::prefetch_tma_descriptor(&params.out_map);
      if constexpr (Config::kCols % Config::kSubtileCols != 0)
        cute::prefetch_tma_descriptor(&params.out_edge_map);
    }
    if (warp == kProducerWarp) Producer<Config>(params, shared).prefetch();
  }
  __syncthreads();
  if (params.tiling.multicast_blocks() > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp >= kProducerWarp) {
    if constexpr (!Config::shape().fits_twice())
      cutlass::arch::warpgroup_reg_dealloc<Config::shape().producer_registers()>();
    if (warp == kProducerWarp) {
      if (cute::elect_one_sync()) Producer<Config>(params, shared).run();
    } else if (warp == kEpilogueLoadWarp) {
      run_epilogue_load_warp(params, shared);
    } else if constexpr (Config::kStoreWarps > 0) {
      Stores<Config>(params, shared, {warp - kEpilogueLoadWarp - 1}).run_store_warp();
    }
  } else {
    if constexpr (!Config::shape().fits_twice())
      cutlass::arch::warpgroup_reg_alloc<Config::shape().registers()>();
    consume(params, shared, Warpgroup<Config>{warp / kWarpgroupWarps, warp % kWarpgroupWarps});
  }
}

// Compiles kernels: one for each of `Cols`.
template <bool Sparse, Scales Scaling, fp8_dtype RowFormat, fp8_dtype ColFormat, bool Gated = false>
struct Kernels {
  template <Accumulation Mode, Schedule Sched, int Rows, int... Cols>
  static void add(KernelList& list) {
    (list.push_back(compile<KernelConfig<Sched, Rows, Cols, Mode, Sparse, Scaling, RowFormat,
                                         ColFormat, Gated>>()),
     ...);
  }

 private:
  template <class Config>
  static Kernel compile() {
    return {Config::shape(), reinterpret_cast<const void*>(&gemm_kernel<Config>),
            sizeof(SharedStorage<Config>)};
  }
};

template <fp8_dtype RowFormat = FP8_DTYPE_E4M3, fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using Dense = Kernels<false, Scales::kOuter, RowFormat, ColFormat>;
template <fp8_dtype RowFormat = FP8_DTYPE_E4M3, fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using Sparse = Kernels<true, Scales::kOuter, RowFormat, ColFormat>;
template <Scales Scaling, fp8_dtype RowFormat = FP8_DTYPE_E4M3,
          fp8_dtype ColFormat = FP8_DTYPE_E4M3>
using BlockScaled = Kernels<false, Scaling, RowFormat, ColFormat>;
template <Scales Scaling>
using Gated = Kernels<false, Scaling, FP8_DTYPE_E4M3, FP8_DTYPE_E4M3, true>;

}  // namespace fp8::gemm::sm90

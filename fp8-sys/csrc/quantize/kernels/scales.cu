// The small kernels that read amaxes rather than values.

#include "quantize/kernels.h"
#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {
namespace {

// blockIdx.y picks the fold. A block serves kFoldWidth amaxes, or all its lanes serve a lone one.
__global__ void __launch_bounds__(kMaxThreads)
    fold_amaxes(const __grid_constant__ FoldParams params) {
  __shared__ uint32_t results[kFoldWidth];
  const Fold& fold = params.folds[blockIdx.y];
  const bool lone = fold.count == 1;
  const int lane = threadIdx.x % kFoldWidth;
  const int first = lone ? threadIdx.x : threadIdx.x / kFoldWidth;
  const int step = lone ? blockDim.x : blockDim.x / kFoldWidth;
  if (threadIdx.x < kFoldWidth) results[lane] = 0;
  __syncthreads();
  wait_then_release();

  const int64_t index = int64_t{blockIdx.x} * kFoldWidth + (lone ? 0 : lane);
  const bool inside = index < fold.count;
  float amax = inside ? amax_of_parts(fold.in + index, fold.count, first, step, fold.parts) : 0;
  if (lone) amax = warp_amax(amax);
  const bool speaks = inside && (!lone || lane == 0);
  if (speaks) atomicMax(&results[lane], __float_as_uint(amax));
  __syncthreads();
  if (speaks && threadIdx.x < kFoldWidth) {
    store_from_float(fold.out.data, index, fold.out.dtype, __uint_as_float(results[lane]));
  }
}

__global__ void settle_empty_blocks(const __grid_constant__ EmptyParams params) {
  wait_then_release();
  const Target& target = params.target;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < params.count; i += step) {
    settle_block(target, target.given ? target.given[i] : 0, i, true);
  }
}

// Moves a history one place to the right, and returns the amax of what the thread wrote. It goes
// from the oldest end, so no stretch is overwritten before it has been read.
FP8_DEVICE float push_amax(float* history, int64_t length, float newest) {
  float amax = 0;
  for (int64_t end = length; end > 0; end -= blockDim.x) {
    const int64_t i = end - 1 - threadIdx.x;
    const float value = i > 0 ? history[i - 1] : newest;
    __syncthreads();
    if (i >= 0) history[i] = value;
    amax = join_amax(amax, value);
  }
  return amax;
}

__global__ void __launch_bounds__(kMaxThreads)
    update_scales(const __grid_constant__ UpdateParams params) {
  wait_then_release();
  const fp8_update_scales_args& args = params.args;
  for (int64_t tensor = blockIdx.x; tensor < args.history.rows; tensor += gridDim.x) {
    const float newest = fabsf(args.amax[tensor]);
    const bool finite = magnitude_bits(newest) < kInfinityBits;
    if (!finite && args.non_finite && threadIdx.x == 0) *args.non_finite = 1;
    if (!finite || newest == 0) continue;

    float* history = static_cast<float*>(args.history.data) + tensor * args.history.stride;
    const float largest = team_amax(push_amax(history, args.history.cols, newest));
    if (threadIdx.x != 0) continue;
    const float amax = args.choice == FP8_AMAX_CHOICE_MAX ? largest : newest;
    const float multiplier = multiplier_for(amax, params.rule);
    args.multipliers[tensor] = multiplier;
    if (args.scales) args.scales[tensor] = __frcp_rn(multiplier);
  }
}

}  // namespace

Kernel<FoldParams> fold_kernel() { return fold_amaxes; }
Kernel<EmptyParams> empty_kernel() { return settle_empty_blocks; }
Kernel<UpdateParams> update_kernel() { return update_scales; }

}  // namespace fp8::quantize

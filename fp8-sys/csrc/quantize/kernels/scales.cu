// The small kernels that work on amaxes and scales: the reduction of partial amaxes, the scales of
// an empty matrix, and the update of delayed scaling.

#include "quantize/kernels.h"
#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/scaling.cuh"

namespace fp8::quantize {
namespace {

// blockIdx.y selects the reduction. Each lane of a warp has its own output, and the warps divide
// the partials. If there is a single output, all threads divide its partials.
__global__ void __launch_bounds__(kMaxThreads)
    reduce_amaxes(const __grid_constant__ ReduceParams params) {
  __shared__ uint32_t results[kReduceCols];
  const Reduction& job = params.reductions[blockIdx.y];
  const bool is_scalar = job.count == 1;
  const int lane = threadIdx.x % kReduceCols;
  const int first = is_scalar ? threadIdx.x : threadIdx.x / kReduceCols;
  const int step = is_scalar ? blockDim.x : blockDim.x / kReduceCols;
  if (threadIdx.x < kReduceCols) results[lane] = 0;
  __syncthreads();
  pdl_wait_and_release();

  const int64_t index = int64_t{blockIdx.x} * kReduceCols + (is_scalar ? 0 : lane);
  const bool inside = index < job.count;
  float amax = inside ? reduce_partials(job.in + index, job.count, first, step, job.partials) : 0;
  if (is_scalar) amax = warp_amax(amax);
  const bool contributes = inside && (!is_scalar || lane == 0);
  if (contributes) atomicMax(&results[lane], __float_as_uint(amax));
  __syncthreads();
  if (contributes && threadIdx.x < kReduceCols) {
    store_from_float(job.out.data, index, job.out.dtype, __uint_as_float(results[lane]));
  }
}

// One thread for each scale, with a grid stride. The amax of no values is 0.
__global__ void empty_scales(const __grid_constant__ EmptyParams params) {
  pdl_wait_and_release();
  const Target& target = params.target;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < params.count; i += step) {
    finalize_scale(target, target.given ? target.given[i] : 0, i, true);
  }
}

// Shifts a history right by one, inserts `newest`, and returns the amax of what this thread wrote.
// It starts from the oldest end, so that no entry is overwritten before it has been read.
FP8_DEVICE float push_amax(float* history, int64_t length, float newest) {
  float amax = 0;
  for (int64_t end = length; end > 0; end -= blockDim.x) {
    const int64_t i = end - 1 - threadIdx.x;
    const float value = i > 0 ? history[i - 1] : newest;
    __syncthreads();
    if (i >= 0) history[i] = value;
    amax = abs_max(amax, value);
  }
  return amax;
}

__global__ void __launch_bounds__(kMaxThreads)
    update_scales(const __grid_constant__ UpdateParams params) {
  pdl_wait_and_release();
  const fp8_update_scales_args& args = params.args;
  for (int64_t tensor = blockIdx.x; tensor < args.history.rows; tensor += gridDim.x) {
    const float newest = fabsf(args.amax[tensor]);
    const bool finite = magnitude_bits(newest) < kInfinityBits;
    if (!finite && args.non_finite && threadIdx.x == 0) *args.non_finite = 1;
    if (!finite || newest == 0) continue;

    float* history = static_cast<float*>(args.history.data) + tensor * args.history.stride;
    const float largest = row_reduce_amax(push_amax(history, args.history.cols, newest));
    if (threadIdx.x != 0) continue;
    const float amax = args.choice == FP8_AMAX_CHOICE_MAX ? largest : newest;
    const float multiplier = multiplier_for(amax, params.rule);
    args.multipliers[tensor] = multiplier;
    if (args.scales) args.scales[tensor] = __frcp_rn(multiplier);
  }
}

}  // namespace

Kernel<ReduceParams> reduce_kernel() { return reduce_amaxes; }
Kernel<EmptyParams> empty_kernel() { return empty_scales; }
Kernel<UpdateParams> update_kernel() { return update_scales; }

}  // namespace fp8::quantize

// The routing kernel: a stable counting sort of the tokens' choices by expert, in one launch.
//
// blockIdx.x selects a window of kRouteWindow experts, and blockIdx.y a run of the choices, of
// which each warp has a part. A thread block counts all the choices, and not only its own. That is
// cheaper than a second launch, and leaves the blocks with nothing to tell each other.
//
//   1. Count each expert's choices before the block's run, in each warp's part, and after the run.
//   2. One thread for each expert turns its counts into the first row of each warp.
//   3. Each warp walks its part again, and ranks the lanes that chose one expert.
#include "common/pdl.cuh"
#include "rows/kernels.h"
#include "rows/kernels/scan.cuh"

namespace fp8::rows {
namespace {

// A block has a multiple of this many warps.
constexpr int kWindowWarps = kRouteWindow / kWarpSize;

struct Counts {
  int before[kRouteWindow], after[kRouteWindow];
  int warps[kMaxRouteThreads / kWarpSize][kRouteWindow];
  // The first row of each expert, and the end of the last.
  int starts[kRouteWindow + 1];
  // All the choices of earlier windows.
  int lower;
};

// Ids are read as unsigned, which puts negative ones out of range. Counting is bound by integer
// instructions, so the rest is in 32 bits.
template <class Id>
class Choices {
 public:
  explicit FP8_DEVICE Choices(const fp8_route_args& args)
      : args_(args),
        skipped_(blockIdx.x * kRouteWindow),
        width_(min(uint32_t(args.count) - skipped_, kRouteWindow)) {}

  FP8_DEVICE uint32_t token_of(uint32_t choice) const {
    return choice / uint32_t(args_.choices_per_token);
  }

  // The id of choice `first + step`. With a constant step, packed ids share their address.
  template <bool kPacked = false>
  FP8_DEVICE Id load(uint32_t first, uint32_t step, bool exists) const {
    const Id* ids = static_cast<const Id*>(args_.choices) + first;
    if (!kPacked) ids += token_of(first + step) * (args_.choices_stride - args_.choices_per_token);
    return exists ? ids[step] : ~Id{0};
  }

  FP8_DEVICE uint32_t expert_of(Id id) const {
    return uint32_t(min(id, Id{UINT32_MAX})) - uint32_t(args_.first_expert);
  }

  // An expert's place in the window, or else kRouteWindow.
  FP8_DEVICE int bin_of(uint32_t expert) const {
    return expert - skipped_ < width_ ? expert - skipped_ : kRouteWindow;
  }

  FP8_DEVICE void count(uint32_t expert, int* histogram) {
    if (expert - skipped_ < width_) atomicAdd(histogram + (expert - skipped_), 1);
    lower += expert < skipped_;
  }

  // The choices of earlier windows that this thread has counted.
  int lower = 0;

 private:
  const fp8_route_args& args_;
  uint32_t skipped_, width_;
};

// Counts the choices outside the run from `begin`. A warp takes kRouteWindow of them at a time, and
// a run is a multiple of that.
template <bool kPacked, class Id>
FP8_DEVICE void count_others(Choices<Id>& choices, uint32_t total, uint32_t begin, uint32_t run,
                             Counts& counts) {
  constexpr int kLoads = kRouteWindow / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  for (uint32_t other = (threadIdx.x - lane) * kLoads + lane;; other += blockDim.x * kLoads) {
    const uint32_t first = other < begin ? other : other + run;
    if (first >= total) return;
    Id ids[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      ids[i] = choices.template load<kPacked>(first, i * kWarpSize, i * kWarpSize < total - first);
    }
    int* histogram = other < begin ? counts.before : counts.after;
#pragma unroll
    for (const Id id : ids) choices.count(choices.expert_of(id), histogram);
  }
}

// Replaces each warp's count of an expert with the choices that precede it. Returns the total.
FP8_DEVICE int accumulate(Counts& counts, int bin) {
  int sum = counts.before[bin];
  for (int first = 0; first < blockDim.x / kWarpSize; first += kWindowWarps) {
    int own[kWindowWarps];
#pragma unroll
    for (int i = 0; i < kWindowWarps; ++i) own[i] = counts.warps[first + i][bin];
#pragma unroll
    for (int i = 0; i < kWindowWarps; ++i) {
      counts.warps[first + i][bin] = sum;
      sum += own[i];
    }
  }
  return sum + counts.after[bin];
}

// The lanes with this lane's bin. A vote on each bit is faster than match.any on many values.
FP8_DEVICE uint32_t peers_of(int bin) {
  uint32_t peers = kAllLanes;
#pragma unroll
  for (int bit = 1; bit <= kRouteWindow; bit *= 2) {
    const uint32_t votes = __ballot_sync(kAllLanes, bin & bit);
    peers &= bin & bit ? votes : ~votes;
  }
  return peers;
}

template <class Id>
__global__ void __launch_bounds__(kMaxRouteThreads, 1)
    route(const __grid_constant__ RouteParams params) {
  __shared__ Counts counts;
  const fp8_route_args& args = params.args;
  Choices<Id> choices(args);
  const uint32_t lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const uint32_t total = params.choices, run = blockDim.x * params.rounds;
  const uint32_t begin = blockIdx.y * run;
  const uint32_t first = begin + warp * params.rounds * kWarpSize + lane;
  const auto id_in = [&](uint32_t round) {
    return choices.load(first, round * kWarpSize, first + round * kWarpSize < total);
  };
  int* own = counts.warps[warp];
#pragma unroll
  for (int i = 0; i < kWindowWarps; ++i) own[i * kWarpSize + lane] = 0;
  if (threadIdx.x < kRouteWindow) counts.before[threadIdx.x] = counts.after[threadIdx.x] = 0;
  if (threadIdx.x == 0) counts.lower = 0;
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

  const Id first_id = id_in(0);
  if (args.choices_stride == args.choices_per_token) {
    count_others<true>(choices, total, begin, run, counts);
  } else {
    count_others<false>(choices, total, begin, run, counts);
  }
  for (uint32_t round = 0; round < params.rounds; ++round) {
    choices.count(choices.expert_of(round == 0 ? first_id : id_in(round)), own);
  }
  const int lower = __reduce_add_sync(kAllLanes, choices.lower);
  if (lane == 0 && lower > 0) atomicAdd(&counts.lower, lower);
  __syncthreads();

  const int size = threadIdx.x < kRouteWindow ? accumulate(counts, threadIdx.x) : 0;
  const int offset = counts.lower + block_scan(size, [](int a, int b) { return a + b; });
  if (threadIdx.x < kRouteWindow) {
    const int64_t expert = blockIdx.x * kRouteWindow + threadIdx.x;
    if (blockIdx.y == 0 && expert < args.count) args.offsets[expert] = offset;
    counts.starts[threadIdx.x + 1] = offset;
    if (threadIdx.x == 0) counts.starts[0] = counts.lower;
  }
  __syncthreads();

  const bool is_last_window = blockIdx.x + 1 == gridDim.x;
  for (uint32_t round = 0; round < params.rounds; ++round) {
    const uint32_t choice = first + round * kWarpSize;
    const uint32_t expert = choices.expert_of(round == 0 ? first_id : id_in(round));
    const int bin = choices.bin_of(expert);
    const uint32_t peers = peers_of(bin);
    const int rank = __popc(peers & ((1u << lane) - 1));
    const int earlier = bin < kRouteWindow ? own[bin] : 0;
    __syncwarp();
    if (bin < kRouteWindow) {
      if (rank == 0) own[bin] = earlier + __popc(peers);
      const uint32_t row = counts.starts[bin] + earlier + rank;
      args.rows[choice] = row;
      // The row is out of range only if another stream has changed the ids since they were counted.
      if (args.row_tokens && row < total) args.row_tokens[row] = choices.token_of(choice);
    }
    __syncwarp();
    if (!is_last_window || choice >= total) continue;
    if (expert >= args.count) args.rows[choice] = -1;
    if (args.row_tokens && choice >= counts.starts[kRouteWindow]) args.row_tokens[choice] = -1;
  }
}

}  // namespace

Kernel<RouteParams> route_kernel(int id_bytes) {
  return id_bytes == 8 ? route<uint64_t> : route<uint32_t>;
}

}  // namespace fp8::rows

// Prunes a matrix to 2:4, or finds the first group of four that breaks that pattern.
//
// Each thread takes one 16-byte chunk of a row at a time, in a grid-stride loop.
#include <algorithm>

#include "common/byte_rows.cuh"
#include "common/launch.h"
#include "common/numbers.cuh"
#include "common/pdl.cuh"
#include "sparse/group.cuh"

namespace fp8::sparse {
namespace {

using Chunk = Words<4>;
constexpr int kThreads = 256;
// Without this launch bound, ptxas spills registers to reach a higher occupancy.
constexpr int kBlocksPerSm = 4;
constexpr int64_t kMaxBlocks = 1 << 16;

// A matrix whose elements have any number of bits: one, for a bitmask.
struct Input {
  Rows bytes;
  int64_t rows, cols, chunks_per_row;
  bool fnuz;

  Input(const fp8_matrix& matrix, int64_t cols)
      : bytes(matrix),
        rows(matrix.rows),
        cols(cols),
        chunks_per_row(ceil_div(matrix.cols * size_of(matrix.dtype), Chunk::kBytes)),
        fnuz(is_fnuz(matrix.dtype)) {}

  // Calls `visit(row, col, chunk)` for each of this thread's chunks.
  template <int kBits, class Visit>
  FP8_DEVICE void for_each_chunk(Visit visit) const {
    wait_for_previous_kernel();
    release_next_kernel();
    for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
         index < rows * chunks_per_row; index += int64_t{gridDim.x} * kThreads) {
      const int64_t row = index / chunks_per_row, offset = index % chunks_per_row * Chunk::kBytes;
      visit(row, offset * 8 / kBits, bytes.load<Chunk>(row, offset));
    }
  }

  // An integer that sorts as the magnitudes do, with NaN highest, and is 0 only for ±0. In the FNUZ
  // formats, the code with only the sign bit set is NaN.
  template <int kBits>
  FP8_DEVICE uint32_t magnitude(uint32_t bits) const {
    constexpr uint32_t kSign = 1u << (kBits - 1);
    return kBits == 8 && fnuz && bits == kSign ? bits : bits & (kSign - 1);
  }
};

// An integer that sorts as the scores do, with NaN highest.
FP8_DEVICE uint32_t score_rank(float score) {
  constexpr uint32_t kZeroRank = 1u << 31;
  if (isnan(score)) return ~0u;
  return score < 0 ? kZeroRank - magnitude_bits(score) : kZeroRank + magnitude_bits(score);
}

struct PruneJob {
  Input in;
  fp8_matrix scores;
  Rows out;
};

template <int kBits>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) prune(const PruneJob job) {
  job.in.for_each_chunk<kBits>([&](int64_t row, int64_t col, const Chunk& chunk) {
    Chunk pruned{};
#pragma unroll
    for (int first = 0; first < Chunk::kBytes * 8 / kBits; first += kGroupCols) {
      if (col + first >= job.in.cols) continue;
      const Pair kept = top_two<uint64_t>([&](int at) {
        if (!job.scores.data) return job.in.magnitude<kBits>(chunk.get<kBits>(first + at));
        const int64_t index = row * job.scores.stride + col + first + at;
        return score_rank(load_as_float(job.scores.data, index, job.scores.dtype));
      });
#pragma unroll
      for (int at = 0; at < kGroupCols; ++at) {
        if (kept.mask() >> at & 1) pruned.put<kBits>(first + at, chunk.get<kBits>(first + at));
      }
    }
    job.out.store(row, col * kBits / 8, pruned);
  });
}

struct SearchJob {
  Input in;
  uint64_t* first;
};

// A group of values may have up to two non-zeros, and a group of a bitmask has exactly two.
template <int kBits>
FP8_DEVICE bool breaks_pattern(const Input& in, const Chunk& chunk, int first) {
  if constexpr (kBits == 1) {
    return __popc(chunk.get<kGroupCols>(first / kGroupCols)) != 2;
  } else {
    int non_zeros = 0;
#pragma unroll
    for (int at = 0; at < kGroupCols; ++at) {
      non_zeros += in.magnitude<kBits>(chunk.get<kBits>(first + at)) != 0;
    }
    return non_zeros > 2;
  }
}

template <int kBits>
__global__ void __launch_bounds__(kThreads) find_violation(const SearchJob job) {
  job.in.for_each_chunk<kBits>([&](int64_t row, int64_t col, const Chunk& chunk) {
    int found = -1;
#pragma unroll
    for (int first = Chunk::kBytes * 8 / kBits - kGroupCols; first >= 0; first -= kGroupCols) {
      if (breaks_pattern<kBits>(job.in, chunk, first)) found = first;
    }
    if (found < 0 || col + found >= job.in.cols) return;
    // In a dense matrix every thread gets here. Reading first lets nearly all skip the atomic.
    const uint64_t index = row * job.in.cols + col + found;
    auto* first = reinterpret_cast<unsigned long long*>(job.first);
    if (index < __ldcg(first)) atomicMin(first, index);
  });
}

// Indexed by half the size of an element: for 1, 2 and 4 bytes.
void (*const kPruneKernels[])(PruneJob) = {prune<8>, prune<16>, prune<32>};
void (*const kSearchKernels[])(SearchJob) = {find_violation<8>, find_violation<16>,
                                             find_violation<32>};

template <class Job>
void launch(void (*kernel)(Job), const Job& job, cudaStream_t stream) {
  const int64_t blocks = ceil_div(job.in.rows * job.in.chunks_per_row, kThreads);
  if (blocks == 0) return;
  launch_kernel(kernel, {uint32_t(std::min(blocks, kMaxBlocks)), kThreads, stream}, job);
}

}  // namespace

void launch_prune(const fp8_matrix& in, const fp8_matrix& scores, const fp8_matrix& out,
                  cudaStream_t stream) {
  launch(kPruneKernels[size_of(in.dtype) / 2], {Input(in, in.cols), scores, Rows(out)}, stream);
}

void launch_find_dense_group(const fp8_matrix& in, uint64_t* first, cudaStream_t stream) {
  launch(kSearchKernels[size_of(in.dtype) / 2], {Input(in, in.cols), first}, stream);
}

void launch_find_invalid_mask(const fp8_matrix& bitmask, uint64_t* first, cudaStream_t stream) {
  launch(find_violation<1>, SearchJob{Input(bitmask, 8 * bitmask.cols), first}, stream);
}

void load_pattern_kernels() {
  for (const auto kernel : kPruneKernels) load_kernel(kernel);
  for (const auto kernel : kSearchKernels) load_kernel(kernel);
  load_kernel(find_violation<1>);
}

}  // namespace fp8::sparse

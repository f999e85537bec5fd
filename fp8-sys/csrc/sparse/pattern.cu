// Pruning, and the search for a group that breaks the pattern. A thread takes 16 bytes of a row.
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
// Left to itself, the compiler spills to fit more.
constexpr int kBlocksOnAnSm = 4;
constexpr int64_t kMaxBlocks = 1 << 16;

// A matrix of elements of any width, which for a bitmask is one bit.
struct Input {
  Rows bytes;
  int64_t rows, cols, chunks_in_a_row;
  bool fnuz;

  Input(const fp8_matrix& matrix, int64_t cols)
      : bytes(matrix),
        rows(matrix.rows),
        cols(cols),
        chunks_in_a_row(ceil_div(matrix.cols * size_of(matrix.dtype), Chunk::kBytes)),
        fnuz(is_fnuz(matrix.dtype)) {}

  // Calls `visit(row, col, chunk)` for each of this thread's chunks.
  template <int kBits, class Visit>
  FP8_DEVICE void for_each_chunk(Visit visit) const {
    wait_for_previous_kernel();
    release_next_kernel();
    for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
         index < rows * chunks_in_a_row; index += int64_t{gridDim.x} * kThreads) {
      const int64_t row = index / chunks_in_a_row, offset = index % chunks_in_a_row * Chunk::kBytes;
      visit(row, offset * 8 / kBits, bytes.load<Chunk>(row, offset));
    }
  }

  // Orders as the magnitudes do, with NaN on top, and is 0 only for a zero. In the FNUZ formats,
  // the sign bit alone is NaN.
  template <int kBits>
  FP8_DEVICE uint32_t magnitude(uint32_t bits) const {
    constexpr uint32_t kSign = 1u << (kBits - 1);
    return kBits == 8 && fnuz && bits == kSign ? bits : bits & (kSign - 1);
  }
};

// Orders as the scores do, with NaN on top.
FP8_DEVICE uint32_t score_rank(float score) {
  constexpr uint32_t kZeroRank = 1u << 31;
  if (isnan(score)) return ~0u;
  return score < 0 ? kZeroRank - magnitude_bits(score) : kZeroRank + magnitude_bits(score);
}

struct Pruning {
  Input in;
  fp8_matrix scores;
  Rows out;
};

template <int kBits>
__global__ void __launch_bounds__(kThreads, kBlocksOnAnSm) prune(const Pruning job) {
  job.in.for_each_chunk<kBits>([&](int64_t row, int64_t col, const Chunk& chunk) {
    Chunk pruned{};
#pragma unroll
    for (int first = 0; first < Chunk::kBytes * 8 / kBits; first += kGroupCols) {
      if (col + first >= job.in.cols) continue;
      const Pair kept = highest_two<uint64_t>([&](int at) {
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

struct Search {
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
__global__ void __launch_bounds__(kThreads) find_violation(const Search job) {
  job.in.for_each_chunk<kBits>([&](int64_t row, int64_t col, const Chunk& chunk) {
    int found = -1;
#pragma unroll
    for (int first = Chunk::kBytes * 8 / kBits - kGroupCols; first >= 0; first -= kGroupCols) {
      if (breaks_pattern<kBits>(job.in, chunk, first)) found = first;
    }
    if (found < 0 || col + found >= job.in.cols) return;
    // In a dense matrix every thread gets here. A look first spares nearly all of them the atomic.
    const uint64_t index = row * job.in.cols + col + found;
    auto* first = reinterpret_cast<unsigned long long*>(job.first);
    if (index < __ldcg(first)) atomicMin(first, index);
  });
}

// By the size of an element: 1, 2 or 4 bytes.
void (*const kPruneKernels[])(Pruning) = {prune<8>, prune<16>, prune<32>};
void (*const kSearchKernels[])(Search) = {find_violation<8>, find_violation<16>,
                                          find_violation<32>};

template <class Job>
void launch(void (*kernel)(Job), const Job& job, cudaStream_t stream) {
  const int64_t blocks = ceil_div(job.in.rows * job.in.chunks_in_a_row, kThreads);
  if (blocks == 0) return;
  launch_kernel(kernel, {uint32_t(std::min(blocks, kMaxBlocks)), kThreads, stream}, job);
}

}  // namespace

void launch_prune(const fp8_matrix& in, const fp8_matrix& scores, const fp8_matrix& out,
                  cudaStream_t stream) {
  launch(kPruneKernels[size_of(in.dtype) / 2], {Input(in, in.cols), scores, Rows(out)}, stream);
}

void launch_find_crowded_group(const fp8_matrix& in, uint64_t* first, cudaStream_t stream) {
  launch(kSearchKernels[size_of(in.dtype) / 2], {Input(in, in.cols), first}, stream);
}

void launch_find_uneven_bits(const fp8_matrix& bitmask, uint64_t* first, cudaStream_t stream) {
  launch(find_violation<1>, Search{Input(bitmask, 8 * bitmask.cols), first}, stream);
}

void load_pattern_kernels() {
  for (const auto kernel : kPruneKernels) load_kernel(kernel);
  for (const auto kernel : kSearchKernels) load_kernel(kernel);
  load_kernel(find_violation<1>);
}

}  // namespace fp8::sparse

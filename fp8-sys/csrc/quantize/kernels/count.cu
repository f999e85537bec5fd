// Counts the codes that are ±0 and those that are ±largest, comparing four bytes at a time.
//
// The grid's x runs along a row in 16-byte vectors, and its y down the rows, both with a grid
// stride. Counts are reduced in the warp, then in shared memory, then by global atomics.

#include "quantize/kernels.h"
#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/reduce.cuh"

namespace fp8::quantize {
namespace {

constexpr int kVectorBytes = sizeof(uint4), kVectorWords = kVectorBytes / sizeof(uint32_t);
constexpr int kVectorsInFlight = kCountedBytesInFlight / kVectorBytes;
constexpr uint32_t kOnes = 0x01010101;

// The count of zeros starts at the number of codes, and count_codes subtracts the non-zeros. So
// bytes outside the matrix can be read as zero without being counted.
__global__ void clear_counts(const __grid_constant__ CountParams params) {
  // Releases first: this kernel is so short that the next should already be prefetching.
  release_next_kernel();
  wait_for_previous_kernel();
  params.counts[threadIdx.x] = threadIdx.x == 0 ? params.codes.rows * params.codes.cols : 0;
}

class CodeCounter {
 public:
  // In the FNUZ formats, 0x80 is NaN rather than -0.
  explicit FP8_DEVICE CodeCounter(fp8_dtype format)
      : nonzero_signs_(is_fnuz(format) ? kSigns : 0),
        largest_codes_(encode_by_bits(largest_of(format), format, true) * kOnes) {}

  // Adding 0x7F to a magnitude carries into the sign bit, unless it is zero.
  FP8_DEVICE void add(uint32_t codes) {
    const uint32_t nonzero = ((codes & kMagnitudes) + kMagnitudes) | (codes & nonzero_signs_);
    const uint32_t not_largest = ((codes ^ largest_codes_) & kMagnitudes) + kMagnitudes;
    sums_[0] = __dp4a(nonzero & kSigns, kOnes, sums_[0]);
    sums_[1] = __dp4a(~not_largest & kSigns, kOnes, sums_[1]);
  }

  // 0 selects the count of non-zero codes, and 1 that of ±largest. Each match added 0x80.
  FP8_DEVICE uint32_t count(int which) const { return sums_[which] / 0x80; }

 private:
  uint32_t nonzero_signs_, largest_codes_;
  uint32_t sums_[2] = {};
};

// A row as `count` aligned vectors, after `head` bytes and before a tail, both under 16 bytes.
struct RowVectors {
  FP8_DEVICE RowVectors(const fp8_matrix& codes, int64_t row)
      : bytes(static_cast<const uint8_t*>(codes.data) + row * codes.stride),
        head(min(int64_t(-reinterpret_cast<uintptr_t>(bytes) % kVectorBytes), codes.cols)),
        count(uint64_t(codes.cols - head) / kVectorBytes) {}

  FP8_DEVICE const uint8_t* vector(int64_t i) const { return bytes + head + i * kVectorBytes; }

  const uint8_t* bytes;
  int64_t head, count;
};

// The grid is large enough that a thread's sums and a thread block's counts fit in 32 bits.
__global__ void __launch_bounds__(kMaxCountingThreads, kCountingBlocksPerSm)
    count_codes(const __grid_constant__ CountParams params) {
  __shared__ uint32_t totals[2];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < 2) totals[thread] = 0;
  __syncthreads();

  const fp8_matrix& codes = params.codes;
  const uint32_t top = blockIdx.y * blockDim.y + threadIdx.y;
  const uint32_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const RowVectors first_row(codes, top);
  FP8_UNROLL for (int v = 0; v < kVectorsInFlight; ++v) {
    prefetch_if(top < codes.rows && first + v * step < first_row.count,
                first_row.vector(first + v * step));
  }
  CodeCounter counter(codes.dtype);
  pdl_wait_and_release();

  for (int64_t row = top; row < codes.rows; row += gridDim.y * blockDim.y) {
    const RowVectors body(codes, row);
    for (int64_t i = first; i < body.count; i += kVectorsInFlight * step) {
      uint32_t words[kVectorsInFlight * kVectorWords] = {};
      FP8_UNROLL for (int v = 0; v < kVectorsInFlight; ++v) {
        load_if<kVectorWords>(i + v * step < body.count, body.vector(i + v * step),
                              words + v * kVectorWords);
      }
      FP8_UNROLL for (const uint32_t word : words) counter.add(word);
    }
    const int64_t edge = first + (first < body.head ? 0 : body.count * kVectorBytes);
    if (edge < codes.cols) counter.add(body.bytes[edge]);
  }

  FP8_UNROLL for (int i = 0; i < 2; ++i) {
    const uint32_t count = __reduce_add_sync(kFullMask, counter.count(i));
    if (lane_id() == 0) atomicAdd(&totals[i], count);
  }
  __syncthreads();
  if (thread >= 2 || totals[thread] == 0) return;
  const unsigned long long total = totals[thread];
  atomicAdd(&params.counts[thread], thread == 0 ? -total : total);
}

}  // namespace

Kernel<CountParams> count_kernel() { return count_codes; }

Kernel<CountParams> clear_counts_kernel() { return clear_counts; }

}  // namespace fp8::quantize

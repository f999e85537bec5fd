// Counts the codes at each end of a format's range, comparing them as bytes, four at a time.

#include "quantize/kernels.h"
#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/team.cuh"

namespace fp8::quantize {
namespace {

constexpr int kVectorBytes = sizeof(uint4), kVectorWords = kVectorBytes / sizeof(uint32_t);
constexpr int kVectorsAtOnce = kCountedAtOnce / kVectorBytes;
constexpr uint32_t kOnes = 0x01010101;

// Every code starts out as a zero, so that what lies outside the matrix can read as zero too.
__global__ void clear_counts(const __grid_constant__ CountParams params) {
  // This kernel is so short that the next should be ready, and prefetching, when it ends.
  release_next_kernel();
  wait_for_previous_kernel();
  params.counts[threadIdx.x] = threadIdx.x == 0 ? params.codes.rows * params.codes.cols : 0;
}

class Tally {
 public:
  // In the FNUZ formats, 0x80 is NaN rather than -0.
  explicit FP8_DEVICE Tally(fp8_dtype format)
      : nonzero_signs_(is_fnuz(format) ? kSigns : 0),
        largest_codes_(encode_by_bits(largest_of(format), format, true) * kOnes) {}

  // Adding 0x7F to a magnitude carries into the sign bit, unless it is zero.
  FP8_DEVICE void add(uint32_t codes) {
    const uint32_t nonzero = ((codes & kMagnitudes) + kMagnitudes) | (codes & nonzero_signs_);
    const uint32_t other = ((codes ^ largest_codes_) & kMagnitudes) + kMagnitudes;
    sums_[0] = __dp4a(nonzero & kSigns, kOnes, sums_[0]);
    sums_[1] = __dp4a(~other & kSigns, kOnes, sums_[1]);
  }

  // The codes that are not zero, or those that are largest.
  FP8_DEVICE uint32_t count(int which) const { return sums_[which] / 0x80; }

 private:
  uint32_t nonzero_signs_, largest_codes_;
  uint32_t sums_[2] = {};
};

// A row is aligned vectors, with less than one of loose bytes at each end.
struct Span {
  FP8_DEVICE Span(const fp8_matrix& codes, int64_t row)
      : bytes(static_cast<const uint8_t*>(codes.data) + row * codes.stride),
        head(min(int64_t(-reinterpret_cast<uintptr_t>(bytes) % kVectorBytes), codes.cols)),
        vectors(uint64_t(codes.cols - head) / kVectorBytes) {}

  FP8_DEVICE const uint8_t* vector(int64_t i) const { return bytes + head + i * kVectorBytes; }

  const uint8_t* bytes;
  int64_t head, vectors;
};

// The grid's x runs along a row, and its y down the rows. It is large enough that a thread's sums
// and a block's counts fit in 32 bits.
__global__ void __launch_bounds__(kMaxCountingThreads, kCountingBlocksPerSm)
    count_codes(const __grid_constant__ CountParams params) {
  __shared__ uint32_t totals[2];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < 2) totals[thread] = 0;
  __syncthreads();

  const fp8_matrix& codes = params.codes;
  const uint32_t top = blockIdx.y * blockDim.y + threadIdx.y;
  const uint32_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const Span early(codes, top);
  FP8_UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) {
    prefetch_if(top < codes.rows && first + v * step < early.vectors,
                early.vector(first + v * step));
  }
  Tally tally(codes.dtype);
  wait_then_release();

  for (int64_t row = top; row < codes.rows; row += gridDim.y * blockDim.y) {
    const Span span(codes, row);
    for (int64_t i = first; i < span.vectors; i += kVectorsAtOnce * step) {
      uint32_t words[kVectorsAtOnce * kVectorWords] = {};
      FP8_UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) {
        load_if<kVectorWords>(i + v * step < span.vectors, span.vector(i + v * step),
                              words + v * kVectorWords);
      }
      FP8_UNROLL for (const uint32_t word : words) tally.add(word);
    }
    const int64_t loose = first + (first < span.head ? 0 : span.vectors * kVectorBytes);
    if (loose < codes.cols) tally.add(span.bytes[loose]);
  }

  FP8_UNROLL for (int i = 0; i < 2; ++i) {
    const uint32_t count = __reduce_add_sync(kAllLanes, tally.count(i));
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

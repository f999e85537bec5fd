// Converts a 2:4 matrix between the packed layout (layout.h) and the dense or the portable form.
//
// A thread block converts one panel of 64 × 128, and each thread one span: 32 columns of a row.
#include "common/byte_rows.cuh"
#include "common/launch.h"
#include "common/pdl.cuh"
#include "sparse/group.cuh"
#include "sparse/layout.h"

namespace fp8::sparse {
namespace {

constexpr int kSpanGroups = kSpanCols / kGroupCols;
constexpr int kRowSpans = kPanelCols / kSpanCols;
constexpr int kThreads = kPanelRows * kRowSpans;

// Two codes and four bits of metadata for each group of four.
struct Span {
  Words<kSpanGroups / 2> values;
  Words<1> metadata;
};

// Even zeros need valid metadata: positions 0 and 1.
constexpr uint32_t kPaddingMetadata = 0x44444444;

// Where a span starts in the matrix.
struct Coord {
  int64_t row, col;
};

struct Dense {
  static constexpr bool kIsPadded = false;
  Rows codes;

  FP8_DEVICE Span load(Coord coord) const {
    const auto groups = codes.load<Words<kSpanGroups>>(coord.row, coord.col);
    Span span{};
#pragma unroll
    for (int i = 0; i < kSpanGroups; ++i) {
      const uint32_t group = groups.at[i];
      const Pair kept = top_two<uint32_t>([&](int at) { return group >> 8 * at & 0x7F; });
      // Selector 4 is a byte of the second operand, which is zero.
      span.values.put<16>(i, __byte_perm(group, 0, 0x4400 | kept.high << 4 | kept.low));
      span.metadata.put<4>(i, kept.nibble());
    }
    return span;
  }

  FP8_DEVICE void store(Coord coord, const Span& span) const {
    Words<kSpanGroups> groups;
#pragma unroll
    for (int i = 0; i < kSpanGroups; ++i) {
      const Pair kept = Pair::from_nibble(span.metadata.get<4>(i));
      groups.at[i] = span.values.get<8>(2 * i) << 8 * kept.low | span.values.get<8>(2 * i + 1)
                                                                     << 8 * kept.high;
    }
    codes.store(coord.row, coord.col, groups);
  }
};

struct Portable {
  static constexpr bool kIsPadded = false;
  Rows values, bitmask;

  explicit Portable(const PortableMatrix& matrix)
      : values(matrix.values), bitmask(matrix.bitmask) {}

  FP8_DEVICE Span load(Coord coord) const {
    Span span{values.load<decltype(Span::values)>(coord.row, coord.col / 2), {}};
    const auto masks = bitmask.load<Words<1>>(coord.row, coord.col / 8);
#pragma unroll
    for (int i = 0; i < kSpanGroups; ++i) {
      span.metadata.put<4>(i, Pair::from_mask(masks.get<4>(i)).nibble());
    }
    return span;
  }

  FP8_DEVICE void store(Coord coord, const Span& span) const {
    Words<1> masks{};
#pragma unroll
    for (int i = 0; i < kSpanGroups; ++i) {
      masks.put<4>(i, Pair::from_nibble(span.metadata.get<4>(i)).mask());
    }
    values.store(coord.row, coord.col / 2, span.values);
    bitmask.store(coord.row, coord.col / 8, masks);
  }
};

// blockIdx.x is the panel's index in memory, so these accesses need no coordinates.
struct Packed {
  static constexpr bool kIsPadded = true;
  void* panels;

  FP8_DEVICE Span load(Coord) const { return {values(), metadata()}; }

  FP8_DEVICE void store(Coord, const Span& span) const {
    values() = span.values;
    metadata() = span.metadata;
  }

  FP8_DEVICE uint8_t* panel() const {
    return static_cast<uint8_t*>(panels) + int64_t{blockIdx.x} * kPanelBytes;
  }
  FP8_DEVICE decltype(Span::values)& values() const {
    const int offset = values_offset(threadIdx.x / kRowSpans, threadIdx.x % kRowSpans);
    return *reinterpret_cast<decltype(Span::values)*>(panel() + offset);
  }
  FP8_DEVICE Words<1>& metadata() const {
    const int offset = metadata_offset(threadIdx.x / kRowSpans, threadIdx.x % kRowSpans);
    return *reinterpret_cast<Words<1>*>(panel() + offset);
  }
};

template <class From, class To>
struct ConvertJob {
  From from;
  To to;
  int64_t rows, cols;
  uint32_t panels_per_row;
};

template <class From, class To>
__global__ void __launch_bounds__(kThreads) convert(const ConvertJob<From, To> job) {
  const Coord coord{
      int64_t{blockIdx.x / job.panels_per_row} * kPanelRows + threadIdx.x / kRowSpans,
      int64_t{blockIdx.x % job.panels_per_row} * kPanelCols + threadIdx.x % kRowSpans * kSpanCols};
  wait_for_previous_kernel();
  release_next_kernel();
  if (coord.row < job.rows && coord.col < job.cols) {
    job.to.store(coord, job.from.load(coord));
  } else if (To::kIsPadded) {
    job.to.store(coord, Span{{}, {{kPaddingMetadata}}});
  }
}

template <class From, class To>
void launch(From from, To to, int64_t rows, int64_t cols, cudaStream_t stream) {
  const auto panels = uint32_t(packed_bytes(rows, cols) / kPanelBytes);
  if (panels == 0) return;
  const ConvertJob<From, To> job{from, to, rows, cols, uint32_t(ceil_div(cols, kPanelCols))};
  launch_kernel(convert<From, To>, {panels, kThreads, stream}, job);
}

}  // namespace

void launch_pack(const fp8_matrix& dense, void* packed, cudaStream_t stream) {
  launch(Dense{Rows(dense)}, Packed{packed}, dense.rows, dense.cols, stream);
}

void launch_pack(const PortableMatrix& matrix, void* packed, cudaStream_t stream) {
  launch(Portable(matrix), Packed{packed}, matrix.values.rows, 2 * matrix.values.cols, stream);
}

void launch_unpack(void* packed, const fp8_matrix& dense, cudaStream_t stream) {
  launch(Packed{packed}, Dense{Rows(dense)}, dense.rows, dense.cols, stream);
}

void launch_unpack(void* packed, const PortableMatrix& matrix, cudaStream_t stream) {
  launch(Packed{packed}, Portable(matrix), matrix.values.rows, 2 * matrix.values.cols, stream);
}

void load_conversion_kernels() {
  load_kernel(convert<Dense, Packed>);
  load_kernel(convert<Portable, Packed>);
  load_kernel(convert<Packed, Dense>);
  load_kernel(convert<Packed, Portable>);
}

}  // namespace fp8::sparse

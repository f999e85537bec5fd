// The packed layout of a 2:4 sparse matrix. It is private to one version of the library.
//
// The matrix is padded with zeros to whole panels of 64 rows × 128 columns, stored one row of
// panels after another. A panel is exactly what the tensor cores read, so one copy loads it:
//
//   values    64 rows × 64 bytes: the two kept codes of each group of four, in the 64-byte swizzle
//   metadata  128 threads × 2 words: a nibble for each group, the two kept positions, lower first
#pragma once

#include "common/basics.h"

namespace fp8::sparse {

constexpr int kPanelRows = 64;
constexpr int kPanelCols = 128;
constexpr int kValueRowBytes = kPanelCols / 2;
constexpr int kValueBytes = kPanelRows * kValueRowBytes;
constexpr int kMetadataBytes = kPanelRows * kPanelCols / 8;
constexpr int kPanelBytes = kValueBytes + kMetadataBytes;

// A span is 32 columns of one row: 16 bytes of values and one word of metadata.
constexpr int kSpanCols = 32;

// Where the values of span `span` (0 to 3) of row `row` (0 to 63) lie in their panel, in bytes.
FP8_HOST_DEVICE constexpr int values_offset(int row, int span) {
  return row * kValueRowBytes + (span ^ (row / 2 % 4)) * 16;
}

// The same for its metadata. Each instruction covers two spans, and takes one word from a thread.
FP8_HOST_DEVICE constexpr int metadata_offset(int row, int span) {
  const int thread = row / 16 * kWarpSize + row % 8 * 4 + span % 2 * 2 + row / 8 % 2;
  return kValueBytes + thread * 8 + span / 2 * 4;
}

FP8_HOST_DEVICE constexpr int64_t packed_bytes(int64_t rows, int64_t cols) {
  return ceil_div(rows, kPanelRows) * ceil_div(cols, kPanelCols) * kPanelBytes;
}

}  // namespace fp8::sparse

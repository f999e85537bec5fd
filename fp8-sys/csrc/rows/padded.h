// The checks of groups along K, and of the padded layout that holds them.
#pragma once

#include "common/checks.h"
#include "rows/kernels.h"

namespace fp8::rows {

// The layout may have this many columns more than it needs.
constexpr int kMaxExtraCols = 511;

inline Region check_offsets(const int32_t* offsets, int64_t count) {
  require(count >= 0 && count <= INT32_MAX, "`count` must be from 0 to ", INT32_MAX, ", but it is ",
          count);
  return check_buffer("offsets", offsets, count * sizeof(int32_t), alignof(int32_t));
}

// Checks the columns of `name`, which receives `size` values of K in `count` groups. Returns the
// largest offset that they have room for.
inline int32_t check_padded_cols(const char* name, int64_t cols, int64_t size, int64_t count) {
  require(cols >= 0 && cols <= INT32_MAX, "`", name, "` must have from 0 to ", INT32_MAX,
          " columns, but it has ", cols);
  const int64_t limit = cols - count * kGroupAlignment;
  require(limit >= size && limit - size <= kMaxExtraCols, "`", name, "` must have ", size, " + ",
          kGroupAlignment, " * ", count, " columns, or up to ", kMaxExtraCols, " more, but it has ",
          cols);
  return limit;
}

}  // namespace fp8::rows

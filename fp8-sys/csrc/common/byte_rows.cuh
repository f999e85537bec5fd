// Wide accesses to a matrix that may have any alignment and any width.
#pragma once

#include "common/basics.h"

namespace fp8 {

// Adjacent bytes of a row, in registers.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  static constexpr int kBytes = 4 * kCount;
  uint32_t at[kCount];

  // Field `index`, when the bytes are read as fields of `kBits` bits.
  template <int kBits>
  FP8_DEVICE uint32_t get(int index) const {
    return at[index * kBits / 32] >> (index * kBits % 32) & (~0u >> (32 - kBits));
  }

  // Sets a field that is still zero.
  template <int kBits>
  FP8_DEVICE void put(int index, uint32_t bits) {
    at[index * kBits / 32] |= bits << (index * kBits % 32);
  }
};

class Rows {
 public:
  FP8_HOST_DEVICE explicit Rows(const fp8_matrix& matrix)
      : data_(static_cast<uint8_t*>(matrix.data)),
        row_bytes_(matrix.cols * size_of(matrix.dtype)),
        pitch_(matrix.rows > 1 ? matrix.stride * size_of(matrix.dtype) : 0) {}

  // Bytes past the end of the row read as zero.
  template <class Vector>
  FP8_DEVICE Vector load(int64_t row, int64_t offset) const {
    const uint8_t* start = data_ + row * pitch_ + offset;
    if (is_one_access<Vector>(start, offset)) return *reinterpret_cast<const Vector*>(start);
    Vector vector{};
#pragma unroll
    for (int i = 0; i < Vector::kBytes; ++i) {
      if (offset + i < row_bytes_) vector.template put<8>(i, start[i]);
    }
    return vector;
  }

  // Bytes past the end of the row are left out.
  template <class Vector>
  FP8_DEVICE void store(int64_t row, int64_t offset, const Vector& vector) const {
    uint8_t* start = data_ + row * pitch_ + offset;
    if (is_one_access<Vector>(start, offset)) {
      *reinterpret_cast<Vector*>(start) = vector;
      return;
    }
#pragma unroll
    for (int i = 0; i < Vector::kBytes; ++i) {
      if (offset + i < row_bytes_) start[i] = vector.template get<8>(i);
    }
  }

 private:
  template <class Vector>
  FP8_DEVICE bool is_one_access(const uint8_t* start, int64_t offset) const {
    return offset + Vector::kBytes <= row_bytes_ && is_aligned(start, alignof(Vector));
  }

  uint8_t* data_;
  int64_t row_bytes_, pitch_;
};

}  // namespace fp8

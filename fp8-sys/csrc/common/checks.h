// The checks of arguments that every op shares. None of them needs a GPU.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <iosfwd>

#include "common/basics.h"
#include "common/error.h"
#include "common/first_sizes.h"

namespace fp8 {

// Prints as "16×41".
struct Shape {
  int64_t rows, cols;
};
std::ostream& operator<<(std::ostream& stream, Shape shape);

inline Shape shape_of(const fp8_matrix& matrix) { return {matrix.rows, matrix.cols}; }
inline bool is_empty(const fp8_matrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

// "e4m3" and so on, or "unknown".
const char* name_of(fp8_dtype dtype);

// The memory that one argument covers: `rows` runs of `row_bytes`, `pitch` bytes apart.
// It is empty by default, which stands for an optional argument that was left out.
struct Region {
  const char* name = "";
  uintptr_t start = 0;
  uint64_t rows = 0, row_bytes = 0, pitch = 0;

  bool empty() const { return rows == 0 || row_bytes == 0; }
  uint64_t span() const { return empty() ? 0 : (rows - 1) * pitch + row_bytes; }
};

// Checks a matrix's dtype, shape, stride, pointer and element alignment, and that its bytes can be
// addressed. A matrix of one row may have any stride.
Region check_matrix(const char* name, const fp8_matrix& matrix);

// The same, for a matrix that must be f32, f16 or bf16, and for one that must be FP8.
Region check_high_precision_matrix(const char* name, const fp8_matrix& matrix);
Region check_fp8_matrix(const char* name, const fp8_matrix& matrix);

// The same, for an optional 1×length vector of f32, f16 or bf16. One that is all zeros is absent.
Region check_optional_vector(const char* name, const fp8_matrix& vector, int64_t length);

// Checks that scales have the shape that their block gives the matrix `owner`.
Region check_scales(const char* name, const fp8_scales& scales, const char* owner, Shape shape);

// Checks `bytes` of packed memory. Null is an error, unless `bytes` is 0.
Region check_buffer(const char* name, const void* data, uint64_t bytes, uint64_t alignment);

// Checks one optional value.
template <class T>
Region check_optional(const char* name, const T* value) {
  return value ? check_buffer(name, value, sizeof(T), alignof(T)) : Region{};
}

// Checks that a workspace has `needed` bytes, aligned to 16.
Region check_workspace(const void* workspace, size_t bytes, size_t needed);

// Checks that no output overlaps an input or another output. Column slices of one buffer that only
// interleave do not overlap.
void check_disjoint(std::initializer_list<Region> outputs, std::initializer_list<Region> inputs);

void check_struct_size(const char* name, const void* fields, size_t smallest, size_t known);

// Copies a struct that begins with its own size. Fields that the caller's header lacks are zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* fields) {
  constexpr size_t kSmallest = first_size(static_cast<const Struct*>(nullptr));
  static_assert(kSmallest <= sizeof(Struct), "a released struct may only grow");
  check_struct_size(name, fields, kSmallest, sizeof(Struct));
  Struct copy{};
  std::memcpy(&copy, fields, std::min(fields->struct_size, sizeof(Struct)));
  return copy;
}

}  // namespace fp8

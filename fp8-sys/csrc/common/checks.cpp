#include "common/checks.h"

#include <ostream>

namespace fp8 {
namespace {

// No buffer is larger. Below it, sums of sizes and addresses cannot overflow.
constexpr uint64_t kMaxBytes = uint64_t{1} << 60;
// No argument struct will grow to this size, so a larger `struct_size` was never set.
constexpr size_t kMaxStructBytes = 4096;

// `alignment` is a power of two.
Region check_region(const char* name, const void* data, Shape shape, int64_t stride,
                    uint64_t element_bytes, uint64_t alignment) {
  Region region{name, reinterpret_cast<uintptr_t>(data)};
  if (shape.rows == 0 || shape.cols == 0) return region;
  if (shape.rows == 1) stride = shape.cols;
  require(stride >= shape.cols, "the stride of `", name, "` is ", stride, ", but its rows hold ",
          shape.cols, " elements");
  uint64_t elements = 0;
  require(!__builtin_mul_overflow(stride, shape.rows, &elements) &&
              elements <= kMaxBytes / sizeof(float),
          "the size of `", name, "` overflows: it is ", shape, " with stride ", stride);
  require(data != nullptr, "`", name, "` is a null pointer");
  require((region.start & (alignment - 1)) == 0, "`", name, "` must be aligned to ", alignment,
          " bytes, but it is at ", data);
  region.rows = shape.rows;
  region.row_bytes = shape.cols * element_bytes;
  region.pitch = stride * element_bytes;
  return region;
}

bool overlap(const Region& one, const Region& other) {
  if (one.empty() || other.empty()) return false;
  const Region& low = one.start <= other.start ? one : other;
  const Region& high = one.start <= other.start ? other : one;
  const uint64_t distance = high.start - low.start;
  if (distance >= low.span()) return false;
  // With one pitch, `high` can lie wholly in the gaps between the rows of `low`.
  if (low.pitch != high.pitch && high.rows > 1) return true;
  const uint64_t column = distance % low.pitch;
  return column < low.row_bytes || column + high.row_bytes > low.pitch;
}

int64_t count_blocks(int64_t size, int64_t extent) {
  return extent == FP8_WHOLE_AXIS ? 1 : extent == 1 ? size : ceil_div(size, extent);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  return stream << shape.rows << "×" << shape.cols;
}

const char* name_of(fp8_dtype dtype) {
  constexpr const char* kNames[] = {"f32", "f16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"};
  return is_high_precision(dtype) || is_fp8(dtype) ? kNames[dtype - FP8_DTYPE_F32] : "unknown";
}

Region check_matrix(const char* name, const fp8_matrix& matrix) {
  require(is_high_precision(matrix.dtype) || is_fp8(matrix.dtype), "the dtype of `", name, "` is ",
          matrix.dtype, ", which is no FP8_DTYPE_* value");
  require(matrix.rows >= 0 && matrix.cols >= 0, "the shape of `", name,
          "` is negative: ", shape_of(matrix));
  const int bytes = size_of(matrix.dtype);
  return check_region(name, matrix.data, shape_of(matrix), matrix.stride, bytes, bytes);
}

Region check_high_precision_matrix(const char* name, const fp8_matrix& matrix) {
  require(!is_fp8(matrix.dtype), "`", name, "` must be f32, f16 or bf16, but it is ",
          name_of(matrix.dtype));
  return check_matrix(name, matrix);
}

Region check_fp8_matrix(const char* name, const fp8_matrix& matrix) {
  require(!is_high_precision(matrix.dtype), "`", name, "` must have an FP8 format, but it is ",
          name_of(matrix.dtype));
  return check_matrix(name, matrix);
}

Region check_optional_vector(const char* name, const fp8_matrix& vector, int64_t length) {
  if (!vector.data && vector.rows == 0 && vector.cols == 0) return {};
  require(vector.rows == 1 && vector.cols == length, "`", name, "` must be ", Shape{1, length},
          ", but it is ", shape_of(vector));
  return check_high_precision_matrix(name, vector);
}

Region check_scales(const char* name, const fp8_scales& scales, const char* owner, Shape shape) {
  const Shape block{scales.block_rows, scales.block_cols}, given{scales.rows, scales.cols};
  require(block.rows >= 0 && block.cols >= 0, "the block of `", name, "` is negative: ", block);
  const Shape expected{count_blocks(shape.rows, block.rows), count_blocks(shape.cols, block.cols)};
  require(given.rows == expected.rows && given.cols == expected.cols, "`", name, "` is ", given,
          ", but `", owner, "` is ", shape, " and needs scales of ", expected);
  return check_region(name, scales.data, given, given.cols, sizeof(float), alignof(float));
}

Region check_buffer(const char* name, const void* data, uint64_t bytes, uint64_t alignment) {
  require(bytes <= kMaxBytes, "the size of `", name, "` overflows: it is ", bytes, " bytes");
  return check_region(name, data, {1, int64_t(bytes)}, bytes, 1, alignment);
}

Region check_workspace(const void* workspace, size_t bytes, size_t needed) {
  require(bytes >= needed, "`workspace` has ", bytes, " bytes, but ", needed, " are needed");
  return check_buffer("workspace", workspace, needed, 16);
}

void check_disjoint(std::initializer_list<Region> outputs, std::initializer_list<Region> inputs) {
  const auto check = [](const Region& output, const Region& other) {
    require(!overlap(output, other), "`", output.name, "` overlaps `", other.name,
            "`; an output needs memory of its own");
  };
  for (const Region* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const Region& input : inputs) check(*output, input);
    for (const Region* earlier = outputs.begin(); earlier != output; ++earlier) {
      check(*output, *earlier);
    }
  }
}

void check_struct_size(const char* name, const void* fields, size_t smallest, size_t known) {
  require(fields != nullptr, "`", name, "` is a null pointer");
  const size_t size = *static_cast<const size_t*>(fields);
  require(size >= smallest && size <= kMaxStructBytes, "the `struct_size` of `", name, "` is ",
          size, "; set it to the struct's sizeof, which is ", known, " in this library");
  const auto* bytes = static_cast<const unsigned char*>(fields);
  if (std::any_of(bytes + std::min(known, size), bytes + size, [](auto b) { return b != 0; })) {
    fail(FP8_ERROR_UNSUPPORTED, "`", name, "` has a `struct_size` of ", size,
         " and sets fields that this older library does not know");
  }
}

}  // namespace fp8

// The C API that prunes, checks and packs 2:4 sparse matrices.
#include <optional>

#include "common/context.h"
#include "common/launch.h"
#include "sparse/launcher.h"
#include "sparse/layout.h"

namespace fp8::sparse {
namespace {

void check_packable(Shape shape) {
  require(shape.rows >= 0 && shape.cols >= 0 && shape.rows <= INT32_MAX && shape.cols <= INT32_MAX,
          "a packed matrix has from 0 to 2^31 - 1 rows and columns, but this is ", shape);
  require(shape.cols % kSpanCols == 0, "K must be a multiple of 32, but the matrix is ", shape);
  require(packed_bytes(shape.rows, shape.cols) / kPanelBytes <= INT32_MAX, "a matrix of ", shape,
          " is too large to pack");
}

Region check_groups(const fp8_matrix& in) {
  const Region region = check_matrix("in", in);
  require(in.cols % kGroupCols == 0, "the columns of `in` must be a multiple of 4, but it is ",
          shape_of(in));
  return region;
}

Region check_codes(const char* name, const fp8_matrix& codes) {
  const Region region = check_fp8_matrix(name, codes);
  if (is_fnuz(codes.dtype)) {
    fail(FP8_ERROR_UNSUPPORTED, "`", name, "` is ", name_of(codes.dtype),
         ", which NVIDIA's tensor cores cannot multiply; requantize it to e4m3 or e5m2");
  }
  return region;
}

Region check_packed(const void* packed, size_t bytes, Shape shape) {
  check_packable(shape);
  const size_t needed = packed_bytes(shape.rows, shape.cols);
  require(bytes == needed, "`packed` has ", bytes, " bytes, but a ", shape, " matrix has ", needed);
  return check_buffer("packed", packed, bytes, 16);
}

template <class Args>
Region check_search_workspace(const Args& args) {
  return check_workspace(args.workspace, args.workspace_bytes, FP8_SPARSE_WORKSPACE_BYTES);
}

void check_shaped_like_input(const char* name, const fp8_matrix& matrix, const fp8_matrix& in) {
  require(matrix.rows == in.rows && matrix.cols == in.cols, "`", name, "` must be ", shape_of(in),
          ", as `in` is, but it is ", shape_of(matrix));
}

// The arguments of a conversion between dense codes and the packed layout.
struct PackingCall {
  fp8_sparse_packing_args args;
  Region dense, packed;

  explicit PackingCall(const fp8_sparse_packing_args* given)
      : args(read_struct("args", given)),
        dense(check_codes("dense", args.dense)),
        packed(check_packed(args.packed, args.packed_bytes, shape_of(args.dense))) {}
};

// The same, between the portable form and the packed layout.
struct PortableCall {
  fp8_sparse_portable_args args;
  PortableMatrix matrix;
  Region values, bitmask, packed;

  explicit PortableCall(const fp8_sparse_portable_args* given) : args(read_struct("args", given)) {
    constexpr fp8_dtype kBytes = FP8_DTYPE_E4M3;
    matrix = {args.values,
              {args.bitmask, args.bitmask_rows, args.bitmask_cols, args.bitmask_stride, kBytes}};
    values = check_codes("values", args.values);
    require(args.values.cols <= INT32_MAX, "`values` is too wide: ", shape_of(args.values));
    const Shape shape{args.values.rows, 2 * args.values.cols};
    packed = check_packed(args.packed, args.packed_bytes, shape);
    require(args.bitmask_rows == shape.rows && args.bitmask_cols == shape.cols / 8,
            "`bitmask` must be ", Shape{shape.rows, shape.cols / 8}, ", as `values` is ",
            shape_of(args.values), ", but it is ", shape_of(matrix.bitmask));
    bitmask = check_matrix("bitmask", matrix.bitmask);
  }
};

struct Group {
  int64_t row, col;
};

std::ostream& operator<<(std::ostream& stream, Group group) {
  return stream << "row " << group.row << ", columns " << group.col << " to " << group.col + 3;
}

// Searches `matrix` for the first group that breaks the pattern, and synchronizes for the result.
// `cols` is the dense matrix's width, which differs from a bitmask's.
std::optional<Group> search(decltype(launch_find_dense_group) launch, const fp8_matrix& matrix,
                            int64_t cols, void* workspace, cudaStream_t stream) {
  refuse_capture(stream);
  uint64_t first = kNoViolation;
  check_cuda(cudaMemsetAsync(workspace, 0xFF, sizeof first, stream), "clear `workspace`");
  launch(matrix, static_cast<uint64_t*>(workspace), stream);
  check_cuda(cudaMemcpyAsync(&first, workspace, sizeof first, cudaMemcpyDeviceToHost, stream),
             "read the result of the check");
  check_cuda(cudaStreamSynchronize(stream), "finish the check");
  if (first == kNoViolation) return {};
  return Group{int64_t(first) / cols, int64_t(first) % cols};
}

}  // namespace

void load_kernels() {
  load_pattern_kernels();
  load_conversion_kernels();
}

}  // namespace fp8::sparse

using namespace fp8;
using namespace fp8::sparse;

fp8_status fp8_sparse_prune(fp8_context* context, const fp8_sparse_prune_args* given, void* raw) {
  return guard("fp8_sparse_prune", [&] {
    const fp8_sparse_prune_args args = read_struct("args", given);
    const Region in = check_groups(args.in), out = check_matrix("out", args.out);
    check_shaped_like_input("out", args.out, args.in);
    require(args.out.dtype == args.in.dtype, "`out` must be ", name_of(args.in.dtype),
            ", as `in` is, but it is ", name_of(args.out.dtype));
    Region scores;
    if (args.scores.data || args.scores.rows != 0 || args.scores.cols != 0) {
      check_shaped_like_input("scores", args.scores, args.in);
      scores = check_high_precision_matrix("scores", args.scores);
    }
    check_disjoint({out}, {in, scores});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {in, scores, out});
    launch_prune(args.in, args.scores, args.out, stream);
  });
}

fp8_status fp8_sparse_check(fp8_context* context, const fp8_sparse_check_args* given, int64_t* row,
                            int64_t* col, void* raw) {
  return guard("fp8_sparse_check", [&] {
    const fp8_sparse_check_args args = read_struct("args", given);
    const Region in = check_groups(args.in), workspace = check_search_workspace(args);
    require(row && col, "`", row ? "col" : "row", "` is a null pointer");
    check_disjoint({workspace}, {in});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {in, workspace});
    const auto bad = search(launch_find_dense_group, args.in, args.in.cols, args.workspace, stream);
    *row = bad ? bad->row : -1;
    *col = bad ? bad->col : -1;
  });
}

fp8_status fp8_sparse_packed_size(int64_t rows, int64_t cols, size_t* bytes) {
  return guard("fp8_sparse_packed_size", [&] {
    check_packable({rows, cols});
    require(bytes != nullptr, "`bytes` is a null pointer");
    *bytes = packed_bytes(rows, cols);
  });
}

fp8_status fp8_sparse_compress(fp8_context* context, const fp8_sparse_packing_args* given,
                               void* raw) {
  return guard("fp8_sparse_compress", [&] {
    const auto [args, dense, packed] = PackingCall(given);
    const Region workspace = check_search_workspace(args);
    check_disjoint({packed, workspace}, {dense});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {dense, packed, workspace});
    if (const auto bad =
            search(launch_find_dense_group, args.dense, args.dense.cols, args.workspace, stream)) {
      fail(FP8_ERROR_INVALID_ARGUMENT, "`dense` must have at most two non-zeros in each group of ",
           "four, but it has more in ", *bad, "; prune it first");
    }
    launch_pack(args.dense, args.packed, stream);
  });
}

fp8_status fp8_sparse_prune_and_compress(fp8_context* context, const fp8_sparse_packing_args* given,
                                         void* raw) {
  return guard("fp8_sparse_prune_and_compress", [&] {
    const auto [args, dense, packed] = PackingCall(given);
    check_disjoint({packed}, {dense});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {dense, packed});
    launch_pack(args.dense, args.packed, stream);
  });
}

fp8_status fp8_sparse_decompress(fp8_context* context, const fp8_sparse_packing_args* given,
                                 void* raw) {
  return guard("fp8_sparse_decompress", [&] {
    const auto [args, dense, packed] = PackingCall(given);
    check_disjoint({dense}, {packed});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {dense, packed});
    launch_unpack(args.packed, args.dense, stream);
  });
}

fp8_status fp8_sparse_from_portable(fp8_context* context, const fp8_sparse_portable_args* given,
                                    void* raw) {
  return guard("fp8_sparse_from_portable", [&] {
    const auto [args, matrix, values, bitmask, packed] = PortableCall(given);
    const Region workspace = check_search_workspace(args);
    check_disjoint({packed, workspace}, {values, bitmask});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {values, bitmask, packed, workspace});
    if (const auto bad = search(launch_find_invalid_mask, matrix.bitmask, 2 * args.values.cols,
                                args.workspace, stream)) {
      fail(FP8_ERROR_INVALID_ARGUMENT, "`bitmask` must have two bits set in each group of four, ",
           "but it does not for ", *bad);
    }
    launch_pack(matrix, args.packed, stream);
  });
}

fp8_status fp8_sparse_to_portable(fp8_context* context, const fp8_sparse_portable_args* given,
                                  void* raw) {
  return guard("fp8_sparse_to_portable", [&] {
    const auto [args, matrix, values, bitmask, packed] = PortableCall(given);
    check_disjoint({values, bitmask}, {packed});
    const auto stream = static_cast<cudaStream_t>(raw);
    const DeviceScope scope(context, stream, {values, bitmask, packed});
    launch_unpack(args.packed, matrix, stream);
  });
}

// The C functions that move, sort and sum rows. Each checks its arguments before it needs a GPU.
#include "common/context.h"
#include "rows/launcher.h"
#include "rows/padded.h"

namespace fp8::rows {
namespace {

void check_out_shape(const fp8_matrix& out, Shape expected) {
  require(out.rows == expected.rows && out.cols == expected.cols, "`out` must be ", expected,
          ", but it is ", shape_of(out));
}

void check_same_dtype(const fp8_matrix& in, const fp8_matrix& out) {
  require(in.dtype == out.dtype, "`out` must be ", name_of(in.dtype), " like `in`, but it is ",
          name_of(out.dtype));
}

// Indices lie in memory as a matrix of f32 would.
Region check_indices(const int32_t* indices, Shape shape, int64_t stride,
                     const char* name = "indices") {
  return check_matrix(
      name, {const_cast<int32_t*>(indices), shape.rows, shape.cols, stride, FP8_DTYPE_F32});
}

void run(fp8_context* context, const fp8_column_sums_args& args, cudaStream_t stream) {
  const Region in = check_high_precision_matrix("in", args.in),
               out = check_high_precision_matrix("out", args.out);
  check_out_shape(args.out, {1, args.in.cols});
  const Region scratch =
      check_workspace(args.workspace, args.workspace_bytes, column_sums_workspace_bytes(args.in));
  check_disjoint({out, scratch}, {in});

  const DeviceScope scope(context, stream, {in, out, scratch});
  sum_columns(args, stream);
}

void run(fp8_context* context, const fp8_combine_rows_args& args, cudaStream_t stream) {
  const Region rows = check_high_precision_matrix("rows", args.rows);
  const Region weights = check_high_precision_matrix("weights", args.weights);
  const Region indices = check_indices(args.indices, shape_of(args.weights), args.indices_stride);
  const Region out = check_high_precision_matrix("out", args.out);
  check_out_shape(args.out, {args.weights.rows, args.rows.cols});
  check_disjoint({out}, {rows, weights, indices});

  const DeviceScope scope(context, stream, {rows, weights, indices, out});
  combine(args, stream);
}

// An optional matrix with data but no dtype counts as given, so that its check reports the mistake.
Region check_gradient(const char* name, const fp8_matrix& gradient, Shape expected, bool optional) {
  if (optional && !gradient.dtype && !gradient.data) return {};
  require(gradient.rows == expected.rows && gradient.cols == expected.cols, "`", name, "` must be ",
          expected, ", but it is ", shape_of(gradient));
  return check_high_precision_matrix(name, gradient);
}

void run(fp8_context* context, const fp8_combine_rows_backward_args& args, cudaStream_t stream) {
  const Region rows = check_high_precision_matrix("rows", args.rows);
  const Region weights = check_high_precision_matrix("weights", args.weights);
  const Region indices = check_indices(args.indices, shape_of(args.weights), args.indices_stride);
  const Region grad_out =
      check_gradient("grad_out", args.grad_out, {args.weights.rows, args.rows.cols}, false);
  const Region grad_rows = check_gradient("grad_rows", args.grad_rows, shape_of(args.rows), true);
  const Region grad_weights =
      check_gradient("grad_weights", args.grad_weights, shape_of(args.weights), true);
  const auto check_dtype = [&](const char* name, fp8_dtype dtype) {
    require(dtype == args.rows.dtype, "`", name, "` must be ", name_of(args.rows.dtype),
            " like `rows`, but it is ", name_of(dtype));
  };
  check_dtype("grad_out", args.grad_out.dtype);
  if (args.grad_rows.dtype) check_dtype("grad_rows", args.grad_rows.dtype);
  check_disjoint({grad_rows, grad_weights}, {rows, weights, indices, grad_out});

  const DeviceScope scope(context, stream,
                          {rows, weights, indices, grad_out, grad_rows, grad_weights});
  combine_backward(args, stream);
}

void run(fp8_context* context, const fp8_route_args& args, cudaStream_t stream) {
  const Shape shape{args.tokens, args.choices_per_token};
  require(args.choice_bytes == 4 || args.choice_bytes == 8,
          "`choice_bytes` must be 4 or 8, but it is ", args.choice_bytes);
  int64_t total = 0;
  require(shape.rows >= 0 && shape.cols >= 0 &&
              !__builtin_mul_overflow(shape.rows, shape.cols, &total) && total <= INT32_MAX,
          "`choices` must have from 0 to ", INT32_MAX, " elements, but it is ", shape);
  Region choices = check_indices(static_cast<const int32_t*>(args.choices), shape,
                                 args.choices_stride, "choices");
  require(choices.empty() || is_aligned(args.choices, args.choice_bytes),
          "`choices` must be aligned to ", args.choice_bytes, " bytes, but it is at ",
          args.choices);
  choices.row_bytes *= args.choice_bytes / sizeof(int32_t);
  choices.pitch *= args.choice_bytes / sizeof(int32_t);
  const Region offsets = check_offsets(args.offsets, args.count);
  require(args.first_expert >= 0 && args.first_expert <= INT32_MAX - args.count,
          "`first_expert` must be from 0 to ", INT32_MAX - args.count, " for ", args.count,
          " experts, but it is ", args.first_expert);
  const Region rows = check_indices(args.rows, {1, total}, total, "rows");
  const Region tokens =
      args.row_tokens ? check_indices(args.row_tokens, {1, total}, total, "row_tokens") : Region{};
  check_disjoint({offsets, rows, tokens}, {choices});

  const DeviceScope scope(context, stream, {choices, offsets, rows, tokens});
  route(args, stream);
}

void run(fp8_context* context, const fp8_pad_groups_args& args, cudaStream_t stream) {
  const Region in = check_fp8_matrix("in", args.in), out = check_matrix("out", args.out);
  const Region offsets = check_offsets(args.offsets, args.count);
  check_same_dtype(args.in, args.out);
  const int32_t limit = check_padded_cols("out", args.out.cols, args.in.cols, args.count);
  check_out_shape(args.out, {args.in.rows, args.out.cols});
  check_disjoint({out}, {in, offsets});

  const DeviceScope scope(context, stream, {in, offsets, out});
  pad_groups(args, limit, stream);
}

void run(fp8_context* context, const fp8_write_rows_args& args, cudaStream_t stream) {
  const Region in = check_matrix("in", args.in), out = check_matrix("out", args.out);
  const Region indices = check_indices(args.indices, {1, args.index_count}, args.index_count);
  check_same_dtype(args.in, args.out);
  const Shape written{args.index_count, args.out.cols};
  require(args.in.cols == written.cols && (args.in.rows == written.rows || args.in.rows == 1),
          "`in` must be ", written, " or one such row, but it is ", shape_of(args.in));
  int64_t elements = 0;
  require(!__builtin_mul_overflow(written.rows, written.cols, &elements), "the size of a write of ",
          written, " overflows");
  check_disjoint({out}, {in, indices});

  const DeviceScope scope(context, stream, {in, indices, out});
  write_rows(args, stream);
}

enum class Orientation { kSame, kTransposed };

void run(fp8_context* context, const fp8_copy_args& args, cudaStream_t stream,
         Orientation orientation) {
  const Region in = check_matrix("in", args.in), out = check_matrix("out", args.out);
  check_same_dtype(args.in, args.out);
  const bool transposes = orientation == Orientation::kTransposed;
  check_out_shape(args.out, transposes ? Shape{args.in.cols, args.in.rows} : shape_of(args.in));
  check_disjoint({out}, {in});

  const DeviceScope scope(context, stream, {in, out});
  if (transposes) return transpose(args.in, args.out, stream);
  copy(args.in, args.out, stream);
}

template <class Args, class... More>
fp8_status call(const char* name, fp8_context* context, const Args* args, void* stream,
                More... more) {
  return guard(name,
               [&] { run(context, read_struct("args", args), cudaStream_t(stream), more...); });
}

}  // namespace
}  // namespace fp8::rows

using namespace fp8;

fp8_status fp8_column_sums(fp8_context* context, const fp8_column_sums_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

fp8_status fp8_column_sums_workspace_size(const fp8_column_sums_args* args, size_t* bytes) {
  return guard(__func__, [&] {
    const fp8_matrix in = read_struct("args", args).in;
    require(bytes != nullptr, "`bytes` is a null pointer");
    require(in.rows >= 0 && in.cols >= 0, "the shape of `in` is negative: ", shape_of(in));
    *bytes = rows::column_sums_workspace_bytes(in);
  });
}

fp8_status fp8_combine_rows(fp8_context* context, const fp8_combine_rows_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

fp8_status fp8_combine_rows_backward(fp8_context* context,
                                     const fp8_combine_rows_backward_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

fp8_status fp8_route(fp8_context* context, const fp8_route_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

fp8_status fp8_pad_groups(fp8_context* context, const fp8_pad_groups_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

fp8_status fp8_copy(fp8_context* context, const fp8_copy_args* args, void* stream) {
  return rows::call(__func__, context, args, stream, rows::Orientation::kSame);
}

fp8_status fp8_transpose(fp8_context* context, const fp8_copy_args* args, void* stream) {
  return rows::call(__func__, context, args, stream, rows::Orientation::kTransposed);
}

fp8_status fp8_write_rows(fp8_context* context, const fp8_write_rows_args* args, void* stream) {
  return rows::call(__func__, context, args, stream);
}

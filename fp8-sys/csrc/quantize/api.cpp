// The C functions of casts and quantization. Each checks its arguments before it needs a GPU.
#include "common/context.h"
#include "quantize/arguments.h"
#include "quantize/grouped.h"
#include "rows/launcher.h"

namespace fp8::quantize {
namespace {

void cast(fp8_context* context, const fp8_cast_args& args, cudaStream_t stream) {
  const Region in = check_matrix("in", args.in), out = check_matrix("out", args.out);
  const char *from = name_of(args.in.dtype), *to = name_of(args.out.dtype);
  require(is_high_precision(args.in.dtype) || is_high_precision(args.out.dtype),
          "there is no direct cast from ", from, " to ", to,
          "; requantize with fp8_quantize() instead");
  check_shape("out", args.out, shape_of(args.in), "like `in`");
  require(args.overflow == FP8_OVERFLOW_SATURATE || args.overflow == FP8_OVERFLOW_NON_FINITE,
          "`overflow` is ", args.overflow, ", which is no FP8_OVERFLOW_* value");
  check_disjoint({out}, {in});

  const DeviceScope scope(context, stream, {in, out});
  if (is_empty(args.in)) return;
  if (is_fp8(args.in.dtype)) return Launcher(stream).dequantize(Source{args.in}, args.out);
  if (is_high_precision(args.out.dtype)) return rows::convert(args.in, args.out, stream);
  Target target{args.out};
  target.saturates = args.overflow == FP8_OVERFLOW_SATURATE;
  Launcher(stream).rows(Source{args.in}, target, {});
}

void find_amax(fp8_context* context, const fp8_amax_args& args, cudaStream_t stream) {
  Region in, out;
  const Job job = read_amax(args, in, out);
  const Region scratch =
      check_workspace(args.workspace, args.workspace_bytes, workspace_bytes(job));
  check_disjoint({out, scratch}, {in});

  const DeviceScope scope(context, stream, {in, out, scratch});
  run(job, args.workspace, stream);
}

void quantize(fp8_context* context, const fp8_quantize_args& args, cudaStream_t stream,
              int64_t heads) {
  QuantizeRegions r;
  const Job job = read_quantize(args, heads, r);
  const Region scratch =
      check_workspace(args.workspace, args.workspace_bytes, workspace_bytes(job));
  // A residual that is updated in place is checked for overlap only as an output.
  if (r.second.start == r.residual_out.start && r.second.pitch == r.residual_out.pitch) {
    r.second = {};
  }
  check_disjoint(
      {r.codes[0], r.codes[1], r.scales[0], r.scales[1], r.amax, r.residual_out, scratch},
      {r.in, r.in_scales, r.second, r.weight, r.bias, r.indices, r.given[0], r.given[1]});

  const DeviceScope scope(
      context, stream,
      {r.in, r.in_scales, r.second, r.weight, r.bias, r.indices, r.given[0], r.given[1], r.codes[0],
       r.codes[1], r.scales[0], r.scales[1], r.amax, r.residual_out, scratch});
  run(job, args.workspace, stream);
}

void scatter(fp8_context* context, const fp8_quantize_scatter_args& args, cudaStream_t stream) {
  const Region in = check_high_precision_matrix("in", args.in);
  const Region indices =
      check_matrix("indices", {const_cast<int32_t*>(args.indices), args.in.rows,
                               args.indices_per_row, args.indices_per_row, FP8_DTYPE_F32});
  const Region codes = check_fp8_matrix("codes", args.codes);
  check_shape("codes", args.codes, {args.codes.rows, args.in.cols}, "to have the columns of `in`");
  const Shape shape = shape_of(args.codes), block{args.scales.block_rows, args.scales.block_cols};
  Target target{args.codes, read_blocks("scales", block, shape), args.scales.data};
  require(block.rows == 1, "the block of `scales` is ", block, ", but it must be a row or 1×128");
  target.scaling = FP8_SCALING_DYNAMIC;
  target.rule = read_rule("rule", args.rule, args.codes.dtype);
  const Region scales = check_scales("scales", args.scales, "codes", shape);
  check_disjoint({codes, scales}, {in, indices});

  const DeviceScope scope(context, stream, {in, indices, codes, scales});
  if (indices.empty() || scales.empty()) return;
  // Rows of no values still have scales, which are the same for all.
  if (in.empty()) return Launcher(stream).empty_scales(target, args.codes.rows);
  Launcher(stream).scatter(Source{args.in}, target, args.indices, args.indices_per_row);
}

void dequantize(fp8_context* context, const fp8_dequantize_args& args, cudaStream_t stream) {
  const Shape shape = shape_of(args.codes);
  const Region codes = check_fp8_matrix("codes", args.codes);
  const ScaleBlocks blocks =
      read_blocks("scales", {args.scales.block_rows, args.scales.block_cols}, shape);
  const Region scales = check_scales("scales", args.scales, "codes", shape);
  const Region out = check_high_precision_matrix("out", args.out);
  check_shape("out", args.out, shape, "like `codes`");
  check_disjoint({out}, {codes, scales});

  const DeviceScope scope(context, stream, {codes, scales, out});
  if (is_empty(args.codes)) return;
  Launcher(stream).dequantize(Source{args.codes, args.scales.data, blocks}, args.out);
}

void count_codes(fp8_context* context, const fp8_count_codes_args& args, cudaStream_t stream) {
  const Region codes = check_fp8_matrix("codes", args.codes);
  const Region counts = check_buffer("counts", args.counts, 2 * sizeof(uint64_t), sizeof(uint64_t));
  check_disjoint({counts}, {codes});

  const DeviceScope scope(context, stream, {codes, counts});
  Launcher(stream).count_codes(args.codes, args.counts, context->info.sm_count);
}

void update_scales(fp8_context* context, const fp8_update_scales_args& args, cudaStream_t stream) {
  const Region history = check_matrix("history", args.history);
  require(args.history.dtype == FP8_DTYPE_F32, "`history` must be f32, but it is ",
          name_of(args.history.dtype));
  require(args.history.cols > 0, "`history` needs at least one column, but it is ",
          shape_of(args.history));
  require(is_fp8(args.dtype), "`dtype` must be an FP8 format, but it is ", name_of(args.dtype));
  require(args.choice == FP8_AMAX_CHOICE_MAX || args.choice == FP8_AMAX_CHOICE_MOST_RECENT,
          "`choice` is ", args.choice, ", which is no FP8_AMAX_CHOICE_* value");
  const Rule rule = read_rule("rule", args.rule, args.dtype);

  const auto check_floats = [&](const char* name, const float* data) {
    return check_buffer(name, data, args.history.rows * sizeof(float), alignof(float));
  };
  const Region amax = check_floats("amax", args.amax);
  const Region multipliers = check_floats("multipliers", args.multipliers);
  const Region scales = args.scales ? check_floats("scales", args.scales) : Region{};
  const Region flag = check_optional("non_finite", args.non_finite);
  check_disjoint({history, multipliers, scales, flag}, {amax});

  const DeviceScope scope(context, stream, {history, amax, multipliers, scales, flag});
  if (args.history.rows > 0) Launcher(stream).update_scales(args, rule);
}

template <class Op, class Args, class... More>
fp8_status call(const char* name, Op op, fp8_context* context, const Args* args, void* stream,
                More... more) {
  return guard(name, [&] {
    op(context, read_struct("args", args), static_cast<cudaStream_t>(stream), more...);
  });
}

template <class Args, class Read>
fp8_status query(const char* name, const Args* args, size_t* bytes, Read read_job) {
  return guard(name, [&] {
    Args shapes = read_struct("args", args);
    require(bytes != nullptr, "`bytes` is a null pointer");
    disregard_pointers(shapes);
    *bytes = workspace_bytes(read_job(shapes));
  });
}

}  // namespace
}  // namespace fp8::quantize

namespace ops = fp8::quantize;

fp8_status fp8_cast(fp8_context* context, const fp8_cast_args* args, void* stream) {
  return ops::call(__func__, ops::cast, context, args, stream);
}

fp8_status fp8_amax(fp8_context* context, const fp8_amax_args* args, void* stream) {
  return ops::call(__func__, ops::find_amax, context, args, stream);
}

fp8_status fp8_amax_workspace_size(const fp8_amax_args* args, size_t* bytes) {
  return ops::query(__func__, args, bytes, [](const fp8_amax_args& shapes) {
    fp8::Region in, out;
    return ops::read_amax(shapes, in, out);
  });
}

fp8_status fp8_quantize(fp8_context* context, const fp8_quantize_args* args, void* stream) {
  return ops::call(__func__, ops::quantize, context, args, stream, 1);
}

fp8_status fp8_quantize_heads(fp8_context* context, const fp8_quantize_args* args, int64_t heads,
                              void* stream) {
  return ops::call(__func__, ops::quantize, context, args, stream, heads);
}

fp8_status fp8_quantize_workspace_size(const fp8_quantize_args* args, size_t* bytes) {
  return ops::query(__func__, args, bytes, [](const fp8_quantize_args& shapes) {
    ops::QuantizeRegions regions;
    return ops::read_quantize(shapes, 1, regions);
  });
}

fp8_status fp8_quantize_scatter(fp8_context* context, const fp8_quantize_scatter_args* args,
                                void* stream) {
  return ops::call(__func__, ops::scatter, context, args, stream);
}

fp8_status fp8_quantize_grouped(fp8_context* context, const fp8_quantize_grouped_args* args,
                                void* stream) {
  return ops::call(__func__, ops::quantize_grouped, context, args, stream);
}

fp8_status fp8_quantize_grouped_workspace_size(int64_t rows, int64_t cols, int64_t count,
                                               size_t* bytes) {
  return fp8::guard(__func__, [&] {
    fp8::require(bytes != nullptr, "`bytes` is a null pointer");
    *bytes = ops::grouped_workspace_bytes({rows, cols}, count);
  });
}

fp8_status fp8_dequantize(fp8_context* context, const fp8_dequantize_args* args, void* stream) {
  return ops::call(__func__, ops::dequantize, context, args, stream);
}

fp8_status fp8_count_codes(fp8_context* context, const fp8_count_codes_args* args, void* stream) {
  return ops::call(__func__, ops::count_codes, context, args, stream);
}

fp8_status fp8_update_scales(fp8_context* context, const fp8_update_scales_args* args,
                             void* stream) {
  return ops::call(__func__, ops::update_scales, context, args, stream);
}

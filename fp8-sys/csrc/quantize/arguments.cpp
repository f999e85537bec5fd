#include "quantize/arguments.h"

#include <cfloat>
#include <cmath>

namespace fp8::quantize {
namespace {

constexpr float kDefaultEpsilon = 1e-5f;
constexpr int kMaxMargin = 64;
constexpr uint32_t kExponentBits = 0x7F800000;

struct OutputNames {
  const char *codes, *scales, *scaling, *given, *rule;
};
constexpr OutputNames kOutputNames[] = {
    {"out.codes", "out.scales", "out.scaling", "out.given", "out.rule"},
    {"transposed.codes", "transposed.scales", "transposed.scaling", "transposed.given",
     "transposed.rule"}};

constexpr const char* kProducerNames[] = {"FP8_PRODUCER_NONE",         "FP8_PRODUCER_LAYER_NORM",
                                          "FP8_PRODUCER_RMS_NORM",     "FP8_PRODUCER_SILU_MUL",
                                          "FP8_PRODUCER_GATHER",       "FP8_PRODUCER_GELU_MUL",
                                          "FP8_PRODUCER_GELU_TANH_MUL"};

Shape block_of(const fp8_scales& scales) { return {scales.block_rows, scales.block_cols}; }

Extent extent_of(int64_t size) { return size == FP8_WHOLE_AXIS ? kWhole : size == 1 ? kOne : k128; }

int64_t count_blocks(int64_t size, int64_t extent) {
  return extent == FP8_WHOLE_AXIS ? 1 : ceil_div(size, extent);
}

float read_limit(const char* rule, const char* field, float limit) {
  require(limit == 0 || (limit >= FLT_MIN && limit <= FLT_MAX), "`", rule, ".", field, "` is ",
          limit, ", but it must be finite and at least ", FLT_MIN, ", or 0 for no limit");
  return limit == 0 ? FLT_MAX : limit;
}

Region check_vector(const char* name, const fp8_matrix& vector, int64_t length, const char* why) {
  if (!is_given(vector)) return {};
  check_shape(name, vector, {1, length}, why);
  return check_high_precision_matrix(name, vector);
}

Region check_like_input(const char* name, const fp8_matrix& matrix, const fp8_matrix& in) {
  if (!is_given(matrix)) return {};
  check_shape(name, matrix, shape_of(in), "like `in`");
  require(matrix.dtype == in.dtype, "`", name, "` must be ", name_of(in.dtype),
          " like `in`, but it is ", name_of(matrix.dtype));
  return check_matrix(name, matrix);
}

void check_producer_fields(const fp8_quantize_args& args) {
  const fp8_producer producer = args.producer;
  require(producer >= FP8_PRODUCER_NONE && producer <= FP8_PRODUCER_GELU_TANH_MUL, "`producer` is ",
          producer, ", which is no FP8_PRODUCER_* value");
  const auto only_if = [&](bool is_used, const char* name, bool is_set) {
    require(is_used || !is_set, "`", name, "` is set, but ", kProducerNames[producer],
            " does not take it");
  };
  only_if(is_norm(producer), "epsilon", args.epsilon != 0);
  only_if(is_norm(producer), "weight", is_given(args.weight));
  only_if(producer == FP8_PRODUCER_LAYER_NORM, "bias", is_given(args.bias));
  only_if(producer == FP8_PRODUCER_RMS_NORM, "residual", is_given(args.residual));
  only_if(is_gated(producer), "up", is_given(args.up));
  only_if(producer == FP8_PRODUCER_GATHER, "indices", args.indices != nullptr);
  only_if(producer == FP8_PRODUCER_NONE, "transposed", is_given(args.transposed.codes));
  require(!is_gated(producer) || is_given(args.up), kProducerNames[producer], " needs `up`");
  require(is_given(args.residual) || !is_given(args.residual_out),
          "`residual_out` is set, but there is no `residual`");
  require(args.epsilon >= 0 && args.epsilon <= FLT_MAX, "`epsilon` is ", args.epsilon,
          ", but it must be finite and positive, or 0 for ", kDefaultEpsilon);
  require(producer == FP8_PRODUCER_NONE || is_high_precision(args.in.dtype),
          kProducerNames[producer], " needs `in` to be f32, f16 or bf16, but it is ",
          name_of(args.in.dtype));
}

// The output decides how many rows are gathered.
Region read_indices(const fp8_quantize_args& args, Source& source) {
  require(is_given(args.out.codes), "FP8_PRODUCER_GATHER needs `out.codes`");
  const int64_t rows = args.out.codes.rows;
  require(rows >= 0 && rows <= INT64_MAX / int{sizeof(int32_t)}, "`out.codes` is ",
          shape_of(args.out.codes),
          ", but its rows must neither be negative nor overflow `indices`");
  source.gather(args.indices, rows);
  return check_buffer("indices", args.indices, rows * sizeof(int32_t), alignof(int32_t));
}

// Makes each head a row of the values.
void split_heads(const fp8_quantize_args& args, int64_t heads, Source& source) {
  require(heads >= 1 && heads <= INT32_MAX && args.in.cols % heads == 0,
          "`heads` must be positive and divide the ", args.in.cols, " columns of `in`, but it is ",
          heads);
  if (heads == 1) return;
  require(is_high_precision(args.in.dtype), "heads need `in` to be f32, f16 or bf16, but it is ",
          name_of(args.in.dtype));
  require(args.producer != FP8_PRODUCER_GATHER && !is_given(args.residual) &&
              !is_given(args.transposed.codes),
          "heads combine with neither a gather, a `residual` nor `transposed`");
  require(!__builtin_mul_overflow(args.in.rows, heads, &source.in.rows),
          "the number of heads overflows: `in` is ", shape_of(args.in));
  source.in.cols /= heads;
  source.heads = heads;
}

Source read_source(const fp8_quantize_args& args, int64_t heads, QuantizeRegions& regions) {
  const fp8_matrix& in = args.in;
  regions.in = check_matrix("in", in);
  check_producer_fields(args);

  Source source{in};
  split_heads(args, heads, source);
  const int64_t width = source.in.cols;
  const char* like_a_row = heads == 1 ? "like a row of `in`" : "like a head of `in`";
  if (is_fp8(in.dtype)) {
    source.scales = args.in_scales.data;
    source.blocks = read_blocks("in_scales", block_of(args.in_scales), shape_of(in));
    regions.in_scales = check_scales("in_scales", args.in_scales, "in", shape_of(in));
  } else {
    require(!args.in_scales.data, "`in_scales` is set, but `in` is ", name_of(in.dtype),
            "; only FP8 input has scales");
  }
  const bool has_up = is_gated(args.producer);
  source.fused_op = is_given(args.residual) ? kAddRmsNorm : args.producer;
  source.epsilon = args.epsilon == 0 ? kDefaultEpsilon : args.epsilon;
  source.elements = std::max<int64_t>(width, 1);
  source.per_element = 1 / source.elements;
  source.second = has_up ? args.up : args.residual;
  source.residual_out = args.residual_out;
  source.weight = args.weight;
  source.bias = args.bias;
  regions.second = check_like_input(has_up ? "up" : "residual", source.second, in);
  regions.residual_out = check_like_input("residual_out", args.residual_out, in);
  regions.weight = check_vector("weight", args.weight, width, like_a_row);
  regions.bias = check_vector("bias", args.bias, width, like_a_row);
  if (args.producer == FP8_PRODUCER_GATHER) regions.indices = read_indices(args, source);
  return source;
}

const char* like_the_values(const Source& source) {
  return source.heads == 1 ? "like `in`" : "to have a row for each head of `in`";
}

// An `out` that has scales is meant to be FP8, whatever its dtype.
bool wants_values(const fp8_quantize_args& args) {
  const fp8_scales& scales = args.out.scales;
  return is_high_precision(args.in.dtype) && is_high_precision(args.out.codes.dtype) &&
         scales.rows == 0 && scales.cols == 0;
}

Target read_values_target(const fp8_quantize_args& args, const Source& source, Region& region) {
  const fp8_quantize_output& out = args.out;
  require(out.scaling == FP8_SCALING_DYNAMIC && !out.given && !is_given(args.transposed.codes) &&
              !is_given(args.amax),
          "`out.codes` is ", name_of(out.codes.dtype),
          ", but `out.scaling`, `out.given`, `transposed` and `amax` need it to be FP8");
  region = check_matrix("out.codes", out.codes);
  check_shape("out.codes", out.codes, shape_of(source.in), like_the_values(source));
  return {out.codes};
}

Target read_target(const fp8_quantize_args& args, const Source& source, int which,
                   QuantizeRegions& regions) {
  const Shape values = shape_of(source.in);
  const bool transposed = which == 1;
  const fp8_quantize_output& output = transposed ? args.transposed : args.out;
  const OutputNames& names = kOutputNames[which];
  if (!is_given(output.codes)) return {};

  const Shape shape = transposed ? Shape{values.cols, values.rows} : values;
  regions.codes[which] = check_fp8_matrix(names.codes, output.codes);
  check_shape(names.codes, output.codes, shape,
              transposed ? "like `in` transposed" : like_the_values(source));
  require(output.scaling >= FP8_SCALING_DYNAMIC && output.scaling <= FP8_SCALING_GIVEN_SCALE, "`",
          names.scaling, "` is ", output.scaling, ", which is no FP8_SCALING_* value");

  Target target{output.codes};
  target.blocks = read_blocks(names.scales, block_of(output.scales), shape, transposed);
  target.scales = output.scales.data;
  target.scaling = output.scaling;
  target.given = output.given;
  target.partials = output.given ? 1 : 0;
  require(
      (args.producer == FP8_PRODUCER_NONE && source.heads == 1) || !target.blocks.is_columnwise(),
      source.heads == 1 ? kProducerNames[args.producer] : "an input with heads",
      " needs scales for the tensor, rows or 1×128 blocks, but `", names.scales, "` has blocks of ",
      block_of(output.scales));

  if (target.uses_rule()) target.rule = read_rule(names.rule, output.rule, output.codes.dtype);
  if (target.uses_rule() || output.scales.data) {
    regions.scales[which] = check_scales(names.scales, output.scales, names.codes, shape);
  }
  if (target.is_dynamic()) {
    require(!output.given, "`", names.given, "` is set, but `", names.scaling,
            "` is FP8_SCALING_DYNAMIC");
  } else {
    fp8_scales given = output.scales;
    given.data = const_cast<float*>(output.given);
    regions.given[which] = check_scales(names.given, given, names.codes, shape);
  }
  return target;
}

// Never read: it only has to be aligned, and not null.
alignas(16) float placeholder;

void disregard_pointer(fp8_matrix& matrix) {
  matrix.data = is_present(matrix) ? &placeholder : nullptr;
}

}  // namespace

void check_shape(const char* name, const fp8_matrix& matrix, Shape expected, const char* reason) {
  require(matrix.rows == expected.rows && matrix.cols == expected.cols, "`", name, "` must be ",
          expected, " ", reason, ", but it is ", shape_of(matrix));
}

ScaleBlocks read_blocks(const char* name, Shape block, Shape shape, bool transposed) {
  constexpr int64_t kAll = FP8_WHOLE_AXIS;
  constexpr Shape kKnown[] = {{kAll, kAll},     {1, kAll},        {kAll, 1},
                              {1, kScaleBlock}, {kScaleBlock, 1}, {kScaleBlock, kScaleBlock}};
  const auto matches = [&](Shape known) {
    return known.rows == block.rows && known.cols == block.cols;
  };
  require(std::any_of(std::begin(kKnown), std::end(kKnown), matches), "the block of `", name,
          "` is ", block, ", but it must be the tensor, a row, a column, 1×128, 128×1 or 128×128");
  const Extent rows = extent_of(block.rows), cols = extent_of(block.cols);
  const int64_t across = count_blocks(shape.cols, block.cols);
  return transposed ? ScaleBlocks{cols, rows, 1, across} : ScaleBlocks{rows, cols, across, 1};
}

Rule read_rule(const char* name, const fp8_scale_rule& rule, fp8_dtype format) {
  require(rule.margin >= 0 && rule.margin <= kMaxMargin, "`", name, ".margin` is ", rule.margin,
          ", but it must be from 0 to ", kMaxMargin);
  return {largest_of(format), read_limit(name, "max_amax", rule.max_amax),
          std::ldexp(1.0f, -rule.margin), read_limit(name, "max_multiplier", rule.max_multiplier),
          rule.power_of_two ? kExponentBits : UINT32_MAX};
}

Job read_quantize(const fp8_quantize_args& args, int64_t heads, QuantizeRegions& regions) {
  Job job{read_source(args, heads, regions)};
  if (wants_values(args)) {
    job.targets[0] = read_values_target(args, job.source, regions.codes[0]);
    return job;
  }
  require(is_given(args.out.codes) || is_given(args.transposed.codes),
          "neither `out` nor `transposed` has codes");
  for (int which = 0; which < 2; ++which) {
    job.targets[which] = read_target(args, job.source, which, regions);
  }
  regions.amax = check_vector("amax", args.amax, 1, "to hold one value");
  job.amax = args.amax;
  return job;
}

Job read_amax(const fp8_amax_args& args, Region& in, Region& out) {
  in = check_high_precision_matrix("in", args.in);
  out = check_high_precision_matrix("out", args.out);
  const auto blocks = read_blocks("out", {args.block_rows, args.block_cols}, shape_of(args.in));
  const Shape grid{count_blocks(args.in.rows, args.block_rows),
                   count_blocks(args.in.cols, args.block_cols)};
  check_shape("out", args.out, grid, "to hold one value for each block of `in`");
  require(out.empty() || out.pitch == out.row_bytes, "`out` must be packed, but its rows hold ",
          args.out.cols, " elements and its stride is ", args.out.stride);

  Job job{Source{args.in}};
  if (blocks.is_tensor()) {
    job.amax = args.out;
  } else {
    job.targets[0].blocks = blocks;
    job.targets[0].scaling = FP8_SCALING_DYNAMIC;
    job.targets[0].amaxes = {args.out.data, args.out.dtype};
  }
  return job;
}

void disregard_pointers(fp8_quantize_args& args) {
  for (fp8_matrix* matrix :
       {&args.in, &args.out.codes, &args.transposed.codes, &args.amax, &args.weight, &args.bias,
        &args.residual, &args.residual_out, &args.up}) {
    disregard_pointer(*matrix);
  }
  args.in_scales.data = is_fp8(args.in.dtype) ? &placeholder : nullptr;
  args.indices =
      args.producer == FP8_PRODUCER_GATHER ? reinterpret_cast<int32_t*>(&placeholder) : nullptr;
  for (fp8_quantize_output* output : {&args.out, &args.transposed}) {
    output->scales.data = &placeholder;
    output->given = output->scaling == FP8_SCALING_DYNAMIC ? nullptr : &placeholder;
  }
}

void disregard_pointers(fp8_amax_args& args) {
  disregard_pointer(args.in);
  disregard_pointer(args.out);
}

}  // namespace fp8::quantize

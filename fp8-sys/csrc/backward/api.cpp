// fp8_quantize_backward(). It checks its arguments before it needs a GPU.
#include "backward/params.h"
#include "common/context.h"
#include "common/launch.h"
#include "quantize/arguments.h"

namespace fp8::backward {
namespace {

using namespace quantize;

constexpr int kOutputs = 2 * kMaxResults - 1;

struct OutputNames {
  const char *output, *codes, *scales, *rule;
};
#define FP8_NAMES(output) {output, output ".codes", output ".scales", output ".rule"}
constexpr OutputNames kNames[kOutputs] = {FP8_NAMES("transposed"), FP8_NAMES("grads[0]"),
                                          FP8_NAMES("transposed_grads[0]"), FP8_NAMES("grads[1]"),
                                          FP8_NAMES("transposed_grads[1]")};

void check_vectors(const char* name, const fp8_matrix& matrix) {
  const int alignment = is_fp8(matrix.dtype) ? 8 : 16;
  require(matrix.cols % kChunk == 0 && (matrix.rows == 1 || matrix.stride % kChunk == 0) &&
              is_aligned(matrix.data, alignment),
          "`", name, "` must be aligned to ", alignment, " bytes, with a width and a stride that ",
          "are multiples of 8, but it is ", shape_of(matrix), " at ", matrix.data,
          " with a stride of ", matrix.stride);
}

Region check_input(const char* name, const fp8_matrix& matrix, const fp8_matrix& in) {
  const Region region = check_matrix(name, matrix);
  check_shape(name, matrix, shape_of(in), "like `in`");
  require(matrix.dtype == in.dtype, "`", name, "` must be ", name_of(in.dtype),
          " like `in`, but it is ", name_of(matrix.dtype));
  check_vectors(name, matrix);
  return region;
}

Target read_target(const OutputNames& names, const fp8_quantize_output& output,
                   const fp8_matrix& in, bool transposed, Region& codes, Region& scales) {
  const Shape shape = transposed ? Shape{in.cols, in.rows} : shape_of(in);
  const Shape block{output.scales.block_rows, output.scales.block_cols};
  codes = check_fp8_matrix(names.codes, output.codes);
  check_shape(names.codes, output.codes, shape, transposed ? "like `in` transposed" : "like `in`");
  require(!is_fnuz(output.codes.dtype), "`", names.codes, "` must be e4m3 or e5m2, but it is ",
          name_of(output.codes.dtype));
  if (!transposed) check_vectors(names.codes, output.codes);
  require(output.scaling == FP8_SCALING_DYNAMIC && !output.given, "`", names.output,
          "` must have FP8_SCALING_DYNAMIC, and nothing `given`");
  require(!read_blocks(names.scales, block, shape).is_columnwise(), "`", names.scales,
          "` must be for the tensor, rows or 1×128 blocks, but it has blocks of ", block);
  scales = check_scales(names.scales, output.scales, names.codes, shape);

  Target target{output.codes};
  target.blocks = read_blocks(names.scales, block, shape, transposed);
  target.scales = output.scales.data;
  target.scaling = FP8_SCALING_GIVEN_AMAX;
  target.rule = read_rule(names.rule, output.rule, output.codes.dtype);
  return target;
}

void run(fp8_context* context, const fp8_quantize_backward_args& args, cudaStream_t stream) {
  const fp8_matrix& in = args.in;
  const bool is_norm = args.producer == FP8_PRODUCER_RMS_NORM;
  require(is_norm || args.producer == FP8_PRODUCER_SILU_MUL, "`producer` is ", args.producer,
          ", but it must be FP8_PRODUCER_RMS_NORM or FP8_PRODUCER_SILU_MUL");
  require(in.dtype == FP8_DTYPE_F16 || in.dtype == FP8_DTYPE_BF16,
          "`in` must be f16 or bf16, but it is ", name_of(in.dtype));
  Region inputs[3] = {check_input("in", in, in)};
  require(!is_empty(in), "`in` must have elements, but it is ", shape_of(in));
  const fp8_quantize_output* outputs[kOutputs] = {&args.transposed, &args.grads[0],
                                                  &args.transposed_grads[0], &args.grads[1],
                                                  &args.transposed_grads[1]};
  if (is_norm) {
    bool has_others = is_present(args.up) || is_present(args.grad);
    for (int i = 1; i < kOutputs; ++i) has_others |= is_present(outputs[i]->codes);
    require(!has_others, "FP8_PRODUCER_RMS_NORM takes no `up` or `grad`, and writes no gradients");
    inputs[1] = check_optional_vector("weight", args.weight, in.cols);
    if (is_present(args.weight)) check_vectors("weight", args.weight);
    inputs[2] = check_buffer("inverse_rms", args.inverse_rms, in.rows * sizeof(float), 4);
  } else {
    require(!is_present(args.weight) && !args.inverse_rms,
            "FP8_PRODUCER_SILU_MUL takes no `weight` or `inverse_rms`");
    inputs[1] = check_input("up", args.up, in);
    inputs[2] = check_input("grad", args.grad, in);
  }

  const int64_t across = ceil_div(in.cols, kTileSize);
  const int64_t tiles = ceil_div(in.rows, kTileSize) * across;
  require(tiles <= INT32_MAX, "`in` is ", shape_of(in), ", which is too large; split it by rows");
  Params params{uint32_t(tiles), uint32_t(across), in, args.up, args.grad, args.weight};
  params.inverse_rms = args.inverse_rms;
  Region c[kOutputs], s[kOutputs];
  size_t bytes = 0;
  for (int i = 0; i < (is_norm ? 1 : kOutputs); ++i) {
    const bool transposed = i % 2 == 0;
    Target& target = (transposed ? params.transposed : params.plain)[(i + 1) / 2];
    target = read_target(kNames[i], *outputs[i], in, transposed, c[i], s[i]);
    target.given = reinterpret_cast<float*>(uintptr_t(args.workspace) + bytes);
    bytes += s[i].span();
  }
  const Region scratch = check_workspace(args.workspace, args.workspace_bytes, bytes);
  check_disjoint({c[0], c[1], c[2], c[3], c[4], s[0], s[1], s[2], s[3], s[4], scratch},
                 {inputs[0], inputs[1], inputs[2]});

  const DeviceScope scope(context, stream,
                          {inputs[0], inputs[1], inputs[2], c[0], c[1], c[2], c[3], c[4], s[0],
                           s[1], s[2], s[3], s[4], scratch});
  check_cuda(cudaMemsetAsync(args.workspace, 0, bytes, stream), "clear `workspace`");
  const Kernels kernels = kernels_for(args.producer, in.dtype);
  launch_kernel(kernels.find_amaxes, {params.tiles, kTileThreads, stream}, params);
  launch_kernel(kernels.cast, {params.tiles, kTileThreads, stream}, params);
}

}  // namespace

void load_kernels() {
  for (const fp8_producer producer : {FP8_PRODUCER_RMS_NORM, FP8_PRODUCER_SILU_MUL}) {
    for (const fp8_dtype dtype : {FP8_DTYPE_F16, FP8_DTYPE_BF16}) {
      const Kernels kernels = kernels_for(producer, dtype);
      load_kernel(kernels.find_amaxes);
      load_kernel(kernels.cast);
    }
  }
}

}  // namespace fp8::backward

fp8_status fp8_quantize_backward(fp8_context* context, const fp8_quantize_backward_args* args,
                                 void* stream) {
  return fp8::guard("fp8_quantize_backward", [&] {
    fp8::backward::run(context, fp8::read_struct("args", args), cudaStream_t(stream));
  });
}

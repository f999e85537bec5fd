#include "quantize/grouped.h"

#include "quantize/arguments.h"
#include "rows/padded.h"

namespace fp8::quantize {
namespace {

// Where each array starts in the workspace, in bytes. The schedule comes first.
struct Layout {
  int64_t ends, pending, amaxes[2], size;
};

Layout workspace_layout(Shape values, int64_t count) {
  require(values.rows >= 0 && values.cols >= 0 && count >= 0, "the values are ", values, " in ",
          count, " groups, but no size may be negative");
  const int64_t bands = values.rows / kTileSize + ceil_div(rows::kMaxExtraCols, kTileSize) +
                        std::min<int64_t>(count, INT32_MAX);
  const int64_t across = std::max<int64_t>(ceil_div(values.cols, kTileSize), 1);
  // The kernels count rows and thread blocks in 32 bits.
  if (bands > INT32_MAX / kTileSize || across > INT32_MAX / 2 / bands) {
    fail(FP8_ERROR_UNSUPPORTED, "values of ", values, " in ", count,
         " groups are too many for one call; split them by groups");
  }
  Layout layout{};
  layout.size = 2 * bands * sizeof(Band);
  const auto take = [&](int64_t words) {
    const int64_t bytes = words * sizeof(uint32_t);
    return (layout.size += bytes) - bytes;
  };
  layout.ends = take(count);
  layout.pending = take(count * across);
  layout.amaxes[0] = take(values.rows);
  layout.amaxes[1] = take(count * values.cols);
  return layout;
}

struct Output {
  const char *codes_name, *scales_name;
  const fp8_matrix& codes;
  const fp8_scales& scales;
  Region codes_region{}, scales_region{};
};

// Checks an output whose matrices have the shape `each`, and fills in its target.
void read_output(const fp8_quantize_grouped_args& args, Output& output, int which, Shape each,
                 GroupedParams& params) {
  const fp8_scales& scales = output.scales;
  const Shape block{scales.block_rows, scales.block_cols};
  const int64_t matrices = args.offsets ? 1 : args.count;
  output.codes_region = check_fp8_matrix(output.codes_name, output.codes);
  check_shape(output.codes_name, output.codes, {matrices * each.rows, each.cols},
              which ? "to hold each group transposed" : "like the values");

  Target& target = params.targets[which] = Target{output.codes};
  target.blocks = read_blocks(output.scales_name, block, each, which == 1);
  const bool per_row = block.rows == 1 && block.cols == FP8_WHOLE_AXIS;
  require(per_row || (block.cols == kScaleBlock && (block.rows == 1 || !args.offsets)),
          "the block of `", output.scales_name, "` is ", block,
          ", but it must be a row or 1×128, or 128×128 if there are no `offsets`");
  const Shape grid{ceil_div(each.rows, block.rows), per_row ? 1 : ceil_div(each.cols, kScaleBlock)};
  const bool is_stack = !args.offsets || (which == 1 && per_row);
  const fp8_matrix packed{scales.data, scales.rows, scales.cols, scales.cols, FP8_DTYPE_F32};
  check_shape(output.scales_name, packed, {(is_stack ? args.count : 1) * grid.rows, grid.cols},
              "for these codes and groups");
  output.scales_region = check_matrix(output.scales_name, packed);

  params.scales_strides[which] = is_stack ? grid.rows * grid.cols : 0;
  target.scales = output.scales_region.empty() ? nullptr : scales.data;
  target.scaling = per_row ? FP8_SCALING_GIVEN_AMAX : FP8_SCALING_DYNAMIC;
  target.rule = read_rule("rule", args.rule, output.codes.dtype);
  if (per_row) params.steps = 2;
}

}  // namespace

size_t grouped_workspace_bytes(Shape values, int64_t count) {
  return workspace_layout(values, count).size;
}

void quantize_grouped(fp8_context* context, const fp8_quantize_grouped_args& args,
                      cudaStream_t stream) {
  const Region in = check_high_precision_matrix("in", args.in);
  const bool gathers = args.indices || args.index_count != 0;
  const Shape values{gathers ? args.index_count : args.in.rows, args.in.cols};
  const Layout layout = workspace_layout(values, args.count);
  const Region indices =
      check_buffer("indices", args.indices, args.index_count * sizeof(int32_t), alignof(int32_t));
  const Region offsets = args.offsets ? rows::check_offsets(args.offsets, args.count) : Region{};
  require(args.offsets || (args.count ? values.rows % args.count : values.rows) == 0,
          "with no `offsets`, the values are `count` = ", args.count,
          " matrices of one shape, but they have ", values.rows, " rows");
  require(is_given(args.codes) || is_given(args.transposed_codes),
          "neither `codes` nor `transposed_codes` is given");

  GroupedParams params{};
  params.source = {args.in};
  if (gathers) params.source.gather(args.indices, values.rows);
  params.offsets = args.offsets;
  params.count = args.count;
  params.matrix_rows = args.offsets || args.count == 0 ? values.rows : values.rows / args.count;
  params.limit = values.rows;
  params.steps = 1;
  Output out{"codes", "scales", args.codes, args.scales};
  Output transposed{"transposed_codes", "transposed_scales", args.transposed_codes,
                    args.transposed_scales};
  if (is_given(out.codes)) read_output(args, out, 0, {params.matrix_rows, values.cols}, params);
  if (is_given(transposed.codes)) {
    const int64_t width = args.offsets ? transposed.codes.cols : params.matrix_rows;
    if (args.offsets) {
      params.limit = rows::check_padded_cols(transposed.codes_name, width, values.rows, args.count);
    }
    read_output(args, transposed, 1, {values.cols, width}, params);
    params.targets[1].codes.rows = values.cols;
  }
  const Region scratch = check_workspace(args.workspace, args.workspace_bytes, layout.size);
  check_disjoint({out.codes_region, out.scales_region, transposed.codes_region,
                  transposed.scales_region, scratch},
                 {in, indices, offsets});

  const DeviceScope scope(context, stream,
                          {in, indices, offsets, out.codes_region, out.scales_region,
                           transposed.codes_region, transposed.scales_region, scratch});
  if (args.count == 0) return;
  Target& first = params.targets[0];
  if (!args.offsets && !is_given(transposed.codes) && first.blocks.rows == kOne &&
      !is_empty(params.source.in)) {
    // These scales do not depend on where a matrix ends, and the row kernel reads its input once.
    first.scaling = FP8_SCALING_DYNAMIC;
    Launcher(stream).rows(params.source, first, {});
    return;
  }
  char* bytes = static_cast<char*>(args.workspace);
  params.schedule = reinterpret_cast<Band*>(bytes);
  params.ends = reinterpret_cast<int32_t*>(bytes + layout.ends);
  params.pending = reinterpret_cast<uint32_t*>(bytes + layout.pending);
  for (const int which : {0, 1}) {
    params.amaxes[which] = reinterpret_cast<uint32_t*>(bytes + layout.amaxes[which]);
  }
  Launcher(stream).groups(params);
}

}  // namespace fp8::quantize

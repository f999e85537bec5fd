#include "gemm/batch.h"

namespace fp8::gemm {
namespace {

constexpr uint64_t kMaxBatchBytes = uint64_t{1} << 60;

// The memory of `count` regions that lie `stride` elements apart.
Region repeat(Region first, int64_t count, int64_t stride, int element_bytes) {
  require(stride >= 0, "the batch stride of `", first.name, "` is negative: ", stride);
  if (count == 0) first.rows = 0;
  if (first.empty() || count == 1 || stride == 0) return first;
  uint64_t offset = 0;
  require(!__builtin_mul_overflow(stride, (count - 1) * element_bytes, &offset) &&
              offset <= kMaxBatchBytes,
          "the size of `", first.name, "` overflows: it has ", count, " batches with stride ",
          stride);
  if (uint64_t(stride) * element_bytes == first.rows * first.pitch) {
    first.rows *= count;
    return first;
  }
  const uint64_t bytes = offset + first.span();
  return {first.name, first.start, 1, bytes, bytes};
}

void check_tma_stride(const Region& region, int64_t stride, fp8_dtype dtype) {
  const int elements = kTmaAlignment / size_of(dtype);
  require(region.empty() || (stride % elements == 0 && stride < kMaxTmaPitch / size_of(dtype)),
          "the batch stride of `", region.name, "` must be a multiple of ", elements,
          " below 2^40 bytes, but it is ", stride);
}

// Either one output follows another, or they lie side by side within a row's stride.
void check_outputs_apart(const fp8_matrix& out, const fp8_gemm_batch& batch) {
  const int64_t stride = batch.out_stride;
  const bool follow = stride >= (out.rows - 1) * out.stride + out.cols;
  const bool beside = stride >= out.cols && (batch.count - 1) * stride + out.cols <= out.stride;
  require(follow || beside, "the batches of `out` overlap: each is ", shape_of(out),
          " with stride ", out.stride, ", and the batch stride is ", stride);
}

// Whether a kernel can number the tiles of a grouped GEMM in 30 bits, however its `rows` are
// spread. No tile is smaller than 8 rows by 64 or 64 by 32, each group may end in a partial one,
// and a band of the raster may add 2048 rows.
bool can_count_group_tiles(int64_t rows, int64_t n, int64_t groups) {
  return double(rows / 8 + 2 * groups + 2048 / 8) * ceil_div(n, 64) < 1 << 30;
}

void describe_groups(Call& call) {
  const fp8_gemm_batch& batch = call.batch;
  Problem& problem = call.problem;
  const Batch groups = Batch::of(call.args, batch);
  const int64_t count = std::max<int64_t>(batch.count, 1), capacity = groups.limit;
  const int32_t* ends = batch.offsets ? batch.offsets : batch.counts;
  call.ends = check_buffer(batch.offsets ? "offsets" : "counts", ends, batch.count * sizeof *ends,
                           alignof(int32_t));
  if (!can_count_group_tiles(groups.contiguous && !groups.along_k ? problem.m : problem.m * count,
                             problem.n, count)) {
    fail(FP8_ERROR_UNSUPPORTED, "the grouped GEMM has too many tiles: `out` is ",
         shape_of(call.args.out), ", with ", count, " groups");
  }
  problem.grouped = true;
  (groups.along_k ? problem.k : problem.m) = batch.expected_rows
                                                 ? std::min(batch.expected_rows, capacity)
                                             : batch.offsets ? ceil_div(capacity, count)
                                                             : capacity;
}

void check_strides_along_k(const Call& call) {
  const fp8_gemm_batch& batch = call.batch;
  const int64_t k = call.args.a.cols;
  require(k >= batch.count * kBlockK, "with ", batch.count, " groups along K, `a` needs ",
          batch.count * kBlockK, " columns of padding, but it has only ", k);
  require(batch.a_stride == 0 && batch.b_stride == 0,
          "with groups along K, the batch strides of `a` and `b` must be 0, but they are ",
          batch.a_stride, " and ", batch.b_stride);
  require(call.args.a_scales.block_cols == FP8_WHOLE_AXIS ||
              (batch.a_scales_stride == 0 && batch.b_scales_stride == 0),
          "with groups along K, the batch strides of block scales must be 0, but they are ",
          batch.a_scales_stride, " and ", batch.b_scales_stride);
}

}  // namespace

void check_batch_fields(Call& call) {
  fp8_gemm_args& args = call.args;
  const fp8_gemm_batch& batch = call.batch;
  require(batch.count >= 0 && batch.count <= kMaxSize, "the `count` of `batch` must be from 0 to ",
          kMaxSize, ", but it is ", batch.count);
  require(!batch.offsets || !batch.counts, "`batch` has both `offsets` and `counts`; give one");
  require(batch.expected_rows >= 0, "`expected_rows` is negative: ", batch.expected_rows);
  if (args.flags & FP8_GEMM_GROUPS_ALONG_K) {
    require(batch.offsets || batch.count == 0, "groups along K need a `batch` with `offsets`");
    check_strides_along_k(call);
  } else if (batch.offsets) {
    require(
        batch.a_stride == 0 && batch.a_scales_stride == 0 && batch.out_stride == 0,
        "with `offsets`, the batch strides of `a`, `a_scales` and `out` must be 0, but they are ",
        batch.a_stride, ", ", batch.a_scales_stride, " and ", batch.out_stride);
    require(!call.gate || call.gate->out_scales_stride == 0,
            "with `offsets`, `out_scales_stride` must be 0");
  }
  if (batch.count > 0) return;

  // There is no first GEMM, so its matrices need no memory. They only pass through the checks.
  alignas(kTmaAlignment) static float nothing;
  args.a.data = args.b.data = args.out.data = args.b_scales.data = &nothing;
  if (is_fp8(args.a.dtype)) args.a_scales.data = &nothing;
  if (args.bias.cols > 0) args.bias.data = &nothing;
  if (call.gate && is_fp8(args.out.dtype)) call.gate->out_scales.data = &nothing;
}

void check_ends(const Call& call, const std::vector<int32_t>& ends) {
  const Batch batch = Batch::of(call.args, call.batch);
  for (size_t i = 0; i < ends.size(); ++i) {
    const int32_t begin = call.batch.offsets && i > 0 ? ends[i - 1] : 0;
    require(ends[i] >= begin && ends[i] <= batch.limit, "`", call.ends.name, "[", i,
            "]` must be from ", begin, batch.along_k ? " to T = " : " to M = ", batch.limit,
            ", but it is ", ends[i]);
  }
}

void check_batch(Call& call, Engine engine) {
  const fp8_gemm_args& args = call.args;
  const fp8_gemm_batch& batch = call.batch;
  const int64_t count = call.problem.batches = batch.count;
  call.a = repeat(call.a, count, batch.a_stride, size_of(args.a.dtype));
  call.b = repeat(call.b, count, batch.b_stride, size_of(args.b.dtype));
  call.a_scales = repeat(call.a_scales, count, batch.a_scales_stride, sizeof(float));
  call.b_scales = repeat(call.b_scales, count, batch.b_scales_stride, sizeof(float));
  call.bias = repeat(call.bias, count, batch.bias_stride, size_of(args.bias.dtype));
  call.out = repeat(call.out, count, batch.out_stride, size_of(args.out.dtype));
  if (count > 1 && engine == Engine::kTensorCores) {
    check_tma_stride(call.a, batch.a_stride, args.a.dtype);
    check_tma_stride(call.b, batch.b_stride, args.b.dtype);
  }
  const bool along_k = args.flags & FP8_GEMM_GROUPS_ALONG_K;
  if (count > 1 && (!batch.offsets || along_k) && !call.out.empty()) {
    check_outputs_apart(args.out, batch);
    require(call.out_scales.empty() ||
                call.gating.scales_batch_stride >= int64_t(call.out_scales.span() / sizeof(float)),
            "the batches of `out_scales` overlap: their stride is ",
            call.gating.scales_batch_stride);
  }
  call.out_scales = repeat(call.out_scales, count, call.gating.scales_batch_stride, sizeof(float));
  if (batch.offsets || batch.counts || along_k) describe_groups(call);
}

}  // namespace fp8::gemm

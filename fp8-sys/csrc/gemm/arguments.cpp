#include "gemm/arguments.h"

#include "gemm/batch.h"
#include "sparse/layout.h"

namespace fp8::gemm {
namespace {

constexpr uint32_t kKnownFlags = FP8_GEMM_PAD_K | FP8_GEMM_ADD_TO_OUTPUT |
                                 FP8_GEMM_BATCH_INVARIANT | FP8_GEMM_NO_OVERLAP | FP8_GEMM_GATED |
                                 FP8_GEMM_GROUPS_ALONG_K;

void check_size(const char* name, int64_t size) {
  require(size >= 0 && size <= kMaxSize, name, " must be from 0 to ", kMaxSize, ", but it is ",
          size);
}

void check_format(const char* name, fp8_dtype format, Engine engine) {
  require(is_fp8(format), "`", name, "` must have an FP8 format, but it is ", name_of(format));
  if (is_fnuz(format) && engine == Engine::kTensorCores) {
    fail(FP8_ERROR_UNSUPPORTED, "`", name, "` is ", name_of(format),
         ", which NVIDIA's tensor cores cannot multiply; requantize it to e4m3 or e5m2");
  }
}

void check_settings(const Problem& problem, Engine engine) {
  check_size("M", problem.m);
  check_size("N", problem.n);
  check_size("K", problem.k);
  check_size("the count of batches", problem.batches);
  if (!is_high_precision(problem.a_dtype)) check_format("a", problem.a_dtype, engine);
  check_format("b", problem.b_dtype, engine);
  const fp8_dtype out = problem.out_dtype;
  require(is_high_precision(out) || (is_fp8(out) && !is_fnuz(out)),
          "`out` must be f32, f16, bf16, e4m3 or e5m2, but it is ", name_of(out));
  require(problem.accumulation == FP8_ACCUMULATION_PRECISE ||
              problem.accumulation == FP8_ACCUMULATION_FAST,
          "`accumulation` is ", problem.accumulation, ", which is no FP8_ACCUMULATION_* value");
  require((problem.flags & ~kKnownFlags) == 0, "`flags` has unknown bits: ", problem.flags);
  require(is_high_precision(out) || !(problem.flags & FP8_GEMM_ADD_TO_OUTPUT),
          "adding to the output needs an `out` of f32, f16 or bf16, but it is ", name_of(out));
  require(problem.sm_limit >= 0, "`sm_limit` is negative: ", problem.sm_limit);
}

void check_tma_layout(const Region& region, const fp8_matrix& matrix) {
  if (region.empty()) return;
  require(is_aligned(matrix.data, kTmaAlignment), "`", region.name,
          "` must be aligned to 16 bytes, but it is at ", matrix.data);
  const int bytes = size_of(matrix.dtype), elements = kTmaAlignment / bytes;
  require(region.rows == 1 ||
              (matrix.stride * bytes % kTmaAlignment == 0 && matrix.stride * bytes < kMaxTmaPitch),
          "the stride of `", region.name, "` must be a multiple of ", elements,
          " below 2^40, but it is ", matrix.stride);
}

bool has_block(const fp8_scales& scales, int64_t rows, int64_t cols) {
  return scales.block_rows == rows && scales.block_cols == cols;
}

fp8_gemm_scaling find_scaling(const fp8_scales& a, const fp8_scales& b, bool weight_only) {
  const bool a_blocks = has_block(a, 1, kBlockK);
  if ((a_blocks || weight_only) && has_block(b, kBlockK, kBlockK)) return FP8_GEMM_SCALING_BLOCKS;
  if (a_blocks && has_block(b, 1, kBlockK)) return FP8_GEMM_SCALING_GROUPS;
  const auto check_outer = [](const char* owner, const fp8_scales& scales) {
    if (scales.block_cols == FP8_WHOLE_AXIS && scales.block_rows <= 1) return;
    fail(FP8_ERROR_UNSUPPORTED, "`", owner,
         "` must be scaled per tensor or per row, but the block of `", owner, "_scales` is ",
         Shape{scales.block_rows, scales.block_cols},
         " (0 is a whole axis); the other choice is `a` in 1×128 against `b` in 128×128 or 1×128",
         ", or weight-only with `b` in 128×128");
  };
  check_outer("a", a);
  check_outer("b", b);
  return FP8_GEMM_SCALING_ROWS;
}

void check_gemm_scales(Call& call) {
  const fp8_gemm_args& args = call.args;
  const fp8_scales& a = args.a_scales;
  if (is_fp8(args.a.dtype)) {
    call.a_scales = check_scales("a_scales", a, "a", shape_of(args.a));
  } else {
    require(!a.data && a.rows == 0 && a.cols == 0 && has_block(a, 0, 0),
            "`a` must have an FP8 format to go with `a_scales`, but it is ", name_of(args.a.dtype));
  }
  call.b_scales = check_scales("b_scales", args.b_scales, "b", shape_of(args.b));
  call.problem.scaling = find_scaling(a, args.b_scales, !is_fp8(args.a.dtype));
}

void check_gate(Call& call) {
  const fp8_gemm_args& args = call.args;
  const fp8_gate& gate = *call.gate;
  require(gate.activation >= FP8_ACTIVATION_SILU && gate.activation <= FP8_ACTIVATION_GELU_TANH,
          "`activation` is ", gate.activation, ", which is no FP8_ACTIVATION_* value");
  require(!args.out_multiplier && !args.out_amax,
          "a gated GEMM takes neither `out_multiplier` nor `out_amax`");
  const fp8_scales& scales = gate.out_scales;
  call.gating = {gate.activation, scales.data, scales.cols, gate.out_scales_stride,
                 ScaleRule::read("rule", gate.rule, args.out.dtype)};
  if (is_fp8(args.out.dtype)) {
    require(has_block(scales, 1, kBlockK), "the block of `out_scales` must be 1×128, but it is ",
            Shape{scales.block_rows, scales.block_cols});
    call.out_scales = check_scales("out_scales", scales, "out", shape_of(args.out));
  } else {
    require(!scales.data, "`out_scales` is for FP8 output, but `out` is ", name_of(args.out.dtype));
  }
}

void check_gated_kind(const Problem& problem) {
  require(problem.n % 2 == 0,
          "`b` holds a gate and an up projection, so N must be even, but it is ", problem.n);
  require(problem.scaling != FP8_GEMM_SCALING_BLOCKS || problem.n / 2 % kBlockK == 0,
          "with `b` in 128×128 blocks, its gate must have a multiple of 128 rows, but it has ",
          problem.n / 2);
  if (problem.a_dtype != FP8_DTYPE_E4M3 || problem.b_dtype != FP8_DTYPE_E4M3 || problem.sparse ||
      problem.scaling == FP8_GEMM_SCALING_GROUPS) {
    fail(FP8_ERROR_UNSUPPORTED,
         "a gated GEMM needs `a` and a dense `b` in e4m3, with `b` scaled per tensor, per row or "
         "in 128×128 blocks");
  }
  if (problem.flags & (FP8_GEMM_ADD_TO_OUTPUT | FP8_GEMM_GROUPS_ALONG_K)) {
    fail(FP8_ERROR_UNSUPPORTED,
         "a gated GEMM can neither add to its output nor have groups along K");
  }
}

// Not every kind of GEMM combines with every other.
void check_kind(const Problem& problem, Engine engine) {
  require(problem.scaling >= FP8_GEMM_SCALING_ROWS && problem.scaling <= FP8_GEMM_SCALING_GROUPS,
          "`scaling` is ", problem.scaling, ", which is no FP8_GEMM_SCALING_* value");
  const bool blocks = problem.scaling != FP8_GEMM_SCALING_ROWS;
  const bool weight_only = is_high_precision(problem.a_dtype);
  if (problem.sparse && (blocks || weight_only || problem.batches || problem.grouped)) {
    fail(FP8_ERROR_UNSUPPORTED,
         "a sparse GEMM has no batch, and both sides must be FP8, scaled per tensor or per row");
  }
  if (weight_only && problem.scaling == FP8_GEMM_SCALING_GROUPS) {
    fail(FP8_ERROR_UNSUPPORTED,
         "a weight-only GEMM takes scales per tensor, per row or in 128×128 blocks");
  }
  if (problem.flags & FP8_GEMM_GATED) check_gated_kind(problem);
  if (problem.flags & FP8_GEMM_GROUPS_ALONG_K) {
    require(problem.grouped, "groups along K need a `batch` with `offsets`");
    if (weight_only || problem.scaling == FP8_GEMM_SCALING_BLOCKS) {
      fail(FP8_ERROR_UNSUPPORTED,
           "with groups along K, both sides must be FP8, scaled per tensor, per row or in 1×128 "
           "blocks");
    }
  }
  if (problem.a_dtype == FP8_DTYPE_F32 && engine == Engine::kTensorCores) {
    fail(FP8_ERROR_UNSUPPORTED, "a weight-only GEMM needs an `a` of f16 or bf16, but it is f32");
  }
}

Region check_packed(const fp8_matrix& b, size_t bytes) {
  require(b.cols % sparse::kSpanCols == 0, "K must be a multiple of 32, but `b` is ", shape_of(b));
  const size_t needed = sparse::packed_bytes(b.rows, b.cols);
  require(bytes == needed, "`b` has ", bytes, " packed bytes, but a ", shape_of(b), " matrix has ",
          needed);
  return check_buffer("b", b.data, bytes, kTmaAlignment);
}

}  // namespace

Request read_request(const fp8_gemm_args* args, std::optional<size_t> packed_bytes) {
  Request request{read_struct("args", args), {}, packed_bytes, {}};
  request.batch.count = 1;
  if (request.args.batch) request.batch = read_struct("batch", request.args.batch);
  return request;
}

Request read_gated_request(const fp8_gemm_args* args, const fp8_gate* gate) {
  Request request = read_request(args, {});
  request.args.flags |= FP8_GEMM_GATED;
  request.gate = read_struct("gate", gate);
  return request;
}

Call check_call(const Request& request, Engine engine) {
  Call call{};
  static_cast<Request&>(call) = request;
  const fp8_gemm_args& args = call.args;
  const std::optional<size_t> packed_bytes = call.packed_bytes;
  if (args.batch) check_batch_fields(call);
  call.a = check_matrix("a", args.a);
  if (!packed_bytes) call.b = check_fp8_matrix("b", args.b);
  call.out = check_matrix("out", args.out);
  const Problem& problem = call.problem = {sizeof(Problem),
                                           args.a.rows,
                                           args.b.rows,
                                           args.a.cols,
                                           args.a.dtype,
                                           args.b.dtype,
                                           args.out.dtype,
                                           args.accumulation,
                                           args.flags,
                                           args.sm_limit,
                                           packed_bytes.has_value(),
                                           FP8_GEMM_SCALING_ROWS,
                                           0,
                                           false};
  check_settings(problem, engine);

  require(args.a.cols == args.b.cols, "`a` is ", shape_of(args.a), " and `b` is ", shape_of(args.b),
          ", but both must have K columns");
  require(call.gate || !(args.flags & FP8_GEMM_GATED),
          "`flags` has FP8_GEMM_GATED, which needs the `gate` of fp8_gated_gemm()");
  const Shape out{problem.m, call.gate ? problem.n / 2 : problem.n};
  require(args.out.rows == out.rows && args.out.cols == out.cols, "`out` must be ", out,
          ", but it is ", shape_of(args.out));
  if (packed_bytes) call.b = check_packed(args.b, *packed_bytes);
  if (engine == Engine::kTensorCores) {
    require(problem.k % 16 == 0 || args.flags & (FP8_GEMM_PAD_K | FP8_GEMM_GROUPS_ALONG_K),
            "K must be a multiple of 16, but `a` is ", shape_of(args.a),
            "; set FP8_GEMM_PAD_K (`pad_k`) to pad it with zeros");
    check_tma_layout(call.a, args.a);
    check_tma_layout(call.b, args.b);
  }

  check_gemm_scales(call);
  call.bias = check_optional_vector("bias", args.bias, problem.n);
  require(!args.out_multiplier || is_fp8(args.out.dtype),
          "`out_multiplier` is for FP8 output, but `out` is ", name_of(args.out.dtype));
  call.multiplier = check_optional("out_multiplier", args.out_multiplier);
  call.amax = check_optional("out_amax", args.out_amax);
  if (call.gate) check_gate(call);
  if (args.batch) check_batch(call, engine);
  check_kind(problem, engine);
  check_disjoint(
      {call.out, call.out_scales, call.amax},
      {call.a, call.b, call.a_scales, call.b_scales, call.bias, call.multiplier, call.ends});
  return call;
}

Problem check_problem(const Problem* given) {
  const Problem problem = read_struct("problem", given);
  check_settings(problem, Engine::kTensorCores);
  check_kind(problem, Engine::kTensorCores);
  return problem;
}

fp8_device_info check_device(const fp8_device_info* given) {
  const fp8_device_info device = read_struct("device", given);
  const auto check_positive = [](const char* field, int64_t value) {
    require(value > 0, "the `", field, "` of `device` must be positive, but it is ", value);
  };
  check_positive("sm_count", device.sm_count);
  check_positive("sm_clock_khz", device.sm_clock_khz);
  check_positive("shared_memory_bytes", device.shared_memory_bytes);
  check_positive("l2_bytes", device.l2_bytes);
  check_positive("memory_bandwidth", device.memory_bandwidth);
  check_positive("resident_clusters[0]", device.resident_clusters[0]);
  return device;
}

}  // namespace fp8::gemm

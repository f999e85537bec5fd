#include "gemm/launcher.h"

#include "common/driver.h"
#include "common/launch.h"

namespace fp8::gemm {
namespace {

// TMA's encodings of L2 eviction policies.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;
// What device memory can deliver while one kernel hands over to the next.
constexpr int kPrefetchBytes = 4 << 20;

// A map from which TMA moves boxes of a matrix. It reads zeros past the edges, and writes nothing.
CUtensorMap make_map(const fp8_matrix& matrix, uint32_t box_rows, uint32_t box_cols) {
  const int bytes = size_of(matrix.dtype);
  const cuuint64_t size[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows)};
  // The stride of a single row means nothing, but TMA still wants it aligned.
  const cuuint64_t pitch = (matrix.rows == 1 ? round_up(matrix.cols, 16) : matrix.stride) * bytes;
  const cuuint32_t box[] = {box_cols, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  check_driver(
      driver().encode_tensor_map(
          &map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
          matrix.data, size, &pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
          box_cols * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a matrix to TMA");
  return map;
}

// Whether every row is whole, aligned runs of `elements`.
bool has_runs_of(const fp8_matrix& matrix, int elements) {
  return is_aligned(matrix.data, elements * size_of(matrix.dtype)) && matrix.cols % elements == 0 &&
         (matrix.rows == 1 || matrix.stride % elements == 0);
}

Store choose_store(const fp8_gemm_args& args) {
  const bool plain =
      size_of(args.out.dtype) == 2 && !args.out_amax && !(args.flags & FP8_GEMM_ADD_TO_OUTPUT);
  if (plain && has_runs_of(args.out, 8)) return Store::kTma;
  return has_runs_of(args.out, 4) ? Store::kVectors : Store::kScalars;
}

void map_operands(const fp8_gemm_args& args, const KernelShape& shape, Params& params) {
  const Tiling& tiling = params.tiling;
  const fp8_matrix& rows = params.transposed ? args.b : args.a;
  const fp8_matrix& cols = params.transposed ? args.a : args.b;
  if (shape.sparse) {
    params.panels = static_cast<const uint8_t*>(rows.data);
  } else {
    params.row_map = make_map(rows, shape.rows / tiling.cluster_cols, kBlockK);
  }
  params.col_map = make_map(cols, shape.cols / tiling.cluster_rows, kBlockK);
}

void map_output(const fp8_matrix& out, const KernelShape& shape, Params& params) {
  if (shape.cols >= kBoxCols) params.out_map = make_map(out, kSlabRows, kBoxCols);
  if (const int edge = shape.cols % kBoxCols) {
    params.out_edge_map =
        params.transposed ? make_map(out, edge, kSlabRows) : make_map(out, kSlabRows, edge);
  }
}

Divisors make_divisors(const Tiling& tiling, int m_patches) {
  return {Divisor::of(tiling.patches() / m_patches * tiling.band), Divisor::of(tiling.band),
          Divisor::of((m_patches - 1) % tiling.band + 1), Divisor::of(tiling.splits)};
}

// The blocks of K, in each block's share of B, that add up to kPrefetchBytes over the first wave.
int count_prefetch_blocks(const KernelShape& shape, const Params& params) {
  const Tiling& tiling = params.tiling;
  const int64_t patch_bytes = params.transposed ? shape.row_bytes() * tiling.cluster_rows
                                                : shape.cols * kBlockK * tiling.cluster_cols;
  const int64_t patches = ceil_div(tiling.clusters, tiling.band);
  return int(kPrefetchBytes / (patches * patch_bytes * tiling.splits));
}

}  // namespace

Operand make_operand(const fp8_matrix& matrix, const fp8_scales& scales) {
  return {int(matrix.rows), scales.block_rows == 1, scales.data, kEvictNormal};
}

Output make_output(const fp8_gemm_args& args) {
  return {args.out.data,       args.out.stride,
          args.out.dtype,      (args.flags & FP8_GEMM_ADD_TO_OUTPUT) != 0,
          args.out_multiplier, args.out_amax,
          args.bias.data,      args.bias.dtype};
}

void launch(const fp8_gemm_args& args, const Plan& plan, const Tiling& tiling, CUfunction function,
            cudaStream_t stream) {
  const KernelShape& shape = plan.shape();
  // An early block would wait on an SM that the limit is there to keep free.
  const bool overlap = !(args.flags & FP8_GEMM_NO_OVERLAP) && args.sm_limit == 0;

  const int m_patches = plan.transposed ? tiling.col_patches : tiling.row_patches;
  const Operand a = make_operand(args.a, args.a_scales);
  Operand b = make_operand(args.b, args.b_scales);
  // Weights that are swept once should not push the activations out of L2.
  if (m_patches <= tiling.band) b.cache_hint = kEvictFirst;

  Params params{};
  params.transposed = plan.transposed;
  params.rows = plan.transposed ? b : a;
  params.cols = plan.transposed ? a : b;
  params.out = make_output(args);
  params.tiling = tiling;
  params.by = make_divisors(tiling, m_patches);
  params.store = choose_store(args);
  params.prefetch_blocks = overlap ? count_prefetch_blocks(shape, params) : 0;
  map_operands(args, shape, params);
  if (params.store == Store::kTma) map_output(args.out, shape, params);

  const unsigned cluster = tiling.cluster_blocks();
  const size_t shared_bytes = plan.kernel->fixed_shared_bytes + tiling.stages * shape.stage_bytes();
  launch_kernel(function,
                {dim3(tiling.clusters * cluster), dim3(shape.threads()), stream, shared_bytes,
                 cluster, overlap},
                &params);
}

}  // namespace fp8::gemm

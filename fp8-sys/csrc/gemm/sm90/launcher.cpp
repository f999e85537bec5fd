// Turns a plan and a call into the parameters of the Hopper kernel.
#include <climits>

#include "common/driver.h"
#include "gemm/sm90/planner/tiling.h"

namespace fp8::gemm::sm90 {
namespace {

// What device memory can deliver while one kernel hands over to the next. With few rows, the kernel
// before is often a quantize that leaves memory idle throughout, so there is time for more.
constexpr int kPrefetchBytes = 4 << 20, kFewRowsPrefetchBytes = 8 << 20, kFewRows = 16;

// The matrices of one argument. There is one if the GEMMs of a batch share it.
struct BatchedMatrix {
  const fp8_matrix& matrix;
  int64_t count, stride;

  BatchedMatrix(const fp8_matrix& matrix, int64_t count, int64_t stride)
      : matrix(matrix), count(stride == 0 ? 1 : count), stride(count == 1 ? 0 : stride) {}

  // Whether every row consists of whole, aligned vectors of `elements`.
  bool has_vectors_of(int elements) const {
    return is_aligned(matrix.data, elements * size_of(matrix.dtype)) &&
           matrix.cols % elements == 0 && (matrix.rows == 1 || matrix.stride % elements == 0) &&
           stride % elements == 0;
  }
};

// One axis of a tensor map, beyond the innermost. The step is in elements.
struct Axis {
  int64_t size, step, box;
};

// The stride of a single row or matrix means nothing, but TMA still wants it aligned.
int64_t row_step(const fp8_matrix& matrix) {
  return matrix.rows == 1 ? round_up(matrix.cols, 16) : matrix.stride;
}

// A map from which TMA moves boxes of a matrix. It reads zeros past the edges, and writes nothing.
// Its axes are the columns, `axes` and the batch, and it starts at `first_row`.
CUtensorMap make_map(const BatchedMatrix& batched, std::vector<Axis> axes, uint32_t box_cols,
                     int first_row = 0) {
  const fp8_matrix& matrix = batched.matrix;
  const int bytes = size_of(matrix.dtype);
  axes.push_back({batched.count, batched.count == 1 ? row_step(matrix) : batched.stride, 1});
  cuuint64_t size[4] = {cuuint64_t(matrix.cols)}, pitches[3];
  cuuint32_t box[4] = {box_cols}, steps[] = {1, 1, 1, 1};
  for (size_t i = 0; i < axes.size(); ++i)
    size[i + 1] = axes[i].size, pitches[i] = axes[i].step * bytes, box[i + 1] = axes[i].box;
  void* const start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(matrix.data) +
                                              first_row * row_step(matrix) * bytes);
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const int box_pitch = box_cols * bytes;
  const CUtensorMapSwizzle swizzle = box_pitch == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_pitch == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : box_pitch == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  check_driver(driver().encode_tensor_map(&map, type, axes.size() + 1, start, size, pitches, box,
                                          steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describe a matrix to TMA");
  return map;
}

CUtensorMap make_map(const BatchedMatrix& batched, int box_rows, uint32_t box_cols) {
  return make_map(batched, {{batched.matrix.rows, row_step(batched.matrix), box_rows}}, box_cols);
}

// TMA is slower to fill a row with zeros than to load it. So where M is less than a tile, the box
// is shortened. The rows that it leaves stale only reach accumulators that are never stored.
void map_operands(const Call& call, const Plan& plan, Params& params) {
  const KernelShape& shape = plan.shape();
  const BatchedMatrix a(call.args.a, call.batch.count, call.batch.a_stride);
  const BatchedMatrix b(call.args.b, call.batch.count, call.batch.b_stride);
  const int a_bytes = size_of(a.matrix.dtype);
  const int spare_rows =
      plan.a_sharers() == 1 ? std::max<int64_t>(plan.tile_m() - a.matrix.rows, 0) : 0;
  params.stage_load_bytes = shape.stage_bytes() - spare_rows * shape.stage_k() * a_bytes;
  (plan.swap_ab ? params.col_map : params.row_map) =
      make_map(a, plan.tile_m() / plan.a_sharers() - spare_rows, kLineBytes / a_bytes);
  if (shape.sparse) {
    params.panels = static_cast<const uint8_t*>(b.matrix.data);
    params.panels_per_row = ceil_div(b.matrix.cols, sparse::kPanelCols);
  } else if (shape.gated) {
    const int half = params.cols.size, rows = plan.tile_n() / plan.b_sharers();
    params.col_map = make_map(b,
                              {{half, b.matrix.stride, std::min(rows, shape.out_cols())},
                               {2, half * b.matrix.stride, ceil_div(rows, shape.out_cols())}},
                              shape.stage_k());
  } else {
    (plan.swap_ab ? params.row_map : params.col_map) =
        make_map(b, plan.tile_n() / plan.b_sharers(), shape.stage_k());
  }
}

// TMA needs each row of scales to be whole chunks. It cannot repeat a 128×128 block's for each row.
void map_scales(const Call& call, const Plan& plan, Params& params) {
  const auto map = [&](const fp8_scales& scales, int64_t batch_stride, bool is_row_operand) {
    const KernelShape& shape = plan.shape();
    const fp8_matrix matrix{scales.data, scales.rows, scales.cols, scales.cols, FP8_DTYPE_F32};
    const BatchedMatrix batched(matrix, call.batch.count, batch_stride);
    if (!batched.has_vectors_of(kScaleChunk)) return false;
    if ((is_row_operand ? shape.row_scale_unit() : shape.col_scale_unit()) > 1) return true;
    (is_row_operand ? params.row_scales_map : params.col_scales_map) =
        make_map(batched, is_row_operand ? shape.rows : shape.cols, kScaleChunk);
    return scales.block_rows == 1;
  };
  params.tma_scales = map(call.args.b_scales, call.batch.b_scales_stride, plan.swap_ab) &&
                      (plan.shape().is_weight_only() ||
                       map(call.args.a_scales, call.batch.a_scales_stride, !plan.swap_ab));
}

// Zero fill is slow along M and N too, so the last tile along each side moves back to end at the
// edge. The results that it then shares are stored twice with the same bits, which will not do if
// they are added to.
void move_last_tiles(const Call& call, const Plan& plan, TiledOperand& a, TiledOperand& b) {
  if (call.args.flags & FP8_GEMM_ADD_TO_OUTPUT) return;
  if (a.size >= plan.tile_m() &&
      (!call.problem.grouped || call.args.flags & FP8_GEMM_GROUPS_ALONG_K))
    a.last_origin = a.size - plan.tile_m();
  if (plan.can_end_tile_at(b.size)) b.last_origin = b.size - plan.tile_n();
}

// TMA needs the rows of the output, and those of each box, to be whole vectors of 16 bytes.
void map_output(const BatchedMatrix& out, const KernelShape& shape, Params& params) {
  const int bytes = size_of(params.out.dtype), vector = kTmaAlignment / bytes,
            line = kLineBytes / bytes;
  const bool by_tma = out.has_vectors_of(vector) && (params.swap_ab || shape.cols % vector == 0);
  params.out_batch_step = out.count > 1;
  params.ragged_out = params.batch.grouped() && !params.batch.along_k;
  params.out_kind = {bytes | params.swap_ab * OutputKind::kSwapAB |
                     params.out.add * OutputKind::kAdd | by_tma * OutputKind::kTma |
                     (params.out.amax != nullptr) * OutputKind::kAmax};
  if (!by_tma) return;
  // Split-K has another use for the stages, and a ping-pong team could wait on a stage while the
  // other's old values were still on their way to it. A ragged map starts before the output, and a
  // load through it can fault there. In these cases the threads load the old values themselves.
  const int old_subtiles = shape.stage_bytes() / params.buffer_bytes;
  if (params.out.add && params.tiling.splits == 1 && shape.teams() == 1 && !params.ragged_out &&
      old_subtiles > 0) {
    params.out_kind.bits |= OutputKind::kOldInStages;
    params.by.old_subtiles = Divisor::of(old_subtiles);
    params.old_stages = ceil_div(shape.warpgroups() * shape.subtiles(), old_subtiles);
  }
  if ((params.out.dtype == FP8_DTYPE_BF16 || params.out.dtype == FP8_DTYPE_E4M3) &&
      params.tiling.splits == 1 && params.tiling.buffers == shape.subtiles()) {
    params.out_kind.bits |= OutputKind::kStraight;
  }
  const int whole = params.swap_ab ? shape.subtile_cols() : std::min(shape.subtile_cols(), line);
  const auto map = [&](int cols) {
    const int64_t rows = out.matrix.rows, step = row_step(out.matrix);
    const int box_rows = params.swap_ab ? cols : kAtomRows,
              box_cols = params.swap_ab ? std::min(kAtomRows, line) : cols;
    if (!params.ragged_out) return make_map(out, {{rows, step, box_rows}, {1, step, 1}}, box_cols);
    return make_map(out, {{kAtomRows, step, box_rows}, {rows + kAtomRows, step, 1}}, box_cols,
                    -kAtomRows);
  };
  params.out_map = map(whole);
  if (const int edge = shape.cols % whole) params.out_edge_map = map(edge);
}

Divisors make_divisors(const Plan& plan, const Tiling& tiling) {
  return {Divisor::of(tiling.m_tiles * tiling.n_tiles),
          Divisor::of(tiling.batches),
          Divisor::of(tiling.band * tiling.n_tiles),
          Divisor::of(tiling.band),
          Divisor::of((tiling.m_tiles - 1) % tiling.band + 1),
          Divisor::of(tiling.cluster_blocks()),
          Divisor::of(tiling.splits),
          Divisor::of(tiling.stages),
          {},
          Divisor::of(plan.cluster_m())};
}

// The stages, of each block's slice of B, that add up to those bytes over the first wave.
int count_prefetch_stages(const KernelShape& shape, const Params& params) {
  const Tiling& tiling = params.tiling;
  const int64_t cluster_bytes = params.swap_ab ? shape.row_bytes() * tiling.cluster_rows
                                               : shape.cols * kBlockK * tiling.cluster_cols;
  const int64_t tiles = ceil_div(tiling.clusters, tiling.band);
  const int bytes = params.m() <= kFewRows ? kFewRowsPrefetchBytes : kPrefetchBytes;
  return int(bytes / (tiles * cluster_bytes * tiling.splits));
}

}  // namespace

PreparedLaunch Plan::prepare(const Call& call, const fp8_device_info& device,
                             CUfunction loaded) const {
  const fp8_gemm_args& args = call.args;
  Tiling tiling = make_tiling(*this, call.problem, device);
  // The problem of groups along K has the K of an average one.
  tiling.k_blocks = ceil_div(args.a.cols, kernel->shape.block_k());
  tiling.interleaved = tiling.batches > 1 && !call.problem.grouped &&
                       call.batch.b_stride < args.b.cols * args.b.rows / 2 &&
                       call.batch.b_stride % std::max<int64_t>(args.b.stride, 1) == 0;
  const KernelShape& shape = kernel->shape;
  // Under PDL, an early block would occupy an SM that `sm_limit` is meant to keep free.
  const bool pdl = !(args.flags & FP8_GEMM_NO_OVERLAP) && args.sm_limit == 0;

  const BatchedMatrix out(args.out, call.batch.count, call.batch.out_stride);
  TiledOperand a{call.a_operand(), INT_MAX, kEvictNormal},
      b{call.b_operand(), INT_MAX, kEvictNormal};
  b.size = args.out.cols;
  move_last_tiles(call, *this, a, b);
  // Weights that are swept once should not push the activations out of L2. But a larger output
  // would push such weights out before all of their readers had them. So would the other groups'
  // weights, where a group may have several tiles of rows, which do not run in step.
  const bool swept_once = tiling.m_tiles <= tiling.band && !tiling.interleaved &&
                          (tiling.batches == 1 || b.batch_step == 1);
  if (swept_once && call.problem.m * size_of(args.out.dtype) <= call.problem.k &&
      !(call.problem.grouped && call.problem.m > kAtomRows))
    b.cache_hint = kEvictFirst;

  Params params{};
  params.swap_ab = swap_ab;
  params.rows = swap_ab ? b : a;
  params.cols = swap_ab ? a : b;
  params.out = Output::of(args, call.batch);
  params.batch = Batch::of(args, call.batch);
  params.gate = call.gating;
  params.tiling = tiling;
  params.by = make_divisors(*this, tiling);
  params.cluster_n = shape.gated ? cluster_n() / 2 : cluster_n();
  for (int col = 0; col < cluster_cols; ++col) params.row_receivers |= 1 << col * cluster_rows;
  params.col_receivers = (1 << cluster_rows) - 1;
  params.staging_offset = kernel->fixed_shared_bytes + tiling.stages * shape.stage_bytes();
  params.buffer_bytes = shape.buffer_bytes(args.out.dtype);
  params.warpgroup_staging_bytes = tiling.buffers * params.buffer_bytes;
  // Which weights a grouped GEMM needs is not known before the previous kernel ends.
  if (pdl && !params.batch.grouped()) params.prefetch_stages = count_prefetch_stages(shape, params);
  map_operands(call, *this, params);
  if (shape.is_block_scaled()) map_scales(call, *this, params);
  map_output(out, shape, params);

  // The claim would hold up a short tile. So would the warp that makes it, if that copied scales.
  const bool claims_tiles = call.problem.grouped && call.problem.k > 2 * kClaimLead * kBlockK &&
                            (params.tma_scales || !shape.is_block_scaled());
  const unsigned cluster = tiling.cluster_blocks();
  const size_t shared_bytes =
      params.staging_offset + shape.warpgroups() * params.warpgroup_staging_bytes;
  return {
      loaded,
      {dim3(tiling.clusters * cluster), dim3(shape.threads()), nullptr, shared_bytes, cluster, pdl},
      params,
      claims_tiles ? &Params::counter : nullptr};
}

}  // namespace fp8::gemm::sm90

#include "gemm/sm80/plan.h"

#include <algorithm>
#include <climits>

#include "gemm/sm80/kernels/list.h"

namespace fp8::gemm::sm80 {
namespace {

constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
// The system keeps this much shared memory for each resident block.
constexpr int kReservedSharedBytes = 1024;
// An SM has the registers for this many warps of a large tile, and for half as many again of
// others.
constexpr int kResidentWarps = 8;
// A band of this many rows of A makes a wave of large tiles about square.
constexpr int kBandRows = 1024;
// Half of the range, so that a block can count past its last tile.
constexpr int kMaxTiles = INT_MAX / 2;

bool is_gated(const Problem& problem) { return problem.flags & FP8_GEMM_GATED; }
int64_t width_of(const Problem& problem) { return is_gated(problem) ? problem.n / 2 : problem.n; }

double count_tiles(const KernelShape& shape, const Problem& problem) {
  return double(ceil_div(problem.m, shape.m)) * ceil_div(width_of(problem), shape.n) *
         std::max<int64_t>(problem.batches, 1);
}

// The kernels for either format leave E4M3 against E4M3 to those that are compiled for it.
bool takes_formats(const KernelShape& shape, const Problem& problem) {
  if (shape.a_format != kEitherFormat)
    return shape.a_format == problem.a_dtype && shape.b_format == problem.b_dtype;
  return is_fp8(problem.a_dtype) &&
         (problem.a_dtype == FP8_DTYPE_E5M2 || problem.b_dtype == FP8_DTYPE_E5M2);
}

std::string name_plan(const KernelShape& shape, int splits) {
  using std::to_string;
  std::string name = shape.sparse ? "sparse_" : "dense_";
  name += shape.a_format == kEitherFormat
              ? "fp8_fp8"
              : std::string(name_of(shape.a_format)) + "_" + name_of(shape.b_format);
  name += "_n" + to_string(shape.n) + "m" + to_string(shape.m) + "k" + to_string(shape.depth);
  name += "_warps" + to_string(shape.warps());
  return splits > 1 ? name + "_split" + to_string(splits) : name;
}

Source make_source(const Operand& operand, const fp8_matrix& matrix, int64_t batch_stride) {
  const int bytes = size_of(matrix.dtype);
  // The stride of a single row or matrix is not checked, and may be too large to multiply.
  return {operand, static_cast<const uint8_t*>(matrix.data),
          matrix.rows > 1 ? matrix.stride * bytes : 0, operand.batch_step * batch_stride * bytes,
          matrix.dtype};
}

// The lists are leaked, so that a thread can still launch while the process exits.
const Plans& make_plans(bool for_fp8_mma) {
  KernelList kernels;
  for (auto add : {add_dense, add_weight_only, add_sparse}) add(kernels);
  auto& storage = *new std::vector<Plan>;
  for (const Kernel& kernel : kernels) {
    for (const int splits : kSplits) {
      if (splits * kernel.shape.warps() <= kMaxWarps &&
          splits * kernel.shape.operand_bytes() * kMinStages <= kMaxSharedBytes)
        storage.emplace_back(kernel, splits, for_fp8_mma);
    }
  }
  auto& list = *new Plans;
  for (const Plan& plan : storage) list.push_back(&plan);
  return list;
}

}  // namespace

Plan::Plan(const Kernel& kernel, int splits, bool for_fp8_mma)
    : shape(kernel.shape),
      splits(splits),
      multiplies_fp8(for_fp8_mma && shape.a_format == FP8_DTYPE_E4M3) {
  name = (for_fp8_mma ? "sm89_" : "sm80_") + name_plan(shape, splits);
  function = kernel.function;
}

const char* Plan::find_objection(const Problem& problem, const fp8_device_info& device) const {
  if (shape.sparse != (problem.sparse != 0))
    return shape.sparse ? "it is for a sparse `b`" : "it is for a dense `b`";
  if (!takes_formats(shape, problem)) return "it is for other formats";
  if (problem.scaling != FP8_GEMM_SCALING_ROWS && !shape.promotes) return "it is for other scales";
  if (multiplies_fp8 && !shape.promotes && problem.accumulation != FP8_ACCUMULATION_FAST)
    return "it is for the other accumulation mode";
  if (is_gated(problem)) {
    if (!shape.takes_gate() || 2 * splits * shape.warps() > kMaxWarps) return "it has no gate";
    if (is_fp8(problem.out_dtype) && shape.n != kBlockK)
      return "its tile is not one block of the output's scales";
  }
  if (problem.flags & FP8_GEMM_BATCH_INVARIANT) {
    if (splits > 1) return "it splits K, which is not batch-invariant";
    if (!shape.promotes || shape.depth != kBlockK)
      return "it adds in an order of its own, which is not batch-invariant";
  }
  if (count_tiles(shape, problem) > kMaxTiles) return "it makes too many tiles";
  const Tiling tiling = make_tiling(problem, device);
  if (tiling.shared_bytes > std::min<int64_t>(device.shared_memory_bytes, kMaxSharedBytes))
    return "it needs more shared memory than the GPU has";
  return nullptr;
}

Tiling Plan::make_tiling(const Problem& problem, const fp8_device_info& device) const {
  Tiling tiling{};
  tiling.m_tiles = ceil_div(problem.m, shape.m);
  tiling.n_tiles = ceil_div(width_of(problem), shape.n);
  tiling.band = std::clamp(kMaxTiles / std::max(tiling.n_tiles, 1), 1, kBandRows / shape.m);
  tiling.splits = splits;
  tiling.teams = is_gated(problem) ? 2 * splits : splits;
  tiling.stage_bytes =
      shape.operand_bytes() + (problem.scaling == FP8_GEMM_SCALING_ROWS ? 0 : shape.scale_bytes());
  const int most = kMaxSharedBytes / tiling.teams / tiling.stage_bytes;
  tiling.stages =
      shape.fixed_stages() ? shape.fixed_stages() : std::clamp(most, kMinStages, kMaxStages);
  tiling.shared_bytes = tiling.teams * std::max<int>(tiling.stages * tiling.stage_bytes,
                                                     shape.staged_floats() * sizeof(float));

  // Only the device knows how many tiles groups of rows have, so one wave of blocks loops over
  // them.
  const bool ragged = problem.grouped && !(problem.flags & FP8_GEMM_GROUPS_ALONG_K);
  const bool limited = problem.sm_limit > 0 && problem.sm_limit < device.sm_count;
  tiling.blocks = ragged ? device.sm_count * count_resident_blocks(tiling, device)
                         : int(count_tiles(shape, problem));
  if (limited) tiling.blocks = std::min(tiling.blocks, problem.sm_limit);
  tiling.loops = ragged || limited;
  tiling.is_one_row = tiling.m_tiles == 1 && problem.batches <= 1 && !problem.grouped;
  return tiling;
}

int Plan::count_resident_blocks(const Tiling& tiling, const fp8_device_info& device) const {
  const int warps = shape.n * shape.m < 128 * 64 ? kResidentWarps * 3 / 2 : kResidentWarps;
  const int64_t by_memory = (device.shared_memory_bytes + kReservedSharedBytes) /
                            (tiling.shared_bytes + kReservedSharedBytes);
  return std::clamp<int64_t>(by_memory, 1, warps / (tiling.teams * shape.warps()));
}

PreparedLaunch Plan::prepare(const Call& call, const fp8_device_info& device,
                             CUfunction loaded) const {
  const fp8_gemm_args& args = call.args;
  Params params{};
  params.a = make_source(call.a_operand(), args.a, call.batch.a_stride);
  params.b = make_source(call.b_operand(), args.b, call.batch.b_stride);
  if (shape.sparse) params.b.pitch = sparse::packed_bytes(sparse::kPanelRows, args.b.cols);
  params.n = args.out.cols;
  params.k = args.a.cols;
  params.block_scaled = call.problem.scaling != FP8_GEMM_SCALING_ROWS;
  const Output& out = params.out = Output::of(args, call.batch);
  params.gate = call.gating;
  params.batch = Batch::of(args, call.batch);
  const Tiling& tiling = params.tiling = make_tiling(call.problem, device);
  params.vector_stores = is_aligned(out.data, kQuad * size_of(out.dtype)) &&
                         out.stride % kQuad == 0 && out.batch_stride % kQuad == 0;
  params.plain_output = params.vector_stores && size_of(out.dtype) == 2 &&
                        !is_gated(call.problem) && !out.add && !out.amax;

  Launch launch{dim3(tiling.blocks), dim3(tiling.teams * shape.threads())};
  launch.shared_bytes = tiling.shared_bytes;
  launch.pdl = false;
  return {loaded, launch, params};
}

const Plans& all_plans(int architecture) {
  static const Plans &ampere = make_plans(false), &ada = make_plans(true);
  return has_fp8_mma(architecture) ? ada : ampere;
}

}  // namespace fp8::gemm::sm80

#include "rows/launcher.h"

#include <algorithm>

#include "common/checks.h"
#include "common/launch.h"
#include "rows/kernels.h"

namespace fp8::rows {
namespace {

// Every kernel has a grid-stride loop, which covers any work beyond this grid.
constexpr int64_t kMaxBlocks = int64_t{1} << 24;

unsigned grid_for(int64_t blocks) { return unsigned(std::min(blocks, kMaxBlocks)); }

// Whether every row consists of whole, aligned vectors, be the dtype f32, f16 or bf16.
bool is_vectorizable(const fp8_matrix& matrix) {
  constexpr int kValues = values_in(ChunkType::kEightHalves);
  return is_aligned(matrix.data, kVectorBytes) && matrix.cols % kValues == 0 &&
         (matrix.rows == 1 || matrix.stride % kValues == 0);
}

ChunkType chunk_type(const fp8_matrix& in, bool vectors) {
  if (in.dtype == FP8_DTYPE_F32) return vectors ? ChunkType::kFourFloats : ChunkType::kOneFloat;
  return vectors ? ChunkType::kEightHalves : ChunkType::kOneHalf;
}

bool is_packed(const fp8_matrix& matrix) { return matrix.stride == matrix.cols; }

// A range of the elements of a contiguous matrix, as one row.
fp8_matrix flat(const fp8_matrix& matrix, int64_t first, int64_t end) {
  void* data = static_cast<char*>(matrix.data) + first * size_of(matrix.dtype);
  return {data, 1, end - first, end - first, matrix.dtype};
}

Partition divide(int64_t rows, int64_t width, int chunk_width) {
  const int64_t per_row = ceil_div(width, chunk_width);
  return {rows * per_row, per_row};
}

template <class Params>
void launch(Kernel<Params> kernel, const Params& params, int64_t blocks, cudaStream_t stream) {
  if (blocks > 0) launch_kernel(kernel, {grid_for(blocks), kThreads, stream}, params);
}

// The number of splits of the rows that are summed in parallel. It depends only on the shape, not
// on the GPU or the alignment, so the order of the additions does too.
int64_t count_splits(const fp8_matrix& in) {
  constexpr int64_t kWantedBlocks = 1024, kMaxSplits = 256, kMinSplitRows = 256;
  const int64_t across = ceil_div(in.cols, kSumDimX * values_in(ChunkType::kEightHalves));
  const int64_t wanted = std::min(kWantedBlocks / std::max<int64_t>(across, 1), kMaxSplits);
  return std::max<int64_t>(std::min(wanted, in.rows / kMinSplitRows), 1);
}

void sum_splits(const fp8_matrix& in, const fp8_matrix& out, bool adds, cudaStream_t stream) {
  const auto type = chunk_type(in, is_vectorizable(in));
  const dim3 grid(grid_for(ceil_div(in.cols, kSumDimX * values_in(type))), unsigned(out.rows));
  launch_kernel(sum_kernel(type), {grid, dim3(kSumDimX, kSumDimY), stream},
                SumParams{in, out, ceil_div(in.rows, out.rows), adds});
}

void convert_rows(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  const auto type = chunk_type(in, is_vectorizable(in) && is_vectorizable(out));
  const auto chunks = divide(in.rows, in.cols, values_in(type));
  launch(convert_kernel(type), {in, out, chunks}, ceil_div(chunks.count, kThreads * kLoadsInFlight),
         stream);
}

}  // namespace

// A contiguous matrix is treated as one long row, so all but its last few values are vectorized,
// whatever its width.
void convert(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  if (!is_packed(in) || !is_packed(out)) return convert_rows(in, out, stream);
  const int64_t size = in.rows * in.cols, body = size - size % values_in(ChunkType::kEightHalves);
  convert_rows(flat(in, 0, body), flat(out, 0, body), stream);
  convert_rows(flat(in, body, size), flat(out, body, size), stream);
}

void copy(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  const int64_t size = in.rows * in.cols;
  const bool flattens = is_packed(in) && is_packed(out);
  const fp8_matrix from = flattens ? flat(in, 0, size) : in,
                   to = flattens ? flat(out, 0, size) : out;
  write_rows({sizeof(fp8_write_rows_args), from, to, nullptr, from.rows}, stream);
}

void write_rows(const fp8_write_rows_args& args, cudaStream_t stream) {
  if (is_empty(args.out)) return;
  const auto chunks = divide(args.index_count, args.in.cols * size_of(args.in.dtype), kVectorBytes);
  launch(copy_kernel(), {args, chunks}, ceil_div(chunks.count, kThreads * kLoadsInFlight), stream);
}

void transpose(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  const int bytes = size_of(in.dtype), side = kTileBytes / bytes;
  const Partition tiles = divide(ceil_div(in.rows, side), in.cols, side);
  launch(transpose_kernel(bytes), {in, out, tiles}, tiles.count, stream);
}

void combine(const fp8_combine_rows_args& args, cudaStream_t stream) {
  const auto type = chunk_type(args.rows, is_vectorizable(args.rows) && is_vectorizable(args.out));
  const auto spans =
      divide(args.out.rows, args.out.cols, kWarpSize * kCombinedChunks * values_in(type));
  launch(combine_kernel(type), {args, spans}, ceil_div(spans.count, kThreads / kWarpSize), stream);
}

void combine_backward(const fp8_combine_rows_backward_args& args, cudaStream_t stream) {
  const bool vectors = is_vectorizable(args.rows) && is_vectorizable(args.grad_out) &&
                       is_vectorizable(args.grad_rows);
  launch(combine_backward_kernel(chunk_type(args.rows, vectors)), args,
         ceil_div(args.weights.rows * args.weights.cols, kThreads / kWarpSize), stream);
}

// Every block reads all the choices, so more blocks than these would only load L2. A small
// block is quicker, as long as each of its threads has few to count.
void route(const fp8_route_args& args, cudaStream_t stream) {
  constexpr int64_t kMaxRuns = 32, kWantedBlocks = 128, kFewChoices = 16;
  const int64_t choices = args.tokens * args.choices_per_token,
                some = std::max<int64_t>(choices, 1);
  const int64_t windows = std::max<int64_t>(ceil_div(args.count, kRouteWindow), 1);
  const int64_t threads =
      std::min<int64_t>(round_up(ceil_div(some, kFewChoices), kRouteWindow), kMaxRouteThreads);
  const int64_t max_runs = std::clamp<int64_t>(kWantedBlocks / windows, 1, kMaxRuns);
  const int64_t rounds = ceil_div(some, threads * max_runs);
  const dim3 grid(windows, ceil_div(some, threads * rounds));
  launch_kernel(route_kernel(args.choice_bytes), {grid, unsigned(threads), stream},
                RouteParams{args, uint32_t(choices), uint32_t(rounds)});
}

void pad_groups(const fp8_pad_groups_args& args, int32_t limit, cudaStream_t stream) {
  launch(pad_kernel(), {args, limit}, ceil_div(args.out.rows, kPadRows) * args.count, stream);
}

size_t column_sums_workspace_bytes(const fp8_matrix& in) {
  const int64_t splits = count_splits(in);
  return splits == 1 ? 0 : splits * in.cols * sizeof(float);
}

void sum_columns(const fp8_column_sums_args& args, cudaStream_t stream) {
  if (is_empty(args.out)) return;
  const int64_t splits = count_splits(args.in);
  if (splits == 1) return sum_splits(args.in, args.out, args.add_to_output, stream);
  const fp8_matrix partial{args.workspace, splits, args.in.cols, args.in.cols, FP8_DTYPE_F32};
  sum_splits(args.in, partial, false, stream);
  sum_splits(partial, args.out, args.add_to_output, stream);
}

void load_kernels() {
  for (const ChunkType type : kChunkTypes) {
    load_kernel(convert_kernel(type));
    load_kernel(combine_kernel(type));
    load_kernel(combine_backward_kernel(type));
    load_kernel(sum_kernel(type));
  }
  load_kernel(copy_kernel());
  load_kernel(pad_kernel());
  for (const int id_bytes : {4, 8}) load_kernel(route_kernel(id_bytes));
  for (const int element_bytes : {1, 2, 4}) load_kernel(transpose_kernel(element_bytes));
}

}  // namespace fp8::rows

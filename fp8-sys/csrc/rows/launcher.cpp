#include "rows/launcher.h"

#include <algorithm>

#include "common/checks.h"
#include "common/launch.h"
#include "rows/kernels.h"

namespace fp8::rows {
namespace {

// Every kernel loops over what a grid of this size leaves.
constexpr int64_t kMaxBlocks = int64_t{1} << 24;

unsigned grid_for(int64_t blocks) { return unsigned(std::min(blocks, kMaxBlocks)); }

// Whether every row is whole, aligned vectors, in any of f32, f16 and bf16.
bool holds_vectors(const fp8_matrix& matrix) {
  constexpr int kValues = values_in(Piece::kEightHalves);
  return is_aligned(matrix.data, kVectorBytes) && matrix.cols % kValues == 0 &&
         (matrix.rows == 1 || matrix.stride % kValues == 0);
}

Piece piece_of(const fp8_matrix& in, bool vectors) {
  if (in.dtype == FP8_DTYPE_F32) return vectors ? Piece::kFourFloats : Piece::kOneFloat;
  return vectors ? Piece::kEightHalves : Piece::kOneHalf;
}

bool is_packed(const fp8_matrix& matrix) { return matrix.stride == matrix.cols; }

// A range of the elements of a packed matrix, as one row.
fp8_matrix flat(const fp8_matrix& matrix, int64_t first, int64_t end) {
  void* data = static_cast<char*>(matrix.data) + first * size_of(matrix.dtype);
  return {data, 1, end - first, end - first, matrix.dtype};
}

Pieces cut(int64_t rows, int64_t width, int piece_width) {
  const int64_t per_row = ceil_div(width, piece_width);
  return {rows * per_row, per_row};
}

template <class Params>
void launch(Kernel<Params> kernel, const Params& params, int64_t blocks, cudaStream_t stream) {
  if (blocks > 0) launch_kernel(kernel, {grid_for(blocks), kThreads, stream}, params);
}

// The slabs of rows that are summed side by side. They follow from the shape alone, not from the
// GPU or the alignment, so the order of the additions does too.
int64_t count_slabs(const fp8_matrix& in) {
  constexpr int64_t kWantedBlocks = 1024, kMaxSlabs = 256, kMinSlabRows = 256;
  const int64_t strips = ceil_div(in.cols, kSumLanes * values_in(Piece::kEightHalves));
  const int64_t wanted = std::min(kWantedBlocks / std::max<int64_t>(strips, 1), kMaxSlabs);
  return std::max<int64_t>(std::min(wanted, in.rows / kMinSlabRows), 1);
}

void sum_slabs(const fp8_matrix& in, const fp8_matrix& out, bool adds, cudaStream_t stream) {
  const Piece piece = piece_of(in, holds_vectors(in));
  const dim3 grid(grid_for(ceil_div(in.cols, kSumLanes * values_in(piece))), unsigned(out.rows));
  launch_kernel(sum_kernel(piece), {grid, dim3(kSumLanes, kSumRows), stream},
                SumParams{in, out, ceil_div(in.rows, out.rows), adds});
}

void convert_rows(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  const Piece piece = piece_of(in, holds_vectors(in) && holds_vectors(out));
  const Pieces pieces = cut(in.rows, in.cols, values_in(piece));
  launch(convert_kernel(piece), {in, out, pieces},
         ceil_div(pieces.count, kThreads * kLoadsInFlight), stream);
}

}  // namespace

// As one long row, packed matrices of any width are vectors, but for the last few values.
void convert(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  if (!is_packed(in) || !is_packed(out)) return convert_rows(in, out, stream);
  const int64_t size = in.rows * in.cols, body = size - size % values_in(Piece::kEightHalves);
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
  const Pieces pieces = cut(args.index_count, args.in.cols * size_of(args.in.dtype), kVectorBytes);
  launch(copy_kernel(), {args, pieces}, ceil_div(pieces.count, kThreads * kLoadsInFlight), stream);
}

void transpose(const fp8_matrix& in, const fp8_matrix& out, cudaStream_t stream) {
  const int bytes = size_of(in.dtype), side = kTileBytes / bytes;
  const Pieces tiles = cut(ceil_div(in.rows, side), in.cols, side);
  launch(transpose_kernel(bytes), {in, out, tiles}, tiles.count, stream);
}

void combine(const fp8_combine_rows_args& args, cudaStream_t stream) {
  const Piece piece = piece_of(args.rows, holds_vectors(args.rows) && holds_vectors(args.out));
  const Pieces pieces = cut(args.out.rows, args.out.cols, values_in(piece));
  launch(combine_kernel(piece), {args, pieces}, ceil_div(pieces.count, kThreads), stream);
}

size_t column_sums_workspace_bytes(const fp8_matrix& in) {
  const int64_t slabs = count_slabs(in);
  return slabs == 1 ? 0 : slabs * in.cols * sizeof(float);
}

void sum_columns(const fp8_column_sums_args& args, cudaStream_t stream) {
  if (is_empty(args.out)) return;
  const int64_t slabs = count_slabs(args.in);
  if (slabs == 1) return sum_slabs(args.in, args.out, args.add_to_output, stream);
  const fp8_matrix partial{args.workspace, slabs, args.in.cols, args.in.cols, FP8_DTYPE_F32};
  sum_slabs(args.in, partial, false, stream);
  sum_slabs(partial, args.out, args.add_to_output, stream);
}

void load_kernels() {
  for (const Piece piece : kPieces) {
    load_kernel(convert_kernel(piece));
    load_kernel(combine_kernel(piece));
    load_kernel(sum_kernel(piece));
  }
  load_kernel(copy_kernel());
  for (const int element_bytes : {1, 2, 4}) load_kernel(transpose_kernel(element_bytes));
}

}  // namespace fp8::rows

// Unaligned rows are slow to store: TMA cannot, and each partial sector makes L2 read memory first.
//
// But every 16th row of a 16-bit output has the same alignment. So the rows are dealt out to a
// batch of 16 GEMMs, each of which starts a few columns later than the one before, at a sector's
// boundary:
//
//   row 0    ################.......      # the aligned batch
//   row 1    ..################.....      . the edges, which two thin GEMMs compute for all rows
//   row 2    ....################...
//
// A last GEMM takes the rows that do not fill a round of 16.
#include "gemm/realign.h"

namespace fp8::gemm {
namespace {

constexpr int kSectorBytes = 32;
// With fewer rows in each GEMM of the batch, its tiles would be too small to gain anything.
constexpr int kMinRows = 64;
// The edges are a few hundred columns, so the output must be much wider.
constexpr int kMinCols = 8192;
// With a longer K, the stores are too small a part of the time.
constexpr int kMaxK = 4096;

template <class T>
void advance(T*& pointer, int64_t bytes) {
  if (pointer) pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

// The part of a call that computes `m` rows from `row` on, and `n` columns from `col` on.
Call slice(Call call, int64_t row, int64_t m, int64_t col, int64_t n) {
  fp8_gemm_args& args = call.args;
  advance(args.a.data, row * args.a.stride * size_of(args.a.dtype));
  advance(args.b.data, col * args.b.stride);
  advance(args.a_scales.data, row * args.a_scales.block_rows * sizeof(float));
  advance(args.b_scales.data, col * args.b_scales.block_rows * sizeof(float));
  advance(args.bias.data, col * size_of(args.bias.dtype));
  advance(args.out.data, (row * args.out.stride + col) * size_of(args.out.dtype));
  call.problem.m = args.a.rows = args.out.rows = m;
  call.problem.n = args.b.rows = args.out.cols = n;
  return call;
}

}  // namespace

std::vector<Call> realign(const Call& call) {
  const fp8_gemm_args& args = call.args;
  const Problem& problem = call.problem;
  const int bytes = size_of(args.out.dtype), period = kSectorBytes / bytes;
  const bool aligned =
      is_aligned(args.out.data, kTmaAlignment) && args.out.stride * bytes % kTmaAlignment == 0;
  // Some columns are computed twice, and B must be able to start at any row.
  const bool possible = !args.plan && !args.batch && !call.gate && !problem.sparse &&
                        problem.scaling == FP8_GEMM_SCALING_ROWS &&
                        !(args.flags & FP8_GEMM_ADD_TO_OUTPUT) && !args.out_amax;
  if (aligned || !possible || problem.m < kMinRows * period || problem.n < kMinCols ||
      problem.k > kMaxK)
    return {};

  const int64_t first = -reinterpret_cast<uintptr_t>(args.out.data) % kSectorBytes / bytes;
  const int64_t shift = (period - args.out.stride % period) % period,
                last = first + (period - 1) * shift;
  const int64_t rows = problem.m / period, cols = (problem.n - last) / period * period;

  Call body = slice(call, 0, rows, first, cols);
  fp8_gemm_batch& batch = body.batch;
  body.problem.batches = batch.count = period;
  batch.a_stride = args.a.stride;
  batch.b_stride = shift * args.b.stride;
  batch.a_scales_stride = args.a_scales.block_rows;
  batch.b_scales_stride = shift * args.b_scales.block_rows;
  batch.bias_stride = shift;
  batch.out_stride = args.out.stride + shift;
  body.args.a.stride *= period;
  body.args.out.stride *= period;
  // The kernel steps from one row's scale to the next by the number of columns of scales.
  body.args.a_scales.cols *= period;

  const int64_t dealt = rows * period, end = first + cols;
  std::vector<Call> calls{body};
  for (const Call& rest :
       {slice(call, 0, dealt, 0, last), slice(call, 0, dealt, end, problem.n - end),
        slice(call, dealt, problem.m - dealt, 0, problem.n)}) {
    if (!is_empty(rest.args.out)) calls.push_back(rest);
  }
  return calls;
}

}  // namespace fp8::gemm

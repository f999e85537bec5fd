#include "quantize/launcher.h"

#include <algorithm>

#include "common/checks.h"
#include "common/launch.h"
#include "quantize/kernels.h"

namespace fp8::quantize {
namespace {

// Threads in a block, where the width of a row does not decide.
constexpr int kBlockThreads = 128;
// Long rows are cut into segments of at most this many chunks, if a thread holds many.
constexpr int kSegmentChunks = 1024;
// Up to this many chunks, time is latency rather than bandwidth, and each gets its own thread.
constexpr int kFewChunks = 128 * 1024;

// About as many threads as a GPU runs at once.
constexpr int kResidentThreads = 128 * 1024;
// How far ahead a kernel prefetches, if it does: enough to cover the latency of memory.
constexpr int kBytesAhead = 4 << 20;

// The column kernel moves few bytes at a time, so it wins only on this many elements or fewer.
constexpr int kMaxColumnElements = 256 * 1024;
constexpr int kColumnThreads = 64;

bool is_vectorizable(const fp8_matrix& matrix) {
  if (!is_present(matrix)) return true;
  return matrix.cols % kChunk == 0 && (matrix.rows == 1 || matrix.stride % kChunk == 0) &&
         is_aligned(matrix.data, is_fp8(matrix.dtype) ? 8 : 16);
}

bool is_vectorizable(const Source& source) {
  fp8_matrix stored = source.in;
  if (source.indices) stored.rows = source.stored_rows;
  return is_vectorizable(stored) && is_vectorizable(source.second) &&
         is_vectorizable(source.residual_out) && is_vectorizable(source.weight) &&
         is_vectorizable(source.bias);
}

bool casts_natively(const Target& target) {
  return target.saturates && !is_fnuz(target.codes.dtype);
}

// Packed matrices become one long row, unless the ends of rows matter. That fills every thread,
// whatever the width.
void flatten(Source& source, Target& target) {
  const auto ignores_rows = [&](const Blocks& blocks) {
    return blocks.is_tensor() ||
           (blocks.rows == kOne && blocks.cols == kGrouped && source.in.cols % kGroup == 0);
  };
  if (is_norm(source.producer) || source.indices || !ignores_rows(source.blocks) ||
      !ignores_rows(target.blocks)) {
    return;
  }
  const auto matrices = {&source.in, &source.second, &target.codes};
  for (const fp8_matrix* matrix : matrices) {
    if (is_present(*matrix) && matrix->stride != matrix->cols) return;
  }
  for (fp8_matrix* matrix : matrices) {
    if (!is_present(*matrix)) continue;
    matrix->cols *= matrix->rows;
    matrix->rows = 1;
  }
}

int chunks_held(Holding holding, fp8_dtype dtype) {
  return holding == Holding::kOneChunk ? 1 : many_chunks(dtype);
}

Holding choose_holding(const Source& source, const Target& target, bool whole_rows) {
  const int64_t chunks = source.in.cols / kChunk;
  const int many = many_chunks(source.in.dtype);
  if (!is_vectorizable(source) || !is_vectorizable(target.codes) || !casts_natively(target) ||
      (whole_rows && chunks > max_threads(many) * many) || source.in.rows > INT32_MAX) {
    return Holding::kStreamed;
  }

  if (chunks <= kWarpSize) return Holding::kOneChunk;
  // The order of a norm's sums follows from this choice, so it must not depend on the batch.
  if (is_norm(source.producer)) return Holding::kManyChunks;
  const bool few = source.in.rows * chunks <= kFewChunks;
  return few && (!whole_rows || chunks <= kMaxThreads) ? Holding::kOneChunk : Holding::kManyChunks;
}

// Kernels number their items in 32 bits. An item has at least 8 rows or 128 columns.
uint32_t count_items(int64_t items) {
  if (items > INT32_MAX) {
    fail(FP8_ERROR_UNSUPPORTED, "the input needs ", items, " blocks of threads, but the limit is ",
         INT32_MAX, "; split it by rows");
  }
  return items;
}

struct RowPass {
  RowParams params;
  Holding holding;
  Launch launch;
};

RowPass plan_row_pass(Source source, Target target, int64_t max_blocks, cudaStream_t stream) {
  flatten(source, target);
  const bool whole_rows =
      is_norm(source.producer) || (target.is_dynamic() && target.blocks.cols == kWhole);
  const Holding holding = choose_holding(source, target, whole_rows);

  // A row is cut into equal segments, each of which a team covers with whole groups.
  const int64_t cols = source.in.cols;
  const int64_t thread_cols = chunks_held(holding, source.in.dtype) * kChunk;
  const int64_t widest =
      holding == Holding::kManyChunks ? kSegmentChunks * kChunk : kBlockThreads * thread_cols;
  const int64_t segments = whole_rows ? 1 : ceil_div(cols, widest);
  const int64_t threads = ceil_div(ceil_div(cols, segments), thread_cols);
  const int64_t most = holding == Holding::kStreamed ? kMaxStreamingThreads : kMaxThreads;
  const unsigned team =
      threads <= kChunksPerGroup ? kChunksPerGroup : std::min(round_up(threads, kWarpSize), most);
  const unsigned teams = team <= kWarpSize ? kBlockThreads / team : 1;

  RowParams params{};
  params.segment_cols = segments == 1 ? cols : team * thread_cols;
  params.segments = count_items(ceil_div(cols, params.segment_cols));
  params.last_segment_cols = cols - (params.segments - 1) * params.segment_cols;
  params.items = count_items(ceil_div(source.in.rows, teams) * params.segments);
  params.early_blocks = kResidentThreads / (team * teams);
  params.source = source;
  params.target = target;
  const unsigned blocks = std::min<int64_t>(params.items, max_blocks);
  return {params, holding, {blocks, {team, teams}, stream}};
}

Kernel<RowParams> row_kernel(fp8_dtype dtype, fp8_producer producer, Holding holding) {
  if (holding == Holding::kStreamed) return streamed_row_kernel();
  if (dtype == FP8_DTYPE_BF16) return held_row_kernel<FP8_DTYPE_BF16>(producer, holding);
  if (dtype == FP8_DTYPE_F16) return held_row_kernel<FP8_DTYPE_F16>(producer, holding);
  if (dtype == FP8_DTYPE_F32) return held_row_kernel<FP8_DTYPE_F32>(producer, holding);
  return held_row_kernel<kAnyFp8>(producer, holding);
}

// Has each block prefetch for one that starts later, so that memory is not idle while it computes.
// It steps through a flat matrix by segments, and through any other by rows. Nobody prefetches the
// last step, which may be ragged.
Lookahead look_ahead(const RowPass& pass) {
  const RowParams& params = pass.params;
  const Source& source = params.source;
  const int64_t elements =
      kBytesAhead / size_of(source.in.dtype) / (1 + has_second(source.producer));
  const bool is_flat = source.in.rows == 1;
  const int64_t height = pass.launch.block.y, sign = params.backward ? -1 : 1;
  const int64_t steps = elements / (is_flat ? params.segment_cols : height * source.in.cols);
  const int64_t turns = params.items - (steps + 1) * (is_flat ? 1 : params.segments);
  if (steps == 0 || turns <= 0) return {};
  const auto distance = [&](const fp8_matrix& matrix) {
    return sign * steps * (is_flat ? params.segment_cols : height * matrix.stride);
  };
  return {uint32_t(turns), distance(source.in), distance(source.second)};
}

// The column kernel writes one target, and multiplies a whole column by one factor.
bool suits_column_kernel(const fp8_matrix& in, const Target& target, const Target& other) {
  const bool is_small = in.rows <= kShortTileRows && in.rows * in.cols <= kMaxColumnElements;
  const bool has_one_factor = target.blocks.cols == kOne
                                  ? target.parts <= 1
                                  : target.blocks.is_tensor() && !target.is_dynamic();
  return is_small && has_one_factor && is_high_precision(in.dtype) && is_present(target.codes) &&
         casts_natively(target) && !target.divides() && !other.has_work();
}

// The scales of transposed groups share their sectors with those of the tiles below. Across a wide
// matrix, a sector would leave L2 before the next tile came to it.
bool takes_tiles_downward(const fp8_matrix& in, const Target& transposed) {
  return in.cols > in.rows && transposed.blocks.rows == kGrouped &&
         transposed.blocks.cols == kOne && is_present(transposed.codes);
}

unsigned grid_for(int64_t items) { return std::clamp<int64_t>(items, 1, INT32_MAX); }

}  // namespace

int Launcher::rows(const Source& source, const Target& target, BlockAmaxes amaxes) {
  RowPass pass = plan_row_pass(source, target, amaxes.capacity, stream_);
  pass.params.backward = turn_around();
  pass.params.block_amaxes = amaxes.data;
  // The rest keep memory busy as they are, and a block that loops has no successor to read for.
  const bool computes_much = is_norm(source.producer) || is_fp8(source.in.dtype);
  if (computes_much && pass.launch.grid.x == pass.params.items)
    pass.params.ahead = look_ahead(pass);
  launch_kernel(row_kernel(source.in.dtype, source.producer, pass.holding), pass.launch,
                pass.params);
  return pass.launch.grid.x;
}

int Launcher::tiles(const Source& source, const Target (&targets)[2], BlockAmaxes amaxes) {
  const fp8_matrix& in = source.in;
  for (const int side : {0, 1}) {
    if (amaxes.data || !suits_column_kernel(in, targets[side], targets[1 - side])) continue;
    const unsigned blocks = ceil_div(in.cols, kColumnThreads);
    launch_kernel(column_kernel(in.dtype, in.rows), {blocks, kColumnThreads, stream_},
                  ColumnParams{in, targets[side], side == 1});
    return blocks;
  }

  const int64_t down = ceil_div(in.rows, kGroup), across = ceil_div(in.cols, kGroup);
  TileParams params{};
  params.tiles = count_items(down * across);
  params.goes_down = takes_tiles_downward(in, targets[1]);
  params.tiles_in_run = params.goes_down ? down : across;
  params.early_blocks = kResidentThreads / kTileThreads;
  params.backward = turn_around();
  params.block_amaxes = amaxes.data;
  params.source = source;
  std::copy(std::begin(targets), std::end(targets), params.targets);

  // Transposed codes may have any alignment in both kernels.
  bool vectors = is_vectorizable(source) && is_vectorizable(targets[0].codes);
  for (const Target& target : targets) vectors &= casts_natively(target) && !target.divides();
  const auto kernel =
      vectors ? vector_tile_kernel(in.dtype, in.rows <= kShortTileRows) : general_tile_kernel();
  const unsigned blocks = std::min<int64_t>(params.tiles, amaxes.capacity);
  if (blocks == params.tiles)
    params.turns_ahead = kBytesAhead / (kGroup * kGroup * size_of(in.dtype));
  launch_kernel(kernel, {blocks, kTileThreads, stream_}, params);
  return blocks;
}

void Launcher::fold(const Fold& first, const Fold& second) {
  const dim3 grid(ceil_div(std::max(first.count, second.count), kFoldWidth), second.count ? 2 : 1);
  const int64_t threads_for_one = round_up(ceil_div(first.parts + 1, kChunk), kWarpSize);
  const unsigned threads = grid.x * grid.y == 1 && first.count == 1
                               ? std::min<int64_t>(threads_for_one, kMaxThreads)
                               : kMaxThreads / 2;
  launch_kernel(fold_kernel(), {grid, threads, stream_}, FoldParams{{first, second}});
}

void Launcher::settle_empty(const Target& target, int64_t count) {
  launch_kernel(empty_kernel(), {grid_for(ceil_div(count, kBlockThreads)), kBlockThreads, stream_},
                EmptyParams{target, count});
}

void Launcher::dequantize(const Source& source, const fp8_matrix& out) {
  const RowPass pass = plan_row_pass(source, Target{out}, INT32_MAX, stream_);
  launch_kernel(dequantize_kernel(pass.holding), pass.launch, pass.params);
}

void Launcher::count_codes(const fp8_matrix& codes, uint64_t* counts, int sm_count) {
  CountParams params{codes, reinterpret_cast<unsigned long long*>(counts)};
  launch_kernel(clear_counts_kernel(), {1, 2, stream_}, params);
  if (is_empty(codes)) return;

  const int64_t total = codes.rows * codes.cols;
  if (codes.stride == codes.cols) params.codes = {codes.data, 1, total, total, codes.dtype};
  const int block = total <= kFewChunks * kChunk ? kBlockThreads : kMaxCountingThreads;
  const int64_t threads = ceil_div(params.codes.cols, kCountedAtOnce);
  const int64_t wave = sm_count * kCountingBlocksPerSm;
  const unsigned team = std::min<int64_t>(round_up(threads, kWarpSize), block),
                 teams = block / team;
  const unsigned across = std::min(ceil_div(threads, team), wave);
  const unsigned down = std::min(ceil_div(params.codes.rows, teams), wave / across);
  launch_kernel(count_kernel(), {{across, down}, {team, teams}, stream_}, params);
}

void Launcher::update_scales(const fp8_update_scales_args& args, const Rule& rule) {
  const unsigned threads = std::min<int64_t>(round_up(args.history.cols, kWarpSize), kMaxThreads);
  launch_kernel(update_kernel(), {grid_for(args.history.rows), threads, stream_},
                UpdateParams{args, rule});
}

void load_kernels() {
  constexpr Holding kHoldings[] = {Holding::kOneChunk, Holding::kManyChunks, Holding::kStreamed};
  for (const fp8_dtype dtype : {FP8_DTYPE_F32, FP8_DTYPE_F16, FP8_DTYPE_BF16, FP8_DTYPE_E4M3}) {
    for (fp8_producer producer = 0; producer <= kAddRmsNorm; ++producer) {
      for (const Holding holding : kHoldings) load_kernel(row_kernel(dtype, producer, holding));
    }
    for (const bool is_short : {false, true}) load_kernel(vector_tile_kernel(dtype, is_short));
    for (const int rows : {1, kShortTileRows}) load_kernel(column_kernel(dtype, rows));
  }
  for (const Holding holding : kHoldings) load_kernel(dequantize_kernel(holding));
  load_kernel(count_kernel());
  load_kernel(general_tile_kernel());
  load_kernel(clear_counts_kernel());
  load_kernel(fold_kernel());
  load_kernel(empty_kernel());
  load_kernel(update_kernel());
}

}  // namespace fp8::quantize

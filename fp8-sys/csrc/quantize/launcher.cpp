#include "quantize/launcher.h"

#include <algorithm>

#include "common/checks.h"
#include "common/launch.h"
#include "quantize/kernels.h"

namespace fp8::quantize {
namespace {

// The size of a thread block, unless a row needs more threads.
constexpr int kBlockThreads = 128;
// Under Storage::kManyChunks, long rows are cut into segments of at most this many chunks.
constexpr int kSegmentChunks = 1024;
// An input of up to this many chunks is bound by latency, so each chunk gets its own thread.
constexpr int kFewChunks = 128 * 1024;

// About as many threads as a GPU runs at once.
constexpr int kResidentThreads = 128 * 1024;
// How far ahead a kernel prefetches, if it does: enough to cover the latency of memory.
constexpr int kBytesAhead = 4 << 20;

// The column kernel makes scalar accesses, so it is faster only up to this many elements.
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

// Treats contiguous matrices as one long row, so that no thread idles at the end of each row. That
// is valid only if neither the fused op nor the scales depend on where rows end.
void flatten(Source& source, Target& target) {
  const auto ignores_rows = [&](const ScaleBlocks& blocks) {
    return blocks.is_tensor() ||
           (blocks.rows == kOne && blocks.cols == k128 && source.in.cols % kScaleBlock == 0);
  };
  if (is_norm(source.fused_op) || source.indices || source.heads > 1 ||
      !ignores_rows(source.blocks) || !ignores_rows(target.blocks)) {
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

int chunks_per_thread(Storage storage, fp8_dtype dtype) {
  return storage == Storage::kOneChunk ? 1 : many_chunks(dtype);
}

Storage choose_storage(const Source& source, const Target& target, bool whole_rows) {
  const int64_t chunks = source.in.cols / kChunk;
  const int many = many_chunks(source.in.dtype);
  if (!is_vectorizable(source) || !is_vectorizable(target.codes) || !casts_natively(target) ||
      (whole_rows && chunks > max_threads(many) * many) || source.in.rows > INT32_MAX) {
    return Storage::kStreamed;
  }

  if (chunks <= kWarpSize) return Storage::kOneChunk;
  if (source.heads > 1) return chunks <= kMaxThreads ? Storage::kOneChunk : Storage::kStreamed;
  // This choice fixes a norm's order of summation, so it must not depend on the number of rows.
  if (is_norm(source.fused_op)) return Storage::kManyChunks;
  const bool few = source.in.rows * chunks <= kFewChunks;
  return few && (!whole_rows || chunks <= kMaxThreads) ? Storage::kOneChunk : Storage::kManyChunks;
}

// Kernels index their work items in 32 bits. An item has at least 8 rows or 128 columns.
uint32_t count_items(int64_t items) {
  if (items > INT32_MAX) {
    fail(FP8_ERROR_UNSUPPORTED, "the input needs ", items, " thread blocks, but the limit is ",
         INT32_MAX, "; split it by rows");
  }
  return items;
}

struct RowPass {
  RowParams params;
  Storage storage;
  Launch launch;
};

RowPass plan_row_pass(const Source& source, const Target& target, int64_t max_blocks,
                      cudaStream_t stream) {
  const bool whole_rows =
      is_norm(source.fused_op) || (target.is_dynamic() && target.blocks.cols == kWhole);
  const Storage storage = choose_storage(source, target, whole_rows);

  // A row is cut into equal segments, each a whole number of 1×128 blocks.
  const int64_t cols = source.in.cols;
  const int64_t thread_cols = chunks_per_thread(storage, source.in.dtype) * kChunk;
  const int64_t max_segment_cols =
      storage == Storage::kManyChunks ? kSegmentChunks * kChunk : kBlockThreads * thread_cols;
  const int64_t segments = whole_rows ? 1 : ceil_div(cols, max_segment_cols);
  const int64_t threads = ceil_div(ceil_div(cols, segments), thread_cols);
  const int64_t limit = storage == Storage::kStreamed ? kMaxStreamingThreads : kMaxThreads;
  const unsigned row_threads =
      threads <= kChunksPer128 ? kChunksPer128 : std::min(round_up(threads, kWarpSize), limit);
  const unsigned block_rows = row_threads <= kWarpSize ? kBlockThreads / row_threads : 1;

  RowParams params{};
  params.segment_cols = segments == 1 ? cols : row_threads * thread_cols;
  params.segments = count_items(ceil_div(cols, params.segment_cols));
  params.last_segment_cols = cols - (params.segments - 1) * params.segment_cols;
  params.items = count_items(ceil_div(source.in.rows, block_rows) * params.segments);
  params.first_wave_blocks = kResidentThreads / (row_threads * block_rows);
  params.source = source;
  params.target = target;
  const unsigned blocks = std::min<int64_t>(params.items, max_blocks);
  return {params, storage, {blocks, {row_threads, block_rows}, stream}};
}

RowPass plan_flattened_pass(Source source, Target target, int64_t max_blocks, cudaStream_t stream) {
  flatten(source, target);
  return plan_row_pass(source, target, max_blocks, stream);
}

Kernel<RowParams> row_kernel(fp8_dtype dtype, fp8_producer fused_op, Storage storage) {
  if (storage == Storage::kStreamed) return streamed_row_kernel();
  if (dtype == FP8_DTYPE_BF16) return register_row_kernel<FP8_DTYPE_BF16>(fused_op, storage);
  if (dtype == FP8_DTYPE_F16) return register_row_kernel<FP8_DTYPE_F16>(fused_op, storage);
  if (dtype == FP8_DTYPE_F32) return register_row_kernel<FP8_DTYPE_F32>(fused_op, storage);
  return register_row_kernel<kAnyFp8>(fused_op, storage);
}

// Makes each thread block prefetch for a later one, so that memory is not idle while it computes.
// The distance is counted in segments for a flattened matrix, and otherwise in rows. The last step
// may be ragged, so it is never prefetched.
PrefetchDistance plan_prefetch(const RowPass& pass) {
  const RowParams& params = pass.params;
  const Source& source = params.source;
  const int64_t elements =
      kBytesAhead / size_of(source.in.dtype) / (1 + has_second_input(source.fused_op));
  const bool is_flat = source.in.rows == 1;
  const int64_t height = pass.launch.block.y, sign = params.reversed ? -1 : 1;
  const int64_t steps = elements / (is_flat ? params.segment_cols : height * source.in.cols);
  const int64_t items = params.items - (steps + 1) * (is_flat ? 1 : params.segments);
  if (steps == 0 || items <= 0) return {};
  const auto distance = [&](const fp8_matrix& matrix) {
    return sign * steps * (is_flat ? params.segment_cols : height * matrix.stride);
  };
  return {uint32_t(items), distance(source.in), distance(source.second)};
}

// The column kernel writes one target, and multiplies a whole column by one factor.
bool suits_column_kernel(const fp8_matrix& in, const Target& target, const Target& other) {
  const bool is_small = in.rows <= kShortTileRows && in.rows * in.cols <= kMaxColumnElements;
  const bool has_one_factor = target.blocks.cols == kOne
                                  ? target.partials <= 1
                                  : target.blocks.is_tensor() && !target.is_dynamic();
  return is_small && has_one_factor && is_high_precision(in.dtype) && is_present(target.codes) &&
         casts_natively(target) && !target.divides() && !other.has_work();
}

// In a transposed output with 1×128 blocks, a tile's scales share 32-byte sectors with those of the
// tiles below it. In row-major order over a matrix of many columns, such a sector would be evicted
// from L2 before the next of those tiles wrote to it.
bool rasterizes_down(const fp8_matrix& in, const Target& transposed) {
  return in.cols > in.rows && transposed.blocks.rows == k128 && transposed.blocks.cols == kOne &&
         is_present(transposed.codes);
}

// Transposed codes may have any alignment in every tile kernel.
bool suits_vector_tiles(const Source& source, const Target (&targets)[2]) {
  bool vectors = is_vectorizable(source) && is_vectorizable(targets[0].codes);
  for (const Target& target : targets) vectors &= casts_natively(target) && !target.divides();
  return vectors;
}

unsigned grid_for(int64_t items) { return std::clamp<int64_t>(items, 1, INT32_MAX); }

}  // namespace

int Launcher::rows(const Source& source, const Target& target, BlockAmaxes amaxes) {
  RowPass pass = plan_flattened_pass(source, target, amaxes.capacity, stream_);
  pass.params.reversed = next_pass_is_reversed();
  pass.params.block_amaxes = amaxes.data;
  // Other ops saturate memory with no prefetch, and a grid that loops has no later blocks to serve.
  const bool is_compute_heavy = is_norm(source.fused_op) || is_fp8(source.in.dtype);
  if (is_compute_heavy && source.heads == 1 && pass.launch.grid.x == pass.params.items)
    pass.params.ahead = plan_prefetch(pass);
  launch_kernel(row_kernel(source.in.dtype, source.fused_op, pass.storage), pass.launch,
                pass.params);
  return pass.launch.grid.x;
}

int Launcher::tiles(const Source& source, const Target (&targets)[2], BlockAmaxes amaxes) {
  const fp8_matrix& in = source.in;
  for (const int which : {0, 1}) {
    if (amaxes.data || !suits_column_kernel(in, targets[which], targets[1 - which])) continue;
    const unsigned blocks = ceil_div(in.cols, kColumnThreads);
    launch_kernel(column_kernel(in.dtype, in.rows), {blocks, kColumnThreads, stream_},
                  ColumnParams{in, targets[which], which == 1});
    return blocks;
  }

  const int64_t down = ceil_div(in.rows, kTileSize), across = ceil_div(in.cols, kTileSize);
  TileParams params{};
  params.tiles = count_items(down * across);
  params.raster_down = rasterizes_down(in, targets[1]);
  params.raster_length = params.raster_down ? down : across;
  params.first_wave_blocks = kResidentThreads / kTileThreads;
  params.reversed = next_pass_is_reversed();
  params.block_amaxes = amaxes.data;
  params.source = source;
  std::copy(std::begin(targets), std::end(targets), params.targets);

  const bool vectors = suits_vector_tiles(source, targets);
  const auto kernel =
      vectors ? vector_tile_kernel(in.dtype, in.rows <= kShortTileRows) : general_tile_kernel();
  const unsigned blocks = std::min<int64_t>(params.tiles, amaxes.capacity);
  if (blocks == params.tiles)
    params.tiles_ahead = kBytesAhead / (kTileSize * kTileSize * size_of(in.dtype));
  launch_kernel(kernel, {blocks, kTileThreads, stream_}, params);
  return blocks;
}

void Launcher::scatter(const Source& source, const Target& target, const int32_t* indices,
                       int64_t indices_per_row) {
  const RowPass pass = plan_row_pass(source, target, INT32_MAX, stream_);
  launch_kernel(scatter_kernel(source.in.dtype, pass.storage), pass.launch,
                ScatterParams{pass.params, indices, indices_per_row});
}

void Launcher::groups(GroupedParams params) {
  // By the time that this many more tiles have started, a group's amaxes are nearly complete.
  constexpr int kLagTiles = 256;
  constexpr int kMaxClearingBlocks = 128;
  const fp8_matrix& in = params.source.in;
  params.bands = params.offsets ? params.limit / kTileSize + params.count
                                : params.count * ceil_div(params.matrix_rows, kTileSize);
  // Rows of no values still have scales.
  params.tiles_across = std::max<int64_t>(ceil_div(in.cols, kTileSize), 1);
  params.lag = ceil_div(kLagTiles, params.tiles_across);
  const int64_t amaxes = params.steps == 1 ? 0 : std::max(in.rows, params.count * in.cols);
  const unsigned clearing = std::min<int64_t>(ceil_div(amaxes, kMaxThreads), kMaxClearingBlocks);
  launch_kernel(prepare_groups_kernel(), {1 + clearing, kMaxThreads, stream_}, params);
  if (params.bands == 0) return;
  const unsigned blocks = params.steps * params.bands * params.tiles_across;
  launch_kernel(grouped_kernel(in.dtype, suits_vector_tiles(params.source, params.targets)),
                {blocks, kTileThreads, stream_}, params);
}

void Launcher::reduce(const Reduction& first, const Reduction& second) {
  const dim3 grid(ceil_div(std::max(first.count, second.count), kReduceCols), second.count ? 2 : 1);
  const int64_t scalar_threads = round_up(ceil_div(first.partials + 1, kChunk), kWarpSize);
  const unsigned threads = grid.x * grid.y == 1 && first.count == 1
                               ? std::min<int64_t>(scalar_threads, kMaxThreads)
                               : kMaxThreads / 2;
  launch_kernel(reduce_kernel(), {grid, threads, stream_}, ReduceParams{{first, second}});
}

void Launcher::empty_scales(const Target& target, int64_t count) {
  launch_kernel(empty_kernel(), {grid_for(ceil_div(count, kBlockThreads)), kBlockThreads, stream_},
                EmptyParams{target, count});
}

void Launcher::dequantize(const Source& source, const fp8_matrix& out) {
  const RowPass pass = plan_flattened_pass(source, Target{out}, INT32_MAX, stream_);
  launch_kernel(dequantize_kernel(pass.storage), pass.launch, pass.params);
}

void Launcher::count_codes(const fp8_matrix& codes, uint64_t* counts, int sm_count) {
  CountParams params{codes, reinterpret_cast<unsigned long long*>(counts)};
  launch_kernel(clear_counts_kernel(), {1, 2, stream_}, params);
  if (is_empty(codes)) return;

  const int64_t total = codes.rows * codes.cols;
  if (codes.stride == codes.cols) params.codes = {codes.data, 1, total, total, codes.dtype};
  const int block = total <= kFewChunks * kChunk ? kBlockThreads : kMaxCountingThreads;
  const int64_t threads = ceil_div(params.codes.cols, kCountedBytesInFlight);
  const int64_t wave = sm_count * kCountingBlocksPerSm;
  const unsigned row_threads = std::min<int64_t>(round_up(threads, kWarpSize), block),
                 block_rows = block / row_threads;
  const unsigned across = std::min(ceil_div(threads, row_threads), wave);
  const unsigned down = std::min(ceil_div(params.codes.rows, block_rows), wave / across);
  launch_kernel(count_kernel(), {{across, down}, {row_threads, block_rows}, stream_}, params);
}

void Launcher::update_scales(const fp8_update_scales_args& args, const Rule& rule) {
  const unsigned threads = std::min<int64_t>(round_up(args.history.cols, kWarpSize), kMaxThreads);
  launch_kernel(update_kernel(), {grid_for(args.history.rows), threads, stream_},
                UpdateParams{args, rule});
}

void load_kernels() {
  constexpr Storage kStorages[] = {Storage::kOneChunk, Storage::kManyChunks, Storage::kStreamed};
  for (const fp8_dtype dtype : {FP8_DTYPE_F32, FP8_DTYPE_F16, FP8_DTYPE_BF16, FP8_DTYPE_E4M3}) {
    for (fp8_producer fused_op = 0; fused_op <= kAddRmsNorm; ++fused_op) {
      for (const Storage storage : kStorages) load_kernel(row_kernel(dtype, fused_op, storage));
    }
    for (const Storage storage : kStorages) load_kernel(scatter_kernel(dtype, storage));
    for (const bool vectors : {false, true}) load_kernel(grouped_kernel(dtype, vectors));
    for (const bool is_short : {false, true}) load_kernel(vector_tile_kernel(dtype, is_short));
    for (const int rows : {1, kShortTileRows}) load_kernel(column_kernel(dtype, rows));
  }
  for (const Storage storage : kStorages) load_kernel(dequantize_kernel(storage));
  load_kernel(prepare_groups_kernel());
  load_kernel(count_kernel());
  load_kernel(general_tile_kernel());
  load_kernel(clear_counts_kernel());
  load_kernel(reduce_kernel());
  load_kernel(empty_kernel());
  load_kernel(update_kernel());
}

}  // namespace fp8::quantize

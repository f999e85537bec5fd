// The kernels that quantize each group of rows, or each matrix of a stack, by itself.
//
// The values are cut into bands of up to 128 rows, which start afresh with each group, and a thread
// block takes one 128 × 128 tile of a band, as in tiles.cu. The sizes of the groups are on the
// device, so a first kernel reads the offsets, once, and writes the bands in the order of the grid.
//
// A scale for a whole row or column needs two steps over each tile: one raises the amaxes in the
// workspace, and the other casts. Both are in one grid, where a group's casts come soon after its
// amaxes and in the reverse order. So they find their input in L2, or as much of it as fits there.
// A cast waits for its group's amaxes. Those are from earlier thread blocks, which wait for nothing
// and which the GPU starts first.
//
// If only the columns of a stack need two steps, a cast waits just for its strip of 128 columns of
// one matrix. The grid then goes strip by strip, so L2 serves a matrix of any width.
#include "quantize/kernels/tile_cast.cuh"
#include "rows/kernels/scan.cuh"

namespace fp8::quantize {
namespace {

FP8_DEVICE bool spans_tiles(const Target& target) {
  return target.scaling == FP8_SCALING_GIVEN_AMAX;
}

FP8_DEVICE bool goes_by_strips(const GroupedParams& params) {
  return !params.offsets && params.steps == 2 && !spans_tiles(params.targets[0]);
}

// The groups' rows and bands. Bands are numbered like the blocks of the padded layout, so some
// have no rows. Those after the last group are in a further one, whose index is `count`.
struct GroupMap {
  const GroupedParams& params;

  FP8_DEVICE int start(int group) const {
    if (!params.offsets) return group * params.matrix_rows;
    return group == 0 ? 0 : params.ends[group - 1];
  }

  FP8_DEVICE int size(int group) const {
    return group < params.count ? start(group + 1) - start(group) : 0;
  }

  FP8_DEVICE int first_band(int group) const {
    if (group > params.count) return params.bands;
    return params.offsets ? start(group) / kTileSize + group
                          : group * ceil_div(params.matrix_rows, kTileSize);
  }

  FP8_DEVICE int group_of(int band) const {
    if (!params.offsets) return band / ceil_div(params.matrix_rows, kTileSize);
    int low = 0;
    for (int high = params.count; low < high;) {
      const int middle = high - (high - low) / 2;
      const bool is_later = first_band(middle) > band;
      (is_later ? high : low) = middle - is_later;
    }
    return low;
  }
};

// A running maximum clamps each offset to the one before it.
FP8_DEVICE void clamp_offsets(const GroupedParams& params) {
  for (int first = 0; first < params.count; first += blockDim.x) {
    const int group = first + threadIdx.x;
    const int offset = group < params.count ? min(params.offsets[group], params.limit) : 0;
    const int start = first == 0 ? 0 : params.ends[first - 1];
    const int end = rows::block_scan(max(offset, start), [](int a, int b) { return max(a, b); });
    if (group < params.count) params.ends[group] = end;
    __syncthreads();
  }
}

// With two steps, the casts of a group follow the amaxes of `lag` bands more than its own.
FP8_DEVICE void write_schedule(const GroupedParams& params) {
  const GroupMap map{params};
  for (int group = threadIdx.x; group < params.count; group += blockDim.x) {
    params.pending[group] = ceil_div(map.size(group), kTileSize) * params.tiles_across;
  }
  for (int index = threadIdx.x; index < params.bands; index += blockDim.x) {
    const int group = map.group_of(index), first = map.first_band(group);
    const int above = (index - first) * kTileSize, remaining = map.size(group) - above;
    const int top = map.start(group) + above, stored = params.source.in.rows - top;
    const auto band = [&](Step step) {
      return Band{top, int16_t(max(min(min(remaining, stored), kTileSize), 0)),
                  remaining > 0 ? step : Step::kNone, group,
                  params.offsets ? index : index - first};
    };
    if (params.steps == 1) {
      params.schedule[index] = band(Step::kCast);
      continue;
    }
    const int lagging = index - params.lag, end = map.first_band(group + 1);
    const int earlier_casts = lagging < 0 ? 0 : map.first_band(map.group_of(lagging));
    const int earlier_amaxes = min(end + params.lag, params.bands);
    params.schedule[index + earlier_casts] = band(Step::kFindAmaxes);
    params.schedule[earlier_amaxes + first + (end - 1 - index)] = band(Step::kCast);
  }
}

// What one thread block does, and the count of tiles that its amaxes belong to.
struct Work {
  Band band;
  int64_t left;
  uint32_t* pending;
};

FP8_DEVICE Work scheduled_work(const GroupedParams& params) {
  const uint32_t position = blockIdx.x / params.tiles_across;
  const Band band = params.schedule[position];
  return {band, int64_t{blockIdx.x - position * params.tiles_across} * kTileSize,
          params.pending + band.group};
}

// Amaxes and casts alternate, with the casts `lag` tiles behind.
FP8_DEVICE Work work_in_strips(const GroupedParams& params) {
  const uint32_t id = blockIdx.x, tiles = gridDim.x / 2;
  const uint32_t down = ceil_div(params.matrix_rows, kTileSize);
  const uint32_t lag = min(down + params.lag * params.tiles_across, tiles);
  const bool is_early = id < lag, is_late = id >= 2 * tiles - lag;
  const bool casts = is_late || (!is_early && (id - lag) % 2 == 0);
  const uint32_t tile = is_early ? id : is_late ? id - tiles : (id - lag) / 2 + (casts ? 0 : lag);
  const uint32_t strip = tile / down;
  const int group = strip / params.tiles_across, block = tile - strip * down;
  const int above = block * kTileSize;
  return {{group * params.matrix_rows + above, int16_t(min(params.matrix_rows - above, kTileSize)),
           casts ? Step::kCast : Step::kFindAmaxes, group, block},
          int64_t{strip - group * params.tiles_across} * kTileSize,
          params.pending + strip};
}

// Block 0 writes the schedule, or the counts of the strips. The others clear the amaxes, and give
// each column of each group the scale that it keeps if the group is empty.
__global__ void __launch_bounds__(kMaxThreads)
    prepare_groups(const __grid_constant__ GroupedParams params) {
  pdl_wait_and_release();
  if (blockIdx.x == 0 && goes_by_strips(params)) {
    const uint32_t strips = params.count * params.tiles_across;
    for (uint32_t strip = threadIdx.x; strip < strips; strip += blockDim.x) {
      params.pending[strip] = ceil_div(params.matrix_rows, kTileSize);
    }
    return;
  }
  if (blockIdx.x == 0) {
    if (params.offsets) clamp_offsets(params);
    return write_schedule(params);
  }
  const int64_t first = int64_t{blockIdx.x - 1} * blockDim.x + threadIdx.x;
  const int64_t step = int64_t{gridDim.x - 1} * blockDim.x;
  if (spans_tiles(params.targets[0])) {
    for (int64_t row = first; row < params.source.in.rows; row += step) params.amaxes[0][row] = 0;
  }
  if (spans_tiles(params.targets[1])) {
    for (int64_t index = first; index < params.count * params.source.in.cols; index += step) {
      params.amaxes[1][index] = 0;
      finalize_scale(params.targets[1], 0, index, true);
    }
  }
}

FP8_DEVICE Channel find_channel(const GroupedParams& params, int which, Band band, int64_t left) {
  const Target& target = params.targets[which];
  const int number = threadIdx.x % kTileSize;
  if (by_row(target)) {
    const bool inside = number < band.rows;
    return {number, target.blocks.index(band.top + number, left), inside,
            inside && target.blocks.starts_at(0, left)};
  }
  const int64_t col = left + (by_column(target) ? number : 0);
  const int64_t index = band.group * params.scales_strides[which] +
                        target.blocks.index(int64_t{band.block} * kTileSize, col);
  // Every band of a group writes the scale of a whole column, and all write the same.
  const bool inside = col < params.source.in.cols;
  return {number, index, inside, inside && (by_column(target) || number == 0)};
}

FP8_DEVICE void wait_for_zero(const uint32_t* counter) {
  for (uint32_t value;; __nanosleep(100)) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    if (value == 0) return;
  }
}

// Publishes what the whole thread block has written.
FP8_DEVICE void count_down(uint32_t* counter) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  asm volatile("red.release.gpu.global.add.s32 [%0], -1;" ::"l"(counter) : "memory");
}

template <class Access, int kBlocksPerSm>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm)
    quantize_groups(const __grid_constant__ GroupedParams params) {
  __shared__ TileAmaxes amaxes;
  __shared__ __align__(16) float factors[2][kTileSize];
  const Target(&targets)[2] = params.targets;
  pdl_wait_and_release();
  const Work work = goes_by_strips(params) ? work_in_strips(params) : scheduled_work(params);
  const Band band = work.band;
  const int64_t left = work.left;
  if (band.step == Step::kNone) return;

  Tile<Access, kTallRows> tile(params.source, {band.top, left}, band.top + band.rows);
  tile.fetch(params.source.indices);
  const int which = threadIdx.x / kTileSize;
  const Target& own = targets[which];
  const Channel channel = find_channel(params, which, band, left);
  uint32_t* shared_amax = params.amaxes[which] + channel.index;

  if (band.step == Step::kFindAmaxes) {
    reduce(tile, spans_tiles(targets[0]), spans_tiles(targets[1]), amaxes);
    if (spans_tiles(own) && channel.inside) {
      atomicMax(shared_amax, __float_as_uint(amaxes.of_channel(own, channel.number)));
    }
    return count_down(work.pending);
  }

  prefetch_if(channel.owns_block && has_scattered_scales(own), own.scales + channel.index);
  float amax = 0;
  if (spans_tiles(own)) {
    wait_for_zero(work.pending);
    if (channel.inside) amax = __uint_as_float(__ldcg(shared_amax));
  }
  if (targets[0].is_dynamic() || targets[1].is_dynamic()) reduce_dynamic(tile, targets, amaxes);
  if (own.is_dynamic()) amax = amaxes.of_channel(own, channel.number);
  factors[which][channel.number] = finalize_scale(own, amax, channel.index, channel.owns_block);
  __syncthreads();

  cast_tile(tile, targets, factors, [&](Codes(&codes)[kTallRows]) {
    // A NaN multiplier must not reach the padding.
    FP8_UNROLL for (int r = 0; r < kTallRows; ++r) {
      if (tile.coord(r).count == 0) codes[r] = {};
    }
    fp8_matrix out = targets[1].codes;
    if (!params.offsets) out.data = address_of<uint8_t>(out, {band.group * out.rows, 0});
    store_transposed(codes, out, {int64_t{band.block} * kTileSize, left});
  });
}

}  // namespace

Kernel<GroupedParams> prepare_groups_kernel() { return prepare_groups; }

Kernel<GroupedParams> grouped_kernel(fp8_dtype dtype, bool vectors) {
  if (!vectors) return quantize_groups<GeneralAccess, 1>;
  if (dtype == FP8_DTYPE_BF16) return quantize_groups<VectorAccess<FP8_DTYPE_BF16>, 3>;
  if (dtype == FP8_DTYPE_F16) return quantize_groups<VectorAccess<FP8_DTYPE_F16>, 3>;
  return quantize_groups<VectorAccess<FP8_DTYPE_F32>, 2>;
}

}  // namespace fp8::quantize

// A dynamic scale whose block spans several thread blocks needs a first pass, which writes partial
// amaxes to the workspace. The main pass reduces them itself if they are few. Otherwise a reduction
// kernel runs between the two. Nothing is accumulated in place, so the workspace needs no clearing.
#include "quantize/passes.h"

#include <algorithm>

#include "common/checks.h"

namespace fp8::quantize {
namespace {

// The largest grid of a pass that computes the tensor's amax: each thread block writes one partial.
constexpr int kMaxPartials = 32768;
// As many partial amaxes as one warp has in flight at once.
constexpr int kFewPartials = kWarpSize * kChunk;
// Up to this size, the first pass gets a small grid: a longer loop costs less than another launch.
constexpr int kSmallElements = 4 << 20;
// Up to this many tiles, the tile kernel reduces its channels' partial amaxes itself.
constexpr int kFewTiles = 32;

bool spans_tensor(const Target& target) { return target.is_dynamic() && target.blocks.is_tensor(); }

bool needs_tiles(const Job& job) {
  return is_present(job.targets[1].codes) || job.targets[0].blocks.is_columnwise();
}

// A channel is a row or a column with a dynamic scale of its own. These are a target's channels if
// they span several tiles, each of which yields one partial amax. Otherwise `count` is 0.
struct Channels {
  int64_t count = 0, partials = 0;
};

Channels split_channels(const Job& job, const Target& target) {
  const ScaleBlocks& blocks = target.blocks;
  const fp8_matrix& in = job.source.in;
  if (!target.is_dynamic() || !needs_tiles(job)) return {};
  Channels split;
  if (blocks.rows == kOne && blocks.cols == kWhole) split = {in.rows, ceil_div(in.cols, kTileSize)};
  if (blocks.cols == kOne && blocks.rows == kWhole) split = {in.cols, ceil_div(in.rows, kTileSize)};
  return split.partials > 1 ? split : Channels{};
}

// Where each array starts in the workspace, in floats. Partial amaxes precede their reduction.
struct Layout {
  int64_t capacity = 0;  // Of each pass, in partial amaxes of the tensor.
  int64_t first_pass = 0, main_pass = 0, channels[2] = {}, size = 0;
};

Layout workspace_layout(const Job& job) {
  const fp8_matrix& in = job.source.in;
  Layout layout;
  if (is_empty(in)) return layout;
  const auto take = [&](int64_t floats) { return (layout.size += floats) - floats; };
  layout.capacity = std::min<int64_t>(in.rows * ceil_div(in.cols, kTileSize), kMaxPartials);
  if (spans_tensor(job.targets[0]) || spans_tensor(job.targets[1])) {
    layout.first_pass = take(layout.capacity + 1);
  }
  if (is_present(job.amax)) layout.main_pass = take(layout.capacity);
  for (int which = 0; which < 2; ++which) {
    const Channels split = split_channels(job, job.targets[which]);
    layout.channels[which] = take((split.partials + 1) * split.count);
  }
  return layout;
}

void give_amax(Target& target, const float* amax, int64_t partials, int64_t partial_stride) {
  target.scaling = FP8_SCALING_GIVEN_AMAX;
  target.given = amax;
  target.partials = partials;
  target.partial_stride = partial_stride;
}

void find_tensor_amax(Job& job, float* scratch, int64_t capacity, Launcher& launcher) {
  if (!spans_tensor(job.targets[0]) && !spans_tensor(job.targets[1])) return;
  Source source = job.source;
  source.residual_out = {};
  if (source.in.rows * source.in.cols <= kSmallElements) {
    capacity = std::min<int64_t>(capacity, kFewPartials);
  }
  int partials = launcher.rows(source, {}, {scratch, capacity});
  if (partials > kFewPartials) {
    launcher.reduce({scratch, partials, 1, {scratch + partials}});
    scratch += partials;
    partials = 1;
  }
  for (Target& target : job.targets) {
    if (spans_tensor(target)) give_amax(target, scratch, partials, 1);
  }
}

// A target with no codes, which writes each tile's amax of each channel to partials[tile][channel].
Target partial_amax_target(const ScaleBlocks& blocks, Channels split, float* partials) {
  Target target;
  target.scaling = FP8_SCALING_DYNAMIC;
  target.blocks = blocks.rows == kOne ? ScaleBlocks{kOne, k128, 1, split.count}
                                      : ScaleBlocks{k128, kOne, split.count, 1};
  target.amaxes = {partials};
  return target;
}

void find_channel_amaxes(Job& job, float* workspace, const Layout& layout, Launcher& launcher) {
  const fp8_matrix& in = job.source.in;
  const bool few = ceil_div(in.rows, kTileSize) * ceil_div(in.cols, kTileSize) <= kFewTiles;
  Target partial_targets[2];
  Reduction reductions[2];
  int split_count = 0, reduction_count = 0;
  for (int which = 0; which < 2; ++which) {
    Target& target = job.targets[which];
    const Channels split = split_channels(job, target);
    if (split.count == 0) continue;
    float* partials = workspace + layout.channels[which];
    float* reduced = partials + split.partials * split.count;
    partial_targets[split_count++] = partial_amax_target(target.blocks, split, partials);
    if (!is_present(target.codes)) {
      reductions[reduction_count++] = {partials, split.partials, split.count, target.amaxes};
      target = {};
    } else if (few) {
      give_amax(target, partials, split.partials, split.count);
    } else {
      reductions[reduction_count++] = {partials, split.partials, split.count, {reduced}};
      give_amax(target, reduced, 1, 0);
    }
  }
  if (split_count) launcher.tiles(job.source, partial_targets, {});
  if (reduction_count) launcher.reduce(reductions[0], reductions[1]);
}

// If only the untransposed output's row scales need a first pass, the row kernel writes that whole
// output instead, since it sees whole rows.
void finish_rows_first(Job& job, Launcher& launcher) {
  Target& target = job.targets[0];
  if (target.blocks.rows != kOne || split_channels(job, target).count == 0 ||
      split_channels(job, job.targets[1]).count != 0)
    return;
  launcher.rows(job.source, target, {});
  target = {};
}

void run_empty(const Job& job, Launcher& launcher) {
  const auto count = [](int64_t size, Extent extent) {
    return extent == kWhole ? 1 : ceil_div(size, 1 << extent);
  };
  for (const Target& target : job.targets) {
    const int64_t blocks = count(job.source.in.rows, target.blocks.rows) *
                           count(job.source.in.cols, target.blocks.cols);
    if (blocks && (target.scales || target.amaxes.data)) launcher.empty_scales(target, blocks);
  }
  if (is_present(job.amax)) launcher.reduce({nullptr, 0, 1, {job.amax.data, job.amax.dtype}});
}

}  // namespace

size_t workspace_bytes(const Job& job) { return workspace_layout(job).size * sizeof(float); }

void run(Job job, void* workspace, cudaStream_t stream) {
  Launcher launcher(stream);
  if (is_empty(job.source.in)) return run_empty(job, launcher);

  const Layout layout = workspace_layout(job);
  float* floats = static_cast<float*>(workspace);
  find_tensor_amax(job, floats + layout.first_pass, layout.capacity, launcher);
  finish_rows_first(job, launcher);
  find_channel_amaxes(job, floats, layout, launcher);

  const bool needs_amax = is_present(job.amax);
  if (!needs_amax && !job.targets[0].has_work() && !job.targets[1].has_work()) return;
  const BlockAmaxes amaxes =
      needs_amax ? BlockAmaxes{floats + layout.main_pass, layout.capacity} : BlockAmaxes{};
  const int partials = needs_tiles(job) ? launcher.tiles(job.source, job.targets, amaxes)
                                        : launcher.rows(job.source, job.targets[0], amaxes);
  if (needs_amax) launcher.reduce({amaxes.data, partials, 1, {job.amax.data, job.amax.dtype}});
}

}  // namespace fp8::quantize

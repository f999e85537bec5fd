// A dynamic scale whose block no kernel sees whole takes a first pass, which leaves its amax in
// parts in the workspace. The main pass folds a few parts itself; many get a kernel of their own.
// Nothing is accumulated in place, so the workspace needs no clearing.
#include "quantize/passes.h"

#include <algorithm>

#include "common/checks.h"

namespace fp8::quantize {
namespace {

// The most blocks of threads in a pass that reports the tensor's amax.
constexpr int kMaxTensorParts = 32768;
// As many as one warp reads at once.
constexpr int kFewTensorParts = kWarpSize * kChunk;
// Up to this size, a first pass is kept to few parts: a launch costs more than the longer loop.
constexpr int kSmallElements = 4 << 20;
// The tile kernel folds the parts of its lines itself if the matrix has no more tiles than this.
constexpr int kFewTiles = 32;

bool spans_tensor(const Target& target) { return target.is_dynamic() && target.blocks.is_tensor(); }

bool needs_tiles(const Job& job) {
  return is_present(job.targets[1].codes) || job.targets[0].blocks.runs_down();
}

// The rows or columns of a dynamic target, if each crosses several tiles.
struct Lines {
  int64_t count = 0, parts = 0;
};

Lines split_lines(const Job& job, const Target& target) {
  const Blocks& blocks = target.blocks;
  const fp8_matrix& in = job.source.in;
  if (!target.is_dynamic() || !needs_tiles(job)) return {};
  Lines lines;
  if (blocks.rows == kOne && blocks.cols == kWhole) lines = {in.rows, ceil_div(in.cols, kGroup)};
  if (blocks.cols == kOne && blocks.rows == kWhole) lines = {in.cols, ceil_div(in.rows, kGroup)};
  return lines.parts > 1 ? lines : Lines{};
}

// Where each array starts in the workspace, in floats. Parts are followed by their folded form.
struct Layout {
  int64_t tensor_parts = 0;
  int64_t first_pass = 0, main_pass = 0, lines[2] = {}, size = 0;
};

Layout lay_out(const Job& job) {
  const fp8_matrix& in = job.source.in;
  Layout layout;
  if (is_empty(in)) return layout;
  const auto take = [&](int64_t floats) { return (layout.size += floats) - floats; };
  layout.tensor_parts = std::min<int64_t>(in.rows * ceil_div(in.cols, kGroup), kMaxTensorParts);
  if (spans_tensor(job.targets[0]) || spans_tensor(job.targets[1])) {
    layout.first_pass = take(layout.tensor_parts + 1);
  }
  if (is_present(job.amax)) layout.main_pass = take(layout.tensor_parts);
  for (int side = 0; side < 2; ++side) {
    const Lines lines = split_lines(job, job.targets[side]);
    layout.lines[side] = take((lines.parts + 1) * lines.count);
  }
  return layout;
}

void give_amax(Target& target, const float* amax, int64_t parts, int64_t part_stride) {
  target.scaling = FP8_SCALING_GIVEN_AMAX;
  target.given = amax;
  target.parts = parts;
  target.part_stride = part_stride;
}

void find_tensor_amax(Job& job, float* scratch, int64_t capacity, Launcher& launcher) {
  if (!spans_tensor(job.targets[0]) && !spans_tensor(job.targets[1])) return;
  Source source = job.source;
  source.residual_out = {};
  if (source.in.rows * source.in.cols <= kSmallElements) {
    capacity = std::min<int64_t>(capacity, kFewTensorParts);
  }
  int parts = launcher.rows(source, {}, {scratch, capacity});
  if (parts > kFewTensorParts) {
    launcher.fold({scratch, parts, 1, {scratch + parts}});
    scratch += parts;
    parts = 1;
  }
  for (Target& target : job.targets) {
    if (spans_tensor(target)) give_amax(target, scratch, parts, 1);
  }
}

// A target that writes the amax of each tile's stretch of each line, a row of lines to a part.
Target stretches_of(const Blocks& blocks, Lines lines, float* parts) {
  Target target;
  target.scaling = FP8_SCALING_DYNAMIC;
  target.blocks = blocks.rows == kOne ? Blocks{kOne, kGrouped, 1, lines.count}
                                      : Blocks{kGrouped, kOne, lines.count, 1};
  target.amaxes = {parts};
  return target;
}

void find_line_amaxes(Job& job, float* workspace, const Layout& layout, Launcher& launcher) {
  const fp8_matrix& in = job.source.in;
  const bool few = ceil_div(in.rows, kGroup) * ceil_div(in.cols, kGroup) <= kFewTiles;
  Target stretches[2];
  Fold folds[2];
  int split = 0, folded = 0;
  for (int side = 0; side < 2; ++side) {
    Target& target = job.targets[side];
    const Lines lines = split_lines(job, target);
    if (lines.count == 0) continue;
    float* parts = workspace + layout.lines[side];
    float* whole = parts + lines.parts * lines.count;
    stretches[split++] = stretches_of(target.blocks, lines, parts);
    if (!is_present(target.codes)) {
      folds[folded++] = {parts, lines.parts, lines.count, target.amaxes};
      target = {};
    } else if (few) {
      give_amax(target, parts, lines.parts, lines.count);
    } else {
      folds[folded++] = {parts, lines.parts, lines.count, {whole}};
      give_amax(target, whole, 1, 0);
    }
  }
  if (split) launcher.tiles(job.source, stretches, {});
  if (folded) launcher.fold(folds[0], folds[1]);
}

// If only the untransposed rows need a first pass, the row kernel can finish them in that pass.
void finish_rows_first(Job& job, Launcher& launcher) {
  Target& target = job.targets[0];
  if (target.blocks.rows != kOne || split_lines(job, target).count == 0 ||
      split_lines(job, job.targets[1]).count != 0)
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
    if (blocks && (target.scales || target.amaxes.data)) launcher.settle_empty(target, blocks);
  }
  if (is_present(job.amax)) launcher.fold({nullptr, 0, 1, {job.amax.data, job.amax.dtype}});
}

}  // namespace

size_t workspace_bytes(const Job& job) { return lay_out(job).size * sizeof(float); }

void run(Job job, void* workspace, cudaStream_t stream) {
  Launcher launcher(stream);
  if (is_empty(job.source.in)) return run_empty(job, launcher);

  const Layout layout = lay_out(job);
  float* floats = static_cast<float*>(workspace);
  find_tensor_amax(job, floats + layout.first_pass, layout.tensor_parts, launcher);
  finish_rows_first(job, launcher);
  find_line_amaxes(job, floats, layout, launcher);

  const bool reports = is_present(job.amax);
  if (!reports && !job.targets[0].has_work() && !job.targets[1].has_work()) return;
  const BlockAmaxes amaxes =
      reports ? BlockAmaxes{floats + layout.main_pass, layout.tensor_parts} : BlockAmaxes{};
  const int parts = needs_tiles(job) ? launcher.tiles(job.source, job.targets, amaxes)
                                     : launcher.rows(job.source, job.targets[0], amaxes);
  if (reports) launcher.fold({amaxes.data, parts, 1, {job.amax.data, job.amax.dtype}});
}

}  // namespace fp8::quantize

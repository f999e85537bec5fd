// A launch takes as long as the slowest of the resources that it draws on, plus its two ends.
//
// The constants are fitted to the times of up to 200 plans on each of 135 shapes on an H100 and an
// H200, none of them from the held-out set of `cargo xtask bench`. The fit rewards ranking the
// fastest plan first, so a constant also absorbs what its term leaves out: do not read it as a fact
// about the hardware.
#include "gemm/planner/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace fp8::gemm {
namespace {

// The share of the peak clock that the model's cycles run at.
constexpr double kClockShare = 0.829;

// Cycles that a slab loses in each block of K.
constexpr double kSparseSlabCycles = 81.9, kPromotedCycles = 45.3, kPipelinedCycles = 7.82;
// Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
constexpr double kIssueCycles = 70.8, kMetadataCycles = 74.9;
// The share of its instructions' time that a lone group cannot overlap with that.
constexpr double kSoloShare = 0.327;
// What one SM can take in.
constexpr double kSmBytesPerCycle = 73.8;
// Cycles from a stage's release until it is full again, and more each time a multicast doubles.
constexpr double kRefillCycles = 1630, kMulticastRefillCycles = 158;
// Cycles that the tensor cores wait for an epilogue, for each column of each slab.
constexpr double kEpilogueCycles = 6.55;
// Cycles to replace a finished block by a new one.
constexpr double kRelaunchCycles = 6950;
// Slowdowns. Slim blocks may land two to an SM, which is worse if they stay for several tiles.
constexpr double kCrowding = 0.108, kLongCrowding = 0.475;
// TMA is slow to fill a row that lies beyond a matrix's edge.
constexpr double kEdgeRowCycles = 3.61;

// The share of L2 that a band of A can keep.
constexpr double kL2Share = 0.556;
// Extra traffic when clusters ask for the same weights at once, and the weight of a written byte.
constexpr double kRepeatedReads = 1.18, kWrites = 0.569;
// Memory runs slower with fewer loads in flight: for slim blocks, and by the share of idle SMs.
constexpr double kMemoryEfficiency = 1.06, kSlimMemory = 0.064, kIdleMemory = 0.245;
// What L2 delivers, and the weight of a byte of B, which is colder than A.
constexpr double kL2BytesPerCycle = 8570, kColdReads = 1.21;
// The power limit, as a cost on each cycle of tensor-core work and each row read, on whichever SM.
constexpr double kPower = 0.346, kRowPower = 0.0992;

// The last epilogue, which nothing hides, for each column of each of a group's slabs.
constexpr double kLastEpilogueCycles = 8.55;
constexpr double kSplitCycles = 1500, kSplitCyclesPerByte = 0.051;
// Microseconds that the next kernel starts later if it finds no room, or behind multicast.
constexpr double kNoRoomMicroseconds = 0.747, kMulticastMicroseconds = 0.737;

// A maximum that gives some weight to the runners-up, since overlap is never perfect.
double blend(double sharpness, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return std::pow(sum, 1 / sharpness);
}
constexpr double kStepSharpness = 5.15, kLaunchSharpness = 3.55;

class Model {
 public:
  Model(const Plan& plan, const Tiling& tiling, const Problem& problem,
        const fp8_device_info& device)
      : plan_(plan), shape_(plan.shape()), tiling_(tiling), problem_(problem), device_(device) {}

  double microseconds() const {
    const double cycles_per_us = device_.sm_clock_khz * 1e-3 * kClockShare;
    const double body = blend(
        kLaunchSharpness, {sm_cycles() / cycles_per_us, power_cycles() / cycles_per_us,
                           l2_bytes() / kL2BytesPerCycle / cycles_per_us, memory_microseconds()});
    const double occupied = leaves_room() ? 0 : std::min(blocks() / device_.sm_count, 1.0);
    return body + tail_cycles() / cycles_per_us + occupied * kNoRoomMicroseconds +
           (tiling_.multicast_blocks() > 1 ? kMulticastMicroseconds : 0);
  }

 private:
  int resident_clusters() const {
    return plan_.persistent ? tiling_.clusters
                            : device_.resident_clusters[tiling_.cluster_blocks() - 1];
  }
  int waves() const { return ceil_div(tiling_.patches(), resident_clusters()); }
  // Two of this launch's blocks share each SM, and fill each other's gaps.
  bool is_paired() const { return plan_.slim && !plan_.persistent && waves() > 1; }
  bool leaves_room() const { return plan_.slim && !is_paired(); }

  int m_patches() const { return plan_.transposed ? tiling_.col_patches : tiling_.row_patches; }
  int n_patches() const { return plan_.transposed ? tiling_.row_patches : tiling_.col_patches; }
  double tiles() const { return double(tiling_.patches()) * tiling_.multicast_blocks(); }
  double blocks() const { return tiles() * tiling_.splits; }
  double slab_cols() const { return shape_.rows / kSlabRows * shape_.cols; }
  double a_bytes() const { return double(problem_.m) * problem_.k; }
  double b_bytes() const {
    return double(problem_.n) * problem_.k * shape_.slab_bytes() / (kSlabRows * kBlockK);
  }

  // The tensor cores' time for one block of K: their arithmetic, or their reads of shared memory.
  double mma_cycles() const {
    const double slab = shape_.sparse ? kSparseSlabCycles + shape_.cols
                                      : std::max(2 * shape_.cols, kSlabRows + shape_.cols);
    const double promotion = shape_.sums == Sums::kFast       ? 0
                             : shape_.sums == Sums::kPromoted ? kPromotedCycles
                                                              : kPipelinedCycles;
    return shape_.rows / kSlabRows * (slab + promotion);
  }

  // A tile at the edge holds up its whole wave.
  double load_cycles() const {
    const auto edge_rows = [&](int64_t size, int tile, int cluster, int patches) {
      const double outside = std::min<int64_t>(tile, int64_t{tile} * cluster * patches - size);
      return outside / std::min(patches, waves());
    };
    const int64_t rows = plan_.transposed ? problem_.n : problem_.m;
    const int64_t cols = plan_.transposed ? problem_.m : problem_.n;
    const double edge =
        edge_rows(cols, shape_.cols, tiling_.cluster_cols, tiling_.col_patches) +
        (shape_.sparse ? 0
                       : edge_rows(rows, shape_.rows, tiling_.cluster_rows, tiling_.row_patches));
    return shape_.stage_bytes() / kSmBytesPerCycle + kEdgeRowCycles * edge;
  }

  double mainloop_cycles() const {
    const double sharers = is_paired() ? 2 : 1;
    const double refill =
        kRefillCycles + kMulticastRefillCycles * std::log2(tiling_.multicast_blocks());
    const double issue = kIssueCycles + (shape_.sparse ? kMetadataCycles : 0) +
                         (shape_.groups() == 1 ? kSoloShare * mma_cycles() : 0);
    const double step = blend(
        kStepSharpness,
        {mma_cycles(), issue / sharers, refill / (tiling_.stages - 1) / sharers, load_cycles()});
    return ceil_div(tiling_.k_blocks, tiling_.splits) * step;
  }

  // The time of the busiest SM.
  double sm_cycles() const {
    const double mainloop = mainloop_cycles(), epilogue = kEpilogueCycles * slab_cols();
    const double between = is_paired()           ? 0
                           : !plan_.persistent   ? epilogue + kRelaunchCycles
                           : shape_.teams() == 2 ? std::max(epilogue - mainloop, 0.0)
                                                 : epilogue;
    const double crowding = !leaves_room() ? 0 : waves() > 1 ? kLongCrowding : kCrowding;
    return (waves() * mainloop + (waves() - 1) * between) * (1 + crowding);
  }

  double power_cycles() const {
    return kPower * tiles() * tiling_.k_blocks * (mma_cycles() + kRowPower * shape_.rows) /
           device_.sm_count;
  }

  double l2_bytes() const { return a_bytes() * n_patches() + b_bytes() * m_patches() * kColdReads; }

  // Each band reads all of B. Its part of A is read again by each wave, unless it stays in L2.
  double memory_bytes() const {
    const double bands = ceil_div(m_patches(), tiling_.band);
    const double misses =
        std::clamp(a_bytes() / bands / (device_.l2_bytes * kL2Share) - 1, 0.0, 1.0);
    const double rereads = std::max(waves() / bands - 1, 0.0) * misses;
    const double written = double(problem_.m) * problem_.n * size_of(problem_.out_dtype);
    return a_bytes() * (1 + rereads) +
           b_bytes() * bands * (1 + kRepeatedReads * (1 - 1.0 / tiling_.band)) + written * kWrites;
  }

  double memory_microseconds() const {
    const double idle = std::max(1 - blocks() / waves() / device_.sm_count, 0.0);
    const double slowdown = 1 + kSlimMemory * plan_.slim + kIdleMemory * idle;
    return memory_bytes() * slowdown / (device_.memory_bandwidth * 1e-6 * kMemoryEfficiency);
  }

  double tail_cycles() const {
    const double sent = shape_.inbox_bytes(tiling_.splits);
    return kLastEpilogueCycles * shape_.slabs() * shape_.cols +
           (tiling_.splits > 1 ? kSplitCycles + kSplitCyclesPerByte * sent : 0);
  }

  const Plan& plan_;
  const KernelShape& shape_;
  const Tiling& tiling_;
  const Problem& problem_;
  const fp8_device_info& device_;
};

}  // namespace

double estimate_microseconds(const Plan& plan, const Tiling& tiling, const Problem& problem,
                             const fp8_device_info& device) {
  if (tiling.patches() == 0) return 0;
  return Model(plan, tiling, problem, device).microseconds();
}

}  // namespace fp8::gemm

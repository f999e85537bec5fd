// A launch takes as long as the slowest of the resources that it draws on, plus its two ends.
//
// The constants are fitted to the times of about 200 plans on each of 135 shapes, none of them from
// the held-out set of `cargo xtask bench`. The fit rewards ranking the fastest plan first, so a
// constant also absorbs what its term leaves out: do not read it as a fact about the hardware.
#include "gemm/planner/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace fp8::gemm {
namespace {

// The share of the peak clock that the model's cycles run at.
constexpr double kClockShare = 0.761;

// Cycles that a slab loses in each block of K.
constexpr double kSparseSlabCycles = 43.4, kPromotedCycles = 43.1, kPipelinedCycles = 5.2;
// Cycles for the warps to issue one block of K.
constexpr double kIssueCycles = 82.7;
// Cycles from a stage's release until it is full again, and more each time a multicast doubles.
constexpr double kRefillCycles = 1150, kMulticastRefillCycles = 253;
// Cycles that the tensor cores wait for an epilogue, for each column of each slab.
constexpr double kEpilogueCycles = 6.67;
// Cycles to replace a finished block by a new one.
constexpr double kRelaunchCycles = 6940;
// Slowdowns: slim blocks may land two to an SM, and TMA is slow beyond a matrix's edge.
constexpr double kCrowding = 0.195, kEdge = 0.938;

// The share of L2 that a band of A can keep.
constexpr double kL2Share = 0.269;
// Extra traffic when clusters ask for the same weights at once, and the weight of a written byte.
constexpr double kRepeatedReads = 1.47, kWrites = 1.05;
constexpr double kMemoryEfficiency = 1.1;
// What L2 delivers, and the weight of a byte of B, which is colder than A.
constexpr double kL2BytesPerCycle = 9910, kColdReads = 1.84;
// The power limit, as a cost on every cycle of tensor-core work, on whichever SM it runs.
constexpr double kPower = 0.587;

// The last epilogue, which nothing hides. One group does all of it under ping-pong.
constexpr double kLastEpilogueCycles = 0.167, kPingPongCycles = 951;
constexpr double kSplitCycles = 699, kSplitCyclesPerByte = 0.019;
// Microseconds that the next kernel starts later if it finds no room, or behind multicast.
constexpr double kNoRoomMicroseconds = 1.73, kMulticastMicroseconds = 1;

// A maximum that gives some weight to the runners-up, since overlap is never perfect.
double blend(double sharpness, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return std::pow(sum, 1 / sharpness);
}
constexpr double kStepSharpness = 3.16, kLaunchSharpness = 5.7;

class Model {
 public:
  Model(const Plan& plan, const Tiling& tiling, const Problem& problem,
        const fp8_device_info& device)
      : plan_(plan), shape_(plan.shape()), tiling_(tiling), problem_(problem), device_(device) {}

  double microseconds() const {
    const double cycles_per_us = device_.sm_clock_khz * 1e-3 * kClockShare;
    const double body = blend(
        kLaunchSharpness, {sm_cycles() / cycles_per_us, power_cycles() / cycles_per_us,
                           l2_bytes() / kL2BytesPerCycle / cycles_per_us,
                           memory_bytes() / (device_.memory_bandwidth * 1e-6 * kMemoryEfficiency)});
    return body + tail_cycles() / cycles_per_us + (leaves_room() ? 0 : kNoRoomMicroseconds) +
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

  double mainloop_cycles() const {
    const double blocks = is_paired() ? 2 : 1;
    const double refill =
        kRefillCycles + kMulticastRefillCycles * std::log2(tiling_.multicast_blocks());
    const double step = blend(kStepSharpness, {mma_cycles(), kIssueCycles / blocks,
                                               refill / (tiling_.stages - 1) / blocks});
    return ceil_div(tiling_.k_blocks, tiling_.splits) * step;
  }

  // The time of the busiest SM.
  double sm_cycles() const {
    const double mainloop = mainloop_cycles(), epilogue = kEpilogueCycles * slab_cols();
    const double between = is_paired()           ? 0
                           : !plan_.persistent   ? epilogue + kRelaunchCycles
                           : shape_.teams() == 2 ? std::max(epilogue - mainloop, 0.0)
                                                 : epilogue;
    const double outside =
        1 - double(problem_.m) * problem_.n / (tiles() * shape_.rows * shape_.cols);
    return (waves() * mainloop + (waves() - 1) * between) *
           (1 + kCrowding * leaves_room() + kEdge * outside);
  }

  double power_cycles() const {
    return kPower * tiles() * tiling_.k_blocks * mma_cycles() / device_.sm_count;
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

  double tail_cycles() const {
    const double sent = shape_.team_groups() * shape_.inbox_bytes(tiling_.splits);
    return kLastEpilogueCycles * slab_cols() + (shape_.teams() == 2 ? kPingPongCycles : 0) +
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

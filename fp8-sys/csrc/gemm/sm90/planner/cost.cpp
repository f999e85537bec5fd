// A launch takes as long as the slowest of the resources that it draws on, plus its two ends.
#include "gemm/sm90/planner/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace fp8::gemm::sm90 {
namespace {

// The 4-norm: a maximum that gives some weight to the runners-up, since overlap is never perfect.
double blend(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

class Model {
 public:
  Model(const Plan& plan, const Tiling& tiling, const Problem& problem,
        const fp8_device_info& device, const Costs& costs)
      : plan_(plan),
        shape_(plan.shape()),
        tiling_(tiling),
        problem_(problem),
        device_(device),
        costs_(costs) {}

  double microseconds() const {
    // The last wave may be a part of one, and then its blocks have more of the memory each.
    const double wave = double(resident_clusters()) / tiling_.cluster_tiles();
    const double before_last = (waves() - 1) * wave, last = 1 - before_last;
    const double mainloop = mainloop_cycles(is_paired());
    // Paired blocks run two waves at a time, so an odd one at the end runs alone.
    const double last_mainloop = is_paired() && waves() % 2 ? mainloop_cycles(false) : mainloop;
    const double body =
        (waves() > 1 ? span(before_last, wave, (waves() - 1) * tile_cycles(mainloop)) : 0) +
        span(last, last, last_mainloop);
    return body + tail_cycles() / cycles_per_us() + costs_.launch_microseconds +
           (is_multicast() ? costs_.multicast_microseconds : 0) +
           (tiling_.multicast_blocks() > 2 ? costs_.large_cluster_microseconds : 0) +
           handover_microseconds(body / waves());
  }

  Breakdown break_down() const {
    const double mainloop = mainloop_cycles(is_paired()), tile = tile_cycles(mainloop);
    const double wave = std::min(double(resident_clusters()) / tiling_.cluster_tiles(), 1.0);
    const auto [sms, power, l2, memory] = resources(1, wave, waves() * tile);
    const double last_wave = blocks() * (1 - (waves() - 1) * wave) / device_.sm_count;
    const double steps = units(ceil_div(tiling_.k_blocks, tiling_.splits));
    return {waves(),
            last_wave,
            microseconds(),
            tail_cycles() / cycles_per_us(),
            sms,
            power,
            l2,
            memory,
            mainloop / tile,
            steps * mma_cycles(is_paired()) / tile,
            steps * load_cycles() / tile,
            epilogue_work()};
  }

 private:
  struct Resources {
    double sms, power, l2, memory;
  };

  double cycles_per_us() const { return device_.sm_clock_khz * 1e-3 * costs_.clock_share; }
  bool is_multicast() const { return tiling_.multicast_blocks() > 1; }

  // The microseconds for a `share` of the work, of which `at_once` runs at a time, and for which an
  // SM needs `sm_cycles`.
  double span(double share, double at_once, double sm_cycles) const {
    const auto [sms, power, l2, memory] = resources(share, at_once, sm_cycles);
    return blend({sms, power, l2, memory});
  }

  Resources resources(double share, double at_once, double sm_cycles) const {
    const double busy = std::min(blocks() * at_once / device_.sm_count, 1.0);
    const double crowding = !leaves_room() ? 0
                            : waves() > 1  ? costs_.long_crowding
                                           : costs_.crowding * busy;
    const double l2_rate = costs_.l2_bytes_per_cycle * cycles_per_us() /
                           (1 + costs_.straddle_reads * straddles_lines());
    const double a_reads = a_bytes() * tiling_.n_tiles / l2_rate;
    const double b_reads = b_bytes() * tiling_.m_tiles / l2_rate * costs_.cold_reads;
    return {sm_cycles * (1 + crowding) / cycles_per_us(), share * power_cycles() / cycles_per_us(),
            share * (a_reads + b_reads + drift_microseconds()),
            share * (memory_microseconds(1 - busy) + costs_.hot_reads * a_reads)};
  }

  // L2 serves simultaneous requests for a line as one. Over several waves the blocks drift apart,
  // and then only multicast spares it those requests.
  double drift_microseconds() const {
    const double requested = a_bytes() * tiling_.n_tiles + b_bytes() * tiling_.m_tiles;
    const double drift = 1 - std::pow(waves(), -costs_.drift_growth);
    return drift * requested / (costs_.drifted_l2_bytes_per_cycle * cycles_per_us());
  }

  // The next kernel's blocks set themselves up early where they find room. If only some do, the
  // others trail behind them.
  double handover_microseconds(double wave_microseconds) const {
    if (is_paired()) return costs_.paired_microseconds;
    const double resident =
        std::min<double>(blocks(), resident_clusters() * tiling_.cluster_blocks());
    const double early = (device_.sm_count - resident) / resident;
    if (leaves_room() || early >= 1) return 0;
    const double trail =
        std::min(costs_.trailing_share * wave_microseconds, costs_.trailing_microseconds);
    return costs_.no_room_microseconds +
           early * trail * (is_multicast() ? costs_.trailing_multicast : 1);
  }

  int resident_clusters() const {
    return plan_.persistent ? tiling_.clusters
                            : device_.resident_clusters[tiling_.cluster_blocks() - 1];
  }
  int waves() const { return ceil_div(tiling_.cluster_tiles(), resident_clusters()); }
  // Two of this launch's blocks share each SM, and fill each other's gaps.
  bool is_paired() const { return plan_.half_smem && !plan_.persistent && waves() > 1; }
  bool leaves_room() const { return plan_.half_smem && !is_paired(); }

  double tiles() const { return double(tiling_.cluster_tiles()) * tiling_.multicast_blocks(); }
  double blocks() const { return tiles() * tiling_.splits; }
  double atom_cols() const { return shape_.rows / kAtomRows * shape_.out_cols(); }
  double a_bytes() const {
    return double(problem_.m) * problem_.k * size_of(problem_.a_dtype) * tiling_.batches;
  }
  double b_bytes() const {
    return double(problem_.n) * problem_.k * tiling_.batches * shape_.atom_bytes() /
           (kAtomRows * shape_.stage_k());
  }
  // The model counts K in units of 128 values, whatever a kernel's stages and blocks hold.
  double units(int blocks) const { return double(blocks) * shape_.block_k() / kBlockK; }
  double stages_per_unit() const { return double(kBlockK) / shape_.stage_k(); }

  // The tensor cores' time for one unit of K: their arithmetic, or their reads of shared memory.
  double mma_cycles(bool paired) const {
    const double atom = shape_.is_weight_only()
                            ? blend({4.0 * shape_.cols, decode_cycles(paired)}) +
                                  costs_.decode_stall_cycles * (paired ? costs_.paired_decode : 1)
                        : shape_.sparse
                            ? costs_.sparse_atom_cycles + shape_.cols
                            : std::max(2.0 * shape_.cols, costs_.dense_atom_cycles + shape_.cols);
    const int promotions = shape_.parts() / shape_.atoms();
    return shape_.rows / kAtomRows * (atom + promotions * (promotion_cycles() + scaling_cycles())) /
           (1 + costs_.empty_warpgroup_gain * empty_warpgroups());
  }

  // The share of the warpgroups that lie beyond the end of their group, and sit the tile out. A
  // cluster moves at the pace of its first block, which has the most rows.
  double empty_warpgroups() const {
    if (!problem_.grouped || !shape_.skips_empty_atoms() || plan_.swap_ab) return 0;
    const int64_t last_rows = problem_.m - (tiling_.m_tiles - 1) * int64_t{plan_.cluster_m()};
    return last_rows <= plan_.tile_m() / 2 ? 0.5 / tiling_.m_tiles : 0;
  }

  // Decoding is bound by latency, which more warpgroups on the SM hide better.
  double decode_cycles(bool paired) const {
    return costs_.decode_cycles * (paired ? costs_.paired_decode : 1) *
           (shape_.warpgroups() == 1 ? costs_.solo_decode : 1);
  }

  double promotion_cycles() const {
    if (shape_.accumulation == Accumulation::kFast) return 0;
    const bool pipelined = shape_.accumulation == Accumulation::kPipelined;
    if (shape_.sparse)
      return pipelined ? costs_.sparse_pipelined_cycles : costs_.sparse_promoted_cycles;
    return pipelined             ? costs_.pipelined_cycles
           : shape_.parts() == 1 ? costs_.promoted_cycles
                                 : costs_.promoted_pair_cycles;
  }

  double scaling_cycles() const {
    switch (shape_.scales) {
      case Scales::kOuter:
        return 0;
      case Scales::k1D2D:
        return shape_.parts() == 1 ? costs_.block_scale_cycles : costs_.block_scale_pair_cycles;
      case Scales::k2D:
        return costs_.weight_scale_cycles;
      default:
        return shape_.cols *
               (shape_.atoms() == 1 ? costs_.column_scale_cycles : costs_.column_scale_pair_cycles);
    }
  }

  // The lines of a stage that lie beyond the end of A. The launcher leaves them out, unless blocks
  // share A.
  int64_t spare_a_lines() const {
    return problem_.grouped
               ? 0
               : std::max<int64_t>(plan_.tile_m() - problem_.m, 0) * size_of(problem_.a_dtype);
  }

  // The same for B, on average. A tile at the edge holds up its whole wave.
  double spare_b_lines() const {
    if (shape_.sparse || plan_.can_end_tile_at(problem_.n)) return 0;
    const int64_t beyond = int64_t{plan_.cluster_n()} * tiling_.n_tiles - problem_.n;
    return double(std::min<int64_t>(plan_.tile_n(), beyond)) / std::min(tiling_.n_tiles, waves());
  }

  // Whether the rows of the operands start within a line of L2, so that a load touches two.
  bool straddles_lines() const { return problem_.k % kLineBytes != 0; }

  double load_cycles() const {
    const int64_t left_out = plan_.a_sharers() == 1 ? spare_a_lines() : 0;
    const int64_t a_share = plan_.tile_m() / plan_.a_sharers();
    const double filled = std::min(spare_a_lines() - left_out, a_share) + spare_b_lines();
    const bool lone = 2 * blocks() <= device_.sm_count && !is_multicast();
    const double busy = std::min(blocks() / device_.sm_count, 1.0);
    const double contention =
        busy * busy * (is_multicast() ? costs_.multicast_contention : costs_.contention);
    const double rate =
        costs_.sm_bytes_per_cycle * (1 + (lone ? costs_.lone_sm_gain : 0)) / (1 + contention);
    const double own_rows =
        plan_.tile_m() / plan_.a_sharers() - left_out + plan_.tile_n() / plan_.b_sharers();
    return (shape_.stage_bytes() * stages_per_unit() - left_out * kBlockK) / rate +
           costs_.edge_row_cycles * filled +
           (straddles_lines() ? costs_.straddle_cycles * own_rows : 0);
  }

  double mainloop_cycles(bool paired) const {
    const double sharers = paired ? 2 : 1, mma = mma_cycles(paired);
    const double issue = costs_.issue_cycles + (shape_.sparse ? costs_.metadata_cycles : 0) +
                         (shape_.warpgroups() == 1 ? costs_.solo_share
                          : shape_.teams() == 2    ? costs_.ping_pong_share
                                                   : 0) *
                             mma;
    const double step = blend({mma, issue / sharers,
                               costs_.refill_cycles * stages_per_unit() /
                                   (tiling_.stages - shape_.block_k() / kBlockK) / sharers,
                               load_cycles()});
    return units(ceil_div(tiling_.k_blocks, tiling_.splits)) *
           (step + (is_multicast() ? costs_.multicast_cycles : 0));
  }

  // The epilogue's instructions, relative to those of its straight-line policy.
  double epilogue_work() const {
    const int bytes = size_of(problem_.out_dtype);
    const bool adds = problem_.flags & FP8_GEMM_ADD_TO_OUTPUT;
    const bool by_tma =
        problem_.n * bytes % kTmaAlignment == 0 && plan_.tile_n() * bytes % kTmaAlignment == 0;
    if (bytes == 2 && !adds && by_tma)
      return tiling_.buffers == shape_.subtiles() ? 1 : 1 + costs_.branch_work;
    const bool loads_by_threads = adds && (tiling_.splits > 1 || shape_.teams() == 2);
    const bool fixed = !loads_by_threads && (shape_.has_every_policy() || shape_.gated) &&
                       !plan_.swap_ab &&
                       (bytes > 1 || shape_.teams() == 2 || tiling_.buffers == shape_.subtiles());
    return 1 + (fixed ? costs_.fixed_policy_work : costs_.any_policy_work) +
           adds * costs_.add_work + !by_tma * costs_.thread_store_work +
           loads_by_threads * costs_.thread_load_work;
  }

  // The wait for TMA to store the subtiles that have no staging buffer of their own.
  double drain_cycles() const {
    const double unstaged = 1 - std::min(double(tiling_.buffers) / shape_.subtiles(), 1.0);
    const double rounds = ceil_div(shape_.subtiles(), tiling_.buffers) - 1;
    return costs_.drain_cycles * unstaged * atom_cols() * size_of(problem_.out_dtype) +
           costs_.round_cycles * rounds;
  }

  // From the start of one tile to the start of the next on its SM.
  double tile_cycles(double mainloop) const {
    const double epilogue = costs_.epilogue_cycles * atom_cols() * epilogue_work() + drain_cycles();
    const double between = is_paired()         ? costs_.paired_relaunch_cycles
                           : !plan_.persistent ? epilogue + costs_.relaunch_cycles
                           : shape_.teams() == 2
                               ? std::max(epilogue * costs_.lone_epilogue - mainloop, 0.0)
                               : epilogue + costs_.tile_cycles;
    return std::max(mainloop + between, costs_.epilogue_load_cycles / (is_paired() ? 2 : 1));
  }

  double power_cycles() const {
    const double rows_read = costs_.a_power * plan_.tile_m() / plan_.a_sharers() +
                             costs_.b_power * plan_.tile_n() / plan_.b_sharers();
    const double atom_reads = (shape_.sparse ? costs_.sparse_atom_power : costs_.atom_power) *
                              shape_.rows * shape_.cols / shape_.mma_cols();
    const double wide = costs_.width_power * atom_cols() * shape_.mma_cols() / 256;
    const double ping_pong = shape_.teams() == 2 ? costs_.ping_pong_power : 1;
    return costs_.power * ping_pong * tiles() * units(tiling_.k_blocks) *
           (mma_cycles(is_paired()) + rows_read + atom_reads + wide) / device_.sm_count;
  }

  // Each band reads all of B. Its part of A is read again by each wave, unless it stays in L2.
  double memory_bytes() const {
    const double bands = ceil_div(tiling_.m_tiles, tiling_.band);
    const double misses = std::clamp(
        a_bytes() / tiling_.batches / bands / (device_.l2_bytes * costs_.l2_share) - 1, 0.0, 1.0);
    const double rereads = std::max(waves() / bands / tiling_.batches - 1, 0.0) * misses;
    const double repeats =
        std::pow(1 - 1.0 / std::min(tiling_.band, tiling_.m_tiles), costs_.repeat_growth);
    const double written = double(problem_.m) * problem_.n * tiling_.batches *
                           size_of(problem_.out_dtype) * shape_.out_cols() / shape_.cols;
    return a_bytes() * (1 + costs_.rereads * rereads) +
           b_bytes() * bands * (1 + costs_.repeated_reads * repeats) + written * costs_.writes;
  }

  double memory_microseconds(double idle) const {
    // The groups' weights are all read once, so a grouped GEMM depends on deep prefetching.
    const double in_flight = (tiling_.stages - 1.0) * plan_.tile_n() * shape_.stage_k();
    const double slowdown = 1 + costs_.half_smem_memory * plan_.half_smem +
                            costs_.idle_memory * idle +
                            (problem_.grouped ? costs_.grouped_flight_bytes / in_flight : 0);
    return memory_bytes() * slowdown / (device_.memory_bandwidth * 1e-6 * costs_.memory_efficiency);
  }

  double tail_cycles() const {
    const double sent = shape_.reduction_bytes(tiling_.splits);
    const double share = double(ceil_div(shape_.subtiles(), tiling_.splits)) / shape_.subtiles();
    return costs_.last_epilogue_cycles * shape_.atoms() * shape_.cols * share * epilogue_work() +
           costs_.last_drain * drain_cycles() * share +
           (tiling_.splits > 1
                ? costs_.busy_split_cycles * std::min(blocks() / device_.sm_count, 1.0) +
                      costs_.split_cycles + costs_.part_cycles * tiling_.splits +
                      costs_.split_cycles_per_byte * sent
                : 0);
  }

  const Plan& plan_;
  const KernelShape& shape_;
  const Tiling& tiling_;
  const Problem& problem_;
  const fp8_device_info& device_;
  const Costs& costs_;
};

}  // namespace

double estimate_microseconds(const Plan& plan, const std::vector<Scenario>& scenarios,
                             const fp8_device_info& device, const Costs& costs) {
  double total = 0;
  for (const auto& [problem, tiling, weight] : scenarios) {
    if (tiling.cluster_tiles() > 0)
      total += weight * Model(plan, tiling, problem, device, costs).microseconds();
  }
  return total;
}

Breakdown break_down(const Plan& plan, const Scenario& scenario, const fp8_device_info& device,
                     const Costs& costs) {
  return Model(plan, scenario.tiling, scenario.problem, device, costs).break_down();
}

}  // namespace fp8::gemm::sm90

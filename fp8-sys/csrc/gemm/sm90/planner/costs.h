// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm::sm90 {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.827;

  // Cycles to read an atom of the row operand from shared memory, for each 128 values of K.
  double dense_atom_cycles = 87.7, sparse_atom_cycles = 14.6;
  // Cycles that an atom loses to promotion. A pair is two atoms of one warpgroup.
  double promoted_cycles = 42.4, promoted_pair_cycles = 27.5, pipelined_cycles = 27.6;
  double sparse_promoted_cycles = 1.47, sparse_pipelined_cycles = 33.3;
  // More of them to apply block scales there: for an atom, or for each column that has its own.
  double block_scale_cycles = 73.2, block_scale_pair_cycles = 22.7, weight_scale_cycles = 10.5;
  double column_scale_cycles = 3.12, column_scale_pair_cycles = 1.75;
  // Cycles to decode an atom of weights, and those in which that stalls the tensor cores anyway.
  double decode_cycles = 265, decode_stall_cycles = 128;
  // The share of those that remains beside a second block, and what a single warpgroup needs.
  double paired_decode = 0.47, solo_decode = 1.18;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 116, metadata_cycles = 38.1;
  // The share of its instructions' time that a single warpgroup cannot overlap with that, alone
  // and in ping-pong.
  double solo_share = 0.0886, ping_pong_share = 0.534;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 205, lone_sm_gain = 0.028;
  // How much slower that is with every SM busy, without multicast and with it.
  double contention = 1.47, multicast_contention = 0.372;
  // Cycles that multicast costs in each block of K, since the blocks wait for each other.
  double multicast_cycles = 46.2;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1750;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 7.38;
  // A row that straddles two lines of L2: its extra cycles, and its extra share of L2's time.
  double straddle_cycles = 1.23, straddle_reads = 0.263;
  // How much faster the tensor cores are for each share of the warpgroups that sits a tile out.
  double empty_warpgroup_gain = 0.319;

  // Cycles that the tensor cores wait for an epilogue: for each column of each atom, and in any
  // case.
  double epilogue_cycles = 5.43, tile_cycles = 1190;
  // The extra work of an epilogue: for 16-bit output that is not staged whole, for other output
  // with a policy of its own and without one, to add to the output, and to store without TMA.
  double branch_work = 0.66, fixed_policy_work = 0.794, any_policy_work = 2.34, add_work = 1.55,
         thread_store_work = 2.41;
  // The same to load the values to add without TMA.
  double thread_load_work = 76.4;
  // How much longer an epilogue takes on the one warpgroup of a ping-pong team.
  double lone_epilogue = 1.68;
  // Cycles for TMA to store one byte of each row of an atom, and to start a round of subtiles.
  double drain_cycles = 0.0928, round_cycles = 366;
  // The least time for a tile, which is that of fetching its scales.
  double epilogue_load_cycles = 1080;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 9800, paired_relaunch_cycles = 4660;
  // Slowdowns. Two blocks may land on one SM, which is worse if they stay for several tiles.
  double crowding = 0.00364, long_crowding = 0.154;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.365, rereads = 2.27;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 2.04, repeat_growth = 2.51;
  // The weight of a written byte.
  double writes = 0.0279;
  // Memory runs slower with fewer loads in flight: with half the stages, and as SMs go idle.
  double memory_efficiency = 1.1, half_smem_memory = 0.0612, idle_memory = 0.188;
  // With only this many bytes of B in flight to each SM, a grouped GEMM reads at half speed.
  double grouped_flight_bytes = 11600;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 152000, cold_reads = 0.491, hot_reads = 0.0155;
  // What it delivers to blocks that have drifted apart, and how soon they do as the waves go by.
  double drifted_l2_bytes_per_cycle = 5330, drift_growth = 0.455;
  // The power limit, as a cost on each cycle of tensor-core work on whichever SM, and in such
  // cycles on each row that comes from L2, of A and of B, and on each row of an atom.
  double power = 0.582, a_power = 1.36, b_power = 0.021, atom_power = 0.937;
  // The same for a row of a sparse atom.
  double sparse_atom_power = 0.378;
  // The power of a ping-pong kernel, relative to a cooperative one.
  double ping_pong_power = 0.697;
  // More power for each column of an atom, in proportion to the width of its instruction.
  double width_power = 0.181;

  // The last epilogue, which nothing hides, for each column of a warpgroup's atoms, and the share
  // of the usual wait for TMA that it has.
  double last_epilogue_cycles = 5.94, last_drain = 3.29;
  // Cycles for split-K: in any case, with every SM busy, for each part, and for each byte received.
  double split_cycles = 27.7, busy_split_cycles = 345, part_cycles = 2.7,
         split_cycles_per_byte = 0.069;
  // Microseconds for any launch, more behind multicast, and more again in clusters of four.
  double launch_microseconds = 1.85, multicast_microseconds = 0.625,
         large_cluster_microseconds = 0.0255;
  // More again if the next kernel finds no room: behind one block to an SM, and behind two.
  double no_room_microseconds = 0.304, paired_microseconds = 0.676;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.117, trailing_microseconds = 2.89, trailing_multicast = 0.116;
};

}  // namespace fp8::gemm::sm90

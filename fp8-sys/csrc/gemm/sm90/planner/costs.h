// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm::sm90 {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.836;

  // Cycles to read an atom of the row operand from shared memory, for each 128 values of K.
  double dense_atom_cycles = 71.8, sparse_atom_cycles = 49.3;
  // Cycles that an atom loses to promotion. A pair is two atoms of one warpgroup.
  double promoted_cycles = 43, promoted_pair_cycles = 17.9, pipelined_cycles = 28.8;
  double sparse_promoted_cycles = 1.35, sparse_pipelined_cycles = 14.2;
  // More of them to apply block scales there: for an atom, or for each column that has its own.
  double block_scale_cycles = 66.9, block_scale_pair_cycles = 28.9, weight_scale_cycles = 7.92;
  double column_scale_cycles = 3.21, column_scale_pair_cycles = 1.74;
  // Cycles to decode an atom of weights, and those in which that stalls the tensor cores anyway.
  double decode_cycles = 249, decode_stall_cycles = 163;
  // The share of those that remains beside a second block, and what a single warpgroup needs.
  double paired_decode = 0.533, solo_decode = 1.33;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 139, metadata_cycles = 37.6;
  // The share of its instructions' time that a single warpgroup cannot overlap with that, alone
  // and in ping-pong.
  double solo_share = 0.0739, ping_pong_share = 0.409;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 270, lone_sm_gain = 0.0575;
  // How much slower that is with every SM busy, without multicast and with it.
  double contention = 1.97, multicast_contention = 1.15;
  // Cycles that multicast costs in each block of K, since the blocks wait for each other.
  double multicast_cycles = 25.6;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1790;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 7;
  // A row that straddles two lines of L2: its extra cycles, and its extra share of L2's time.
  double straddle_cycles = 1.41, straddle_reads = 0.258;
  // How much faster the tensor cores are for each share of the warpgroups that sits a tile out.
  double empty_warpgroup_gain = 0.502;

  // Cycles that the tensor cores wait for an epilogue: for each column of each atom, and in any
  // case.
  double epilogue_cycles = 5.07, tile_cycles = 837;
  // The extra work of an epilogue: for 16-bit output that is not staged whole, for other output
  // with a policy of its own and without one, to add to the output, and to store without TMA.
  double branch_work = 0.395, fixed_policy_work = 0.304, any_policy_work = 1.88, add_work = 1.48,
         thread_store_work = 3.05;
  // The same to load the values to add without TMA.
  double thread_load_work = 103;
  // How much longer an epilogue takes on the one warpgroup of a ping-pong team.
  double lone_epilogue = 3.38;
  // Cycles for TMA to store one byte of each row of an atom, and to start a round of subtiles.
  double drain_cycles = 0.267, round_cycles = 149;
  // The least time for a tile, which is that of fetching its scales.
  double epilogue_load_cycles = 1100;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 9400, paired_relaunch_cycles = 3590;
  // Slowdowns. Two blocks may land on one SM, which is worse if they stay for several tiles.
  double crowding = 0.00365, long_crowding = 0.148;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.307, rereads = 2.15;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 2.01, repeat_growth = 1.9;
  // The weight of a written byte.
  double writes = 0.0193;
  // Memory runs slower with fewer loads in flight: with half the stages, and as SMs go idle.
  double memory_efficiency = 1.11, half_smem_memory = 0.0976, idle_memory = 0.324;
  // With only this many bytes of B in flight to each SM, a grouped GEMM reads at half speed.
  double grouped_flight_bytes = 15400;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 35400, cold_reads = 0.277, hot_reads = 0.0129;
  // What it delivers to blocks that have drifted apart, and how soon they do as the waves go by.
  double drifted_l2_bytes_per_cycle = 4450, drift_growth = 0.276;
  // The power limit, as a cost on each cycle of tensor-core work on whichever SM, and in such
  // cycles on each row that comes from L2, of A and of B, and on each row of an atom.
  double power = 0.615, a_power = 0.617, b_power = 0.0189, atom_power = 1.59;
  // The same for a row of a sparse atom.
  double sparse_atom_power = 0.781;
  // The power of a ping-pong kernel, relative to a cooperative one.
  double ping_pong_power = 0.811;
  // More power for each column of an atom, in proportion to the width of its instruction.
  double width_power = 0.345;

  // The last epilogue, which nothing hides, for each column of a warpgroup's atoms, and the share
  // of the usual wait for TMA that it has.
  double last_epilogue_cycles = 6.27, last_drain = 4.21;
  // Cycles for split-K: in any case, with every SM busy, for each part, and for each byte received.
  double split_cycles = 13.8, busy_split_cycles = 290, part_cycles = 1.81,
         split_cycles_per_byte = 0.0791;
  // Microseconds for any launch, more behind multicast, and more again in clusters of four.
  double launch_microseconds = 1.9, multicast_microseconds = 0.777,
         large_cluster_microseconds = 0.0177;
  // More again if the next kernel finds no room: behind one block to an SM, and behind two.
  double no_room_microseconds = 0.265, paired_microseconds = 0.207;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.118, trailing_microseconds = 1.93, trailing_multicast = 0.0934;
};

}  // namespace fp8::gemm::sm90

// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm::sm90 {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.803;

  // Cycles that an atom loses in each block of K. A pair is two atoms of one warpgroup.
  double sparse_atom_cycles = 55.6, promoted_cycles = 34, promoted_pair_cycles = 10.9,
         pipelined_cycles = 9.39;
  // More of them to apply scales there, and those to decode an atom of weights.
  double block_scale_cycles = 75, block_scale_pair_cycles = 45, vector_scale_cycles = 138,
         decode_cycles = 356;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 27.3, metadata_cycles = 16.6;
  // The share of its instructions' time that a single warpgroup cannot overlap with that.
  double solo_share = 0.761;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 86.4, lone_sm_gain = 0.0379;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1530;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 5.63;

  // Cycles that the tensor cores wait for an epilogue: for each column of each atom, and in any
  // case.
  double epilogue_cycles = 8.79, tile_cycles = 328;
  // The least time for a tile, which is that of fetching its scales.
  double epilogue_load_cycles = 874;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 7650, paired_relaunch_cycles = 2500;
  // Slowdowns. Two blocks may land on one SM, which is worse if they stay for several tiles.
  double crowding = 0.0961, long_crowding = 0.289;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.316, rereads = 1.52;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 1.43, repeat_growth = 1.51;
  // The weight of a written byte.
  double writes = 0.161;
  // Memory runs slower with fewer loads in flight: with half the stages, and as SMs go idle.
  double memory_efficiency = 1.05, half_smem_memory = 0.0592, idle_memory = 0.275;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 33500, cold_reads = 4.57, hot_reads = 0.0226;
  // The power limit, as a cost on each cycle of tensor-core work on whichever SM, and in such
  // cycles on each row that comes from L2, of A and of B, and on each row of an atom.
  double power = 0.627, a_power = 0.663, b_power = 0.556, atom_power = 0.264;

  // The last epilogue, which nothing hides, for each column of a warpgroup's atoms.
  double last_epilogue_cycles = 9.99;
  double split_cycles = 76.1, part_cycles = 16, split_cycles_per_byte = 0.0734;
  // Microseconds for any launch, and more behind multicast.
  double launch_microseconds = 1.32, multicast_microseconds = 0.649;
  // More again if the next kernel finds no room: behind one block to an SM, and behind two.
  double no_room_microseconds = 0.287, paired_microseconds = 0.467;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.333, trailing_microseconds = 1.12, trailing_multicast = 0.33;

  // How nearly the slowest resource alone decides the time of a step, and of a launch.
  double step_sharpness = 3.74, launch_sharpness = 3.73;
};

}  // namespace fp8::gemm::sm90

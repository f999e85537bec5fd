// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.863;

  // Cycles that a slab loses in each block of K.
  double sparse_slab_cycles = 50, promoted_cycles = 25, pipelined_cycles = 9.29;
  // More of them to apply scales there, and those to decode a slab of weights.
  double block_scale_cycles = 30, group_scale_cycles = 151, decode_cycles = 361;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 30, metadata_cycles = 40;
  // The share of its instructions' time that a lone group cannot overlap with that.
  double solo_share = 0.8;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 67, lone_sm_gain = 0.2;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1760;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 3.13;

  // Cycles that the tensor cores wait for an epilogue: for each column of each slab, and in any
  // case.
  double epilogue_cycles = 8.2, tile_cycles = 332;
  // The least time for a tile, which is that of fetching its scales.
  double facts_cycles = 992;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 7940, paired_relaunch_cycles = 1650;
  // Slowdowns. Slim blocks may land two to an SM, which is worse if they stay for several tiles.
  double crowding = 0.0831, long_crowding = 0.369;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.5, rereads = 1;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 1.32, repeat_growth = 1.5;
  // The weight of a written byte.
  double writes = 0.661;
  // Memory runs slower with fewer loads in flight: for slim blocks, and by the share of idle SMs.
  double memory_efficiency = 1.11, slim_memory = 0.0586, idle_memory = 0.173;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 9300, cold_reads = 0.842, hot_reads = 0.2;
  // The power limit, as a cost on each cycle of tensor-core work and each row read, on whichever
  // SM.
  double power = 0.345, row_power = 3.42, col_power = 0.3;

  // The last epilogue, which nothing hides, for each column of each of a group's slabs.
  double last_epilogue_cycles = 14.9;
  double split_cycles = 138, part_cycles = 115, split_cycles_per_byte = 0.077;
  // Microseconds for any launch, and more behind multicast.
  double launch_microseconds = 0.905, multicast_microseconds = 0.48;
  // More again if the next kernel finds no room: behind whole blocks, and behind slim pairs.
  double no_room_microseconds = 0.436, paired_microseconds = 1.02;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.142, trailing_microseconds = 1.79, trailing_multicast = 0.341;

  // How nearly the slowest resource alone decides the time of a step, and of a launch.
  double step_sharpness = 4.92, launch_sharpness = 3.15;
};

}  // namespace fp8::gemm

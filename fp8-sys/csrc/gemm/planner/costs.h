// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.763;

  // Cycles that a slab loses in each block of K.
  double sparse_slab_cycles = 56.8, promoted_cycles = 52.6, pipelined_cycles = 8;
  // More of them to apply scales there, and those to decode a slab of weights.
  double block_scale_cycles = 121, group_scale_cycles = 160, decode_cycles = 346;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 43.2, metadata_cycles = 18.7;
  // The share of its instructions' time that a lone group cannot overlap with that.
  double solo_share = 0.871;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 75, lone_sm_gain = 0.101;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1470;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 2.22;

  // Cycles that the tensor cores wait for an epilogue: for each column of each slab, and in any
  // case.
  double epilogue_cycles = 7.39, tile_cycles = 376;
  // The least time for a tile, which is that of fetching its scales.
  double facts_cycles = 829;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 6570, paired_relaunch_cycles = 2010;
  // Slowdowns. Slim blocks may land two to an SM, which is worse if they stay for several tiles.
  double crowding = 0.111, long_crowding = 0.366;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.5, rereads = 1;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 1.16, repeat_growth = 1.31;
  // The weight of a written byte.
  double writes = 0.404;
  // Memory runs slower with fewer loads in flight: for slim blocks, and by the share of idle SMs.
  double memory_efficiency = 1.02, slim_memory = 0.109, idle_memory = 0.506;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 23900, cold_reads = 0.832, hot_reads = 0.0835;
  // The power limit, as a cost on each cycle of tensor-core work and each row read, on whichever
  // SM.
  double power = 0.34, row_power = 2.81, col_power = 0.382;

  // The last epilogue, which nothing hides, for each column of each of a group's slabs.
  double last_epilogue_cycles = 14.2;
  double split_cycles = 137, part_cycles = 57.2, split_cycles_per_byte = 0.0574;
  // Microseconds for any launch, and more behind multicast.
  double launch_microseconds = 1.15, multicast_microseconds = 0.7;
  // More again if the next kernel finds no room: behind whole blocks, and behind slim pairs.
  double no_room_microseconds = 0.358, paired_microseconds = 0.612;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.171, trailing_microseconds = 0.649, trailing_multicast = 0.35;

  // How nearly the slowest resource alone decides the time of a step, and of a launch.
  double step_sharpness = 5.57, launch_sharpness = 4.7;
};

}  // namespace fp8::gemm

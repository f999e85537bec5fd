// The constants of the cost model, as `bench/calibrate` fits them on an H100 and an H200.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.782;

  // Cycles that a slab loses in each block of K.
  double sparse_slab_cycles = 67.4, promoted_cycles = 28, promoted_pair_cycles = 10,
         pipelined_cycles = 5.83;
  // More of them to apply scales there, and those to decode a slab of weights.
  double block_scale_cycles = 135, group_scale_cycles = 186, decode_cycles = 351;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 50.5, metadata_cycles = 16.1;
  // The share of its instructions' time that a lone group cannot overlap with that.
  double solo_share = 0.769;
  // What one SM can take in, and how much more while its neighbour idles.
  double sm_bytes_per_cycle = 76, lone_sm_gain = 0.0607;
  // Cycles from a stage's release until it is full again.
  double refill_cycles = 1480;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 2.04;

  // Cycles that the tensor cores wait for an epilogue: for each column of each slab, and in any
  // case.
  double epilogue_cycles = 7.27, tile_cycles = 383;
  // The least time for a tile, which is that of fetching its scales.
  double facts_cycles = 833;
  // Cycles to replace a finished block by a new one, and the same beside another that runs on.
  double relaunch_cycles = 7160, paired_relaunch_cycles = 2170;
  // Slowdowns. Slim blocks may land two to an SM, which is worse if they stay for several tiles.
  double crowding = 0.148, long_crowding = 0.346;

  // The share of L2 that a band of A can keep, and the weight of a byte of it that is read again.
  double l2_share = 0.352, rereads = 1.43;
  // Extra traffic when clusters ask for the same weights at once, and how it grows with their
  // number.
  double repeated_reads = 0.685, repeat_growth = 0.614;
  // The weight of a written byte.
  double writes = 0.245;
  // Memory runs slower with fewer loads in flight: for slim blocks, and by the share of idle SMs.
  double memory_efficiency = 1.03, slim_memory = 0.0953, idle_memory = 0.358;
  // What L2 delivers, the weight of a byte of B, and the share of A's time that delays B's.
  double l2_bytes_per_cycle = 23400, cold_reads = 3.07, hot_reads = 0.0426;
  // The power limit, as a cost on each cycle of tensor-core work and each row read, on whichever
  // SM.
  double power = 0.583, row_power = 0.756, col_power = 1.15;

  // The last epilogue, which nothing hides, for each column of each of a group's slabs.
  double last_epilogue_cycles = 12.5;
  double split_cycles = 97.3, part_cycles = 28.5, split_cycles_per_byte = 0.0688;
  // Microseconds for any launch, and more behind multicast.
  double launch_microseconds = 1.18, multicast_microseconds = 0.79;
  // More again if the next kernel finds no room: behind whole blocks, and behind slim pairs.
  double no_room_microseconds = 0.356, paired_microseconds = 0.457;
  // How far late blocks trail early ones: as a share of a wave, at most, and relatively in
  // clusters.
  double trailing_share = 0.224, trailing_microseconds = 0.894, trailing_multicast = 0.36;

  // How nearly the slowest resource alone decides the time of a step, and of a launch.
  double step_sharpness = 5.02, launch_sharpness = 4.32;
};

}  // namespace fp8::gemm

// The constants of the cost model, as `cargo xtask calibrate` fits them.
//
// The fit rewards ranking the fastest plan first, so a constant also absorbs what its term leaves
// out: do not read it as a fact about the hardware.
#pragma once

namespace fp8::gemm {

struct Costs {
  // The share of the peak clock that the model's cycles run at.
  double clock_share = 0.829;

  // Cycles that a slab loses in each block of K.
  double sparse_slab_cycles = 81.9, promoted_cycles = 45.3, pipelined_cycles = 7.82;
  // More of them to apply scales in each block of K, and to decode a slab of weights.
  double block_scale_cycles = 20, group_scale_cycles = 40, decode_cycles = 220;
  // Cycles for the warps to issue one block of K, and more to fetch a sparse one's metadata.
  double issue_cycles = 70.8, metadata_cycles = 74.9;
  // The share of its instructions' time that a lone group cannot overlap with that.
  double solo_share = 0.327;
  // What one SM can take in.
  double sm_bytes_per_cycle = 73.8;
  // Cycles from a stage's release until it is full again, and more each time a multicast doubles.
  double refill_cycles = 1630, multicast_refill_cycles = 158;
  // Cycles that the tensor cores wait for an epilogue, for each column of each slab.
  double epilogue_cycles = 6.55;
  // The least time for a tile: that of fetching its scales.
  double facts_cycles = 900;
  // Cycles to replace a finished block by a new one.
  double relaunch_cycles = 6950;
  // Slowdowns. Slim blocks may land two to an SM, which is worse if they stay for several tiles.
  double crowding = 0.108, long_crowding = 0.475;
  // TMA is slow to fill a row that lies beyond a matrix's edge.
  double edge_row_cycles = 3.61;

  // The share of L2 that a band of A can keep.
  double l2_share = 0.556;
  // Extra traffic when clusters ask for the same weights at once, and the weight of a written byte.
  double repeated_reads = 1.18, writes = 0.569;
  // Memory runs slower with fewer loads in flight: for slim blocks, and by the share of idle SMs.
  double memory_efficiency = 1.06, slim_memory = 0.064, idle_memory = 0.245;
  // What L2 delivers, and the weight of a byte of B, which is colder than A.
  double l2_bytes_per_cycle = 8570, cold_reads = 1.21;
  // The power limit, as a cost on each cycle of tensor-core work and each row read, on whichever
  // SM.
  double power = 0.346, row_power = 0.0992;

  // The last epilogue, which nothing hides, for each column of each of a group's slabs.
  double last_epilogue_cycles = 8.55;
  double split_cycles = 1500, split_cycles_per_byte = 0.051;
  // Microseconds that the next kernel starts later if it finds no room, or behind multicast.
  double no_room_microseconds = 0.747, multicast_microseconds = 0.737;

  // How nearly the slowest resource alone decides the time of a step, and of a launch.
  double step_sharpness = 5.15, launch_sharpness = 3.55;
};

}  // namespace fp8::gemm

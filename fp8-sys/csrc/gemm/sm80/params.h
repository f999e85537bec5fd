// What a launch tells the GEMM kernel.
#pragma once

#include "gemm/sm80/shape.h"

namespace fp8::gemm::sm80 {

// A or B. A sparse B has its panels at `data`, and its `pitch` leads to the next row of panels.
struct Source : Operand {
  const uint8_t* data;
  int64_t pitch, batch_pitch;  // In bytes.
  fp8_dtype format;
};

// How a problem is divided among thread blocks, and among the teams of a block.
struct Tiling {
  // The tiles along each side of one GEMM. For groups of rows, `m_tiles` is the planner's guess.
  int m_tiles, n_tiles;
  // Tiles are rasterized in bands of this many along M, so that a wave reuses L2.
  int band;
  // The blocks in the grid. If they loop, each takes every `blocks`-th tile, and otherwise one.
  int blocks;
  bool loops;
  // There is one GEMM, with one tile along M.
  bool is_one_row;
  // This many teams take turns along K. A gated GEMM has as many again, for the up projection.
  int splits, teams;
  // Each team has a pipeline of its own.
  int stages, stage_bytes;
  int shared_bytes;
};

// What a block needs for its first loads comes first, in as few lines of the cache as can be.
struct Params {
  Source a, b;
  // The columns of the output, and of the operands.
  int n, k;
  Tiling tiling;
  Batch batch;
  bool block_scaled;
  // Every row of the output starts at a multiple of four elements.
  bool vector_stores;
  // The commonest epilogue: such rows of f16 or bf16, and no option but a bias.
  bool plain_output;
  Output out;
  Gate gate;
};

}  // namespace fp8::gemm::sm80

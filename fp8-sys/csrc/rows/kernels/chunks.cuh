// The grid-stride loop over a matrix's chunks. Adjacent threads take adjacent chunks.
#pragma once

#include "common/pdl.cuh"
#include "rows/kernels.h"

namespace fp8::rows {

// A chunk's row, and its index among the chunks of that row.
struct Coord {
  int64_t row, chunk;
};

FP8_DEVICE Coord coord_of(int64_t index, const Partition& chunks) {
  const int64_t row = index / chunks.per_row;
  return {row, index - row * chunks.per_row};
}

// Calls `store(coord, load(coord))` for every chunk. Each iteration issues all its loads first.
template <class Load, class Store>
FP8_DEVICE void move_chunks(const Partition& chunks, Load load, Store store) {
  constexpr int64_t kPerBlock = kThreads * kLoadsInFlight;
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < chunks.count;
       first += gridDim.x * kPerBlock) {
    Coord coords[kLoadsInFlight];
    decltype(load(Coord{})) loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Past the end, a thread loads the last chunk again, which avoids a branch.
      coords[i] = coord_of(min(first + i * kThreads, chunks.count - 1), chunks);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = load(coords[i]);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < chunks.count) store(coords[i], loaded[i]);
    }
  }
}

}  // namespace fp8::rows

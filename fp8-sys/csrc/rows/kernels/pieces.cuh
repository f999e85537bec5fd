// How threads share out the pieces of a matrix.
#pragma once

#include "common/pdl.cuh"
#include "rows/kernels.h"

namespace fp8::rows {

// A piece's row, and its position among the pieces of that row.
struct Place {
  int64_t row, piece;
};

FP8_DEVICE Place place_of(int64_t index, const Pieces& pieces) {
  const int64_t row = index / pieces.per_row;
  return {row, index - row * pieces.per_row};
}

// Calls `store(place, load(place))` for every piece. A thread's loads all precede its stores.
template <class Load, class Store>
FP8_DEVICE void move_pieces(const Pieces& pieces, Load load, Store store) {
  constexpr int64_t kPerBlock = kThreads * kLoadsInFlight;
  wait_for_previous_kernel();
  release_next_kernel();
  for (int64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < pieces.count;
       first += gridDim.x * kPerBlock) {
    Place places[kLoadsInFlight];
    decltype(load(Place{})) loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Past the end, a thread loads the last piece again, which spares it a branch.
      places[i] = place_of(min(first + i * kThreads, pieces.count - 1), pieces);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = load(places[i]);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < pieces.count) store(places[i], loaded[i]);
    }
  }
}

}  // namespace fp8::rows

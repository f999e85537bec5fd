// Which two values of a group of four are kept.
#pragma once

#include "sparse/launcher.h"

namespace fp8::sparse {

// Two positions in a group, from 0 to 3, with `low` < `high`.
struct Pair {
  uint32_t low, high;

  // As the four bits of sparse MMA metadata.
  FP8_DEVICE uint32_t nibble() const { return low | high << 2; }
  FP8_DEVICE static Pair from_nibble(uint32_t nibble) { return {nibble & 3, nibble >> 2}; }

  // As a mask with one bit for each position.
  FP8_DEVICE uint32_t mask() const { return 1u << low | 1u << high; }
  FP8_DEVICE static Pair from_mask(uint32_t mask) {
    return {uint32_t(__ffs(mask) - 1), uint32_t(31 - __clz(mask))};
  }
};

// The positions of the two highest of rank(0) to rank(3). A tie goes to the lower position.
//
// Each sort key has the position in its two low bits, so `Key` needs two bits more than a rank.
template <class Key, class Rank>
FP8_DEVICE Pair top_two(Rank rank) {
  const auto key = [&](int position) { return Key(rank(position)) << 2 | Key(3 - position); };
  const Key a = key(0), b = key(1), c = key(2), d = key(3);
  const Key left = max(a, b), right = max(c, d);
  const uint32_t first = ~max(left, right) & 3;
  const uint32_t second = ~max(min(left, right), max(min(a, b), min(c, d))) & 3;
  return {min(first, second), max(first, second)};
}

}  // namespace fp8::sparse

// A tile of the input in the registers of a block, and the way out for its transpose.
#pragma once

#include "quantize/kernels/producers.cuh"

namespace fp8::quantize {

// The threads form a square. Each has one chunk in each of `kRows` rows that follow one another.
constexpr int kTileSide = kChunksPerGroup;
static_assert(kTileSide * kTileSide == kTileThreads);

FP8_DEVICE int thread_across() { return threadIdx.x % kTileSide; }
FP8_DEVICE int thread_down() { return threadIdx.x / kTileSide; }

template <class Access, int kRows>
class Tile {
 public:
  FP8_DEVICE Tile(const Source& source, int64_t top, int64_t left, bool is_early)
      : source_(source),
        row_(top + thread_down() * kRows),
        col_(left + thread_across() * kChunk),
        rows_inside_(min(source.in.rows - row_, int64_t{kRows})),
        cols_inside_(min(source.in.cols - col_, int64_t{kChunk})) {
    if constexpr (!Access::kRagged) {
      if (is_early) {
        FP8_UNROLL for (int r = 0; r < kRows; ++r)
            prefetch_inputs<Access>(source, FP8_PRODUCER_NONE, place(r));
      }
    }
    wait_then_release();
    fetch_inputs<1, 0>(inputs_, source, FP8_PRODUCER_NONE, [&](int r) { return place(r); });
    if constexpr (!Access::kRagged)
      prefetch_ahead<1, 0, Access, kRows>(source, FP8_PRODUCER_NONE, place(0));
  }

  FP8_DEVICE Place place(int r) const {
    return place_at<Access>(row_ + r, col_, r < rows_inside_ ? cols_inside_ : 0);
  }

  // Unpacks afresh on each call. Values kept in f32 would halve the blocks that fit on an SM, so
  // the empty statement hides from the compiler that the bits are the same.
  FP8_DEVICE Chunk chunk(int r) {
    if constexpr (!Access::kRagged) {
      FP8_UNROLL for (uint32_t& word : inputs_[r].first.words) asm volatile("" : "+r"(word));
    }
    return unpack_first(inputs_[r], source_, place(r));
  }

 private:
  const Source& source_;
  int64_t row_, col_;
  int rows_inside_, cols_inside_;
  Inputs<Access> inputs_[kRows];
};

// Gathers byte `j` of four words.
FP8_DEVICE uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int j) {
  const uint32_t interleave = j < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, interleave), __byte_perm(c, d, interleave),
                     j % 2 ? 0x7632 : 0x5410);
}

// Transposes a tile's codes through shared memory, so that half a warp writes 128 bytes in a row.
template <int kRows>
FP8_DEVICE void store_transposed(const Codes (&codes)[kRows], const fp8_matrix& out, int64_t top,
                                 int64_t left) {
  // Chunk k of line c is kept at k ^ (c / 8), which spreads writes and reads over all the banks.
  __shared__ Codes lines[kGroup][kTileSide];
  const int across = thread_across(), down = thread_down();

  FP8_UNROLL for (int j = 0; j < kChunk; ++j) {
    const auto word = [&](int r) { return j < 4 ? codes[r % kRows].x : codes[r % kRows].y; };
    const Codes column{gather_bytes(word(0), word(1), word(2), word(3), j % 4),
                       gather_bytes(word(4), word(5), word(6), word(7), j % 4)};
    Codes* slot = &lines[across * kChunk + j][(down * kRows / kChunk) ^ across];
    if constexpr (kRows == kChunk) {
      *slot = column;
    } else {
      static_assert(kRows == sizeof(uint16_t));
      reinterpret_cast<uint16_t*>(slot)[down % (kChunk / kRows)] = column.x;
    }
  }
  __syncthreads();

  constexpr int kChunksPerLine = kTileSide * kRows / kChunk;
  constexpr int kLinesAtOnce = kTileThreads / kChunksPerLine;
  const int k = threadIdx.x % kChunksPerLine, first = threadIdx.x / kChunksPerLine;
  const auto codes_of = [&](int line) { return lines[line][k ^ (line / kChunk)]; };
  const Place place =
      place_at<General>(left + first, top + k * kChunk, out.cols - top - k * kChunk);
  uint8_t* start = address_of<uint8_t>(out, place);
  if (place.count == kChunk && left + kGroup <= out.rows && is_aligned(start, sizeof(Codes)) &&
      out.stride % kChunk == 0) {
    FP8_UNROLL for (int i = 0; i < kRows; ++i) {
      *reinterpret_cast<Codes*>(start + i * kLinesAtOnce * out.stride) =
          codes_of(first + i * kLinesAtOnce);
    }
    return;
  }
  _Pragma("unroll 1") for (int line = first; line < kGroup && left + line < out.rows;
                           line += kLinesAtOnce) {
    General::store_codes(out, {left + line, place.col, place.count}, codes_of(line));
  }
}

}  // namespace fp8::quantize

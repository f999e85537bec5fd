// A tile of the input in the registers of a block, and the way out for its transpose.
#pragma once

#include "quantize/kernels/producers.cuh"

namespace fp8::quantize {

// The threads form a square. Each has one chunk in each of `kRows` rows that follow one another.
constexpr int kTileSide = kChunksPerGroup;
static_assert(kTileSide * kTileSide == kTileThreads);

FP8_DEVICE int thread_across() { return threadIdx.x % kTileSide; }
FP8_DEVICE int thread_down() { return threadIdx.x / kTileSide; }

// The first row and column of a tile.
struct Corner {
  int64_t top, left;
};

template <class Access, int kRows>
class Tile {
 public:
  FP8_DEVICE Tile(const Source& source, Corner corner)
      : source_(source),
        row_(corner.top + thread_down() * kRows),
        col_(corner.left + thread_across() * kChunk),
        cols_inside_(min(source.in.cols - col_, int64_t{kChunk})),
        rows_inside_(cols_inside_ > 0 ? min(source.in.rows - row_, int64_t{kRows}) : 0) {
    // Otherwise the compiler compares all 64 bits for each row.
    asm("" : "+r"(rows_inside_));
  }

  FP8_DEVICE void prefetch() const {
    if constexpr (!Access::kRagged) {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        prefetch_inputs<Access>(source_, FP8_PRODUCER_NONE, place(r));
      }
    }
  }

  FP8_DEVICE void fetch() {
    fetch_inputs<true>(inputs_, source_, FP8_PRODUCER_NONE, [&](int r) { return place(r); });
  }

  FP8_DEVICE Place place(int r) const {
    return {row_ + r, col_, r >= rows_inside_ ? 0 : Access::kRagged ? cols_inside_ : kChunk};
  }

  // Unpacks afresh on each call. Values kept in f32 would halve the blocks that fit on an SM, so
  // the empty statement hides from the compiler that the bits are the same.
  FP8_DEVICE Chunk chunk(int r) {
    if constexpr (!Access::kRagged) {
      FP8_UNROLL for (uint32_t& word : inputs_[r].first.words) asm volatile("" : "+r"(word));
    }
    return unpack_first(inputs_[r], source_, place(r));
  }

  FP8_DEVICE float row_amax(int r) {
    if constexpr (kHasHalves) {
      const uint32_t (&words)[4] = inputs_[r].first.words;
      const auto join = join_halves<Access::kElement>;
      const float2 pair =
          unpack_halves(join(join(words[0], words[1]), join(words[2], words[3])), Access::kElement);
      return join_amax(fabsf(pair.x), pair.y);
    } else {
      return chunk_amax(chunk(r));
    }
  }

  // The amax of each column, with any sign, over the thread's rows.
  FP8_DEVICE Chunk column_amaxes() {
    if constexpr (kHasHalves) {
      typename Access::Raw raw = inputs_[0].first;
      FP8_UNROLL for (int r = 1; r < kRows; ++r) {
        FP8_UNROLL for (int i = 0; i < Access::kWords; ++i) {
          raw.words[i] = join_halves<Access::kElement>(raw.words[i], inputs_[r].first.words[i]);
        }
      }
      return Access::unpack(raw, source_.in);
    } else {
      Chunk amaxes{};
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        const Chunk values = chunk(r);
        FP8_UNROLL for (int i = 0; i < kChunk; ++i) amaxes[i] = join_amax(amaxes[i], values[i]);
      }
      return amaxes;
    }
  }

 private:
  // These are compared two at a time, without being unpacked.
  static constexpr bool kHasHalves = std::is_same_v<Access, Vector<FP8_DTYPE_F16>> ||
                                     std::is_same_v<Access, Vector<FP8_DTYPE_BF16>>;

  const Source& source_;
  int64_t row_, col_;
  int cols_inside_, rows_inside_;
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
FP8_DEVICE void store_transposed(const Codes (&codes)[kRows], const fp8_matrix& out,
                                 Corner corner) {
  const int64_t top = corner.top, left = corner.left;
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

// A tile of the input in a thread block's registers, and the store of its transposed codes.
#pragma once

#include "quantize/kernels/fused_ops.cuh"

namespace fp8::quantize {

// The threads form a 16 × 16 grid. Each has one chunk in each of `kRows` consecutive rows.
constexpr int kThreadSide = kChunksPer128;
static_assert(kThreadSide * kThreadSide == kTileThreads);

constexpr int kTallRows = kTileSize / kThreadSide, kShortRows = kShortTileRows / kThreadSide;

FP8_DEVICE int thread_col() { return threadIdx.x % kThreadSide; }
FP8_DEVICE int thread_row() { return threadIdx.x / kThreadSide; }

// The first row and column of a tile.
struct Corner {
  int64_t top, left;
};

template <class Access, int kRows>
class Tile {
 public:
  FP8_DEVICE Tile(const Source& source, Corner corner) : Tile(source, corner, source.in.rows) {}

  // Rows from `bottom` on read as zeros.
  FP8_DEVICE Tile(const Source& source, Corner corner, int64_t bottom)
      : source_(source),
        row_(corner.top + thread_row() * kRows),
        col_(corner.left + thread_col() * kChunk),
        cols_inside_(min(source.in.cols - col_, int64_t{kChunk})),
        rows_inside_(cols_inside_ > 0 ? min(bottom - row_, int64_t{kRows}) : 0) {
    // Keeps the count in 32 bits. Otherwise the compiler makes a 64-bit comparison for each row.
    asm("" : "+r"(rows_inside_));
  }

  FP8_DEVICE void prefetch() const {
    if constexpr (!Access::kRagged) {
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        prefetch_inputs<Access>(source_, FP8_PRODUCER_NONE, coord(r));
      }
    }
  }

  FP8_DEVICE void fetch(bool gathers = false) {
    fetch_inputs<true>(inputs_, source_, gathers ? FP8_PRODUCER_GATHER : FP8_PRODUCER_NONE,
                       [&](int r) { return coord(r); });
  }

  FP8_DEVICE Coord coord(int r) const {
    return {row_ + r, col_, r >= rows_inside_ ? 0 : Access::kRagged ? cols_inside_ : kChunk};
  }

  // Unpacks again on each call, since values kept in f32 would halve the occupancy. The empty asm
  // stops the compiler from reusing the previous call's result.
  FP8_DEVICE Chunk chunk(int r) {
    if constexpr (!Access::kRagged) {
      FP8_UNROLL for (uint32_t& word : inputs_[r].first.words) asm volatile("" : "+r"(word));
    }
    return unpack_first(inputs_[r], source_, coord(r));
  }

  FP8_DEVICE float row_amax(int r) {
    if constexpr (kHasHalves) {
      const uint32_t (&words)[4] = inputs_[r].first.words;
      const auto join = abs_max_x2<Access::kElement>;
      const float2 pair =
          unpack_halves(join(join(words[0], words[1]), join(words[2], words[3])), Access::kElement);
      return abs_max(fabsf(pair.x), pair.y);
    } else {
      return chunk_amax(chunk(r));
    }
  }

  // The amax of each column over the thread's rows, with an arbitrary sign.
  FP8_DEVICE Chunk column_amaxes() {
    if constexpr (kHasHalves) {
      typename Access::Raw raw = inputs_[0].first;
      FP8_UNROLL for (int r = 1; r < kRows; ++r) {
        FP8_UNROLL for (int i = 0; i < Access::kWords; ++i) {
          raw.words[i] = abs_max_x2<Access::kElement>(raw.words[i], inputs_[r].first.words[i]);
        }
      }
      return Access::unpack(raw, source_.in);
    } else {
      Chunk amaxes{};
      FP8_UNROLL for (int r = 0; r < kRows; ++r) {
        const Chunk values = chunk(r);
        FP8_UNROLL for (int i = 0; i < kChunk; ++i) amaxes[i] = abs_max(amaxes[i], values[i]);
      }
      return amaxes;
    }
  }

 private:
  // f16 and bf16 are compared as packed pairs, without conversion to f32.
  static constexpr bool kHasHalves = std::is_same_v<Access, VectorAccess<FP8_DTYPE_F16>> ||
                                     std::is_same_v<Access, VectorAccess<FP8_DTYPE_BF16>>;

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

// Transposes a tile's codes through shared memory, so that the stores coalesce: of a full-height
// tile, each half-warp writes 128 contiguous bytes.
template <int kRows>
FP8_DEVICE void store_transposed(const Codes (&codes)[kRows], const fp8_matrix& out,
                                 Corner corner) {
  const int64_t top = corner.top, left = corner.left;
  // Swizzled against bank conflicts: chunk k of output row r is at staged[r][k ^ (r / 8)].
  __shared__ Codes staged[kTileSize][kThreadSide];
  const int across = thread_col(), down = thread_row();

  FP8_UNROLL for (int j = 0; j < kChunk; ++j) {
    const auto word = [&](int r) { return j < 4 ? codes[r % kRows].x : codes[r % kRows].y; };
    const Codes column{gather_bytes(word(0), word(1), word(2), word(3), j % 4),
                       gather_bytes(word(4), word(5), word(6), word(7), j % 4)};
    Codes* entry = &staged[across * kChunk + j][(down * kRows / kChunk) ^ across];
    if constexpr (kRows == kChunk) {
      *entry = column;
    } else {
      static_assert(kRows == sizeof(uint16_t));
      reinterpret_cast<uint16_t*>(entry)[down % (kChunk / kRows)] = column.x;
    }
  }
  __syncthreads();

  constexpr int kChunksPerRow = kThreadSide * kRows / kChunk;
  constexpr int kRowsPerStep = kTileThreads / kChunksPerRow;
  const int k = threadIdx.x % kChunksPerRow, first = threadIdx.x / kChunksPerRow;
  const auto codes_of = [&](int out_row) { return staged[out_row][k ^ (out_row / kChunk)]; };
  const Coord coord =
      make_coord<GeneralAccess>(left + first, top + k * kChunk, out.cols - top - k * kChunk);
  uint8_t* start = address_of<uint8_t>(out, coord);
  if (coord.count == kChunk && left + kTileSize <= out.rows && is_aligned(start, sizeof(Codes)) &&
      out.stride % kChunk == 0) {
    FP8_UNROLL for (int i = 0; i < kRows; ++i) {
      *reinterpret_cast<Codes*>(start + i * kRowsPerStep * out.stride) =
          codes_of(first + i * kRowsPerStep);
    }
    return;
  }
  _Pragma("unroll 1") for (int out_row = first; out_row < kTileSize && left + out_row < out.rows;
                           out_row += kRowsPerStep) {
    GeneralAccess::store_codes(out, {left + out_row, coord.col, coord.count}, codes_of(out_row));
  }
}

}  // namespace fp8::quantize

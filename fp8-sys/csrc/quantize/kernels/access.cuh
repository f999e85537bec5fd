// Two policies for moving chunks to and from global memory: VectorAccess for aligned vectors, and
// GeneralAccess for any dtype, alignment and width.
//
// A load has two steps, so that a thread can issue `fetch` for all its chunks before it stalls to
// `unpack` the first.
#pragma once

#include <type_traits>

#include "quantize/kernels.h"
#include "quantize/kernels/codes.cuh"
#include "quantize/kernels/memory.cuh"

namespace fp8::quantize {

// Where a chunk starts, and how many of its elements lie in the matrix. The rest read as zero.
struct Coord {
  int64_t row, col;
  int count;
};

template <class Element>
FP8_DEVICE Element* address_of(const fp8_matrix& matrix, Coord coord) {
  return static_cast<Element*>(matrix.data) + coord.row * matrix.stride + coord.col;
}

// For chunks that are aligned, and either full or wholly outside the matrix.
template <fp8_dtype kDtype>
struct VectorAccess {
  static constexpr fp8_dtype kElement = kDtype;
  static constexpr int kBytes = size_of(kDtype);
  static constexpr bool kRagged = false;
  using Element =
      std::conditional_t<kBytes == 4, float, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
  static constexpr int kWords = kBytes * kChunk / 4, kAlignment = kBytes == 1 ? 8 : 16;
  struct Raw {
    uint32_t words[kWords];
  };

  static FP8_DEVICE fp8_dtype dtype_of(const fp8_matrix&) { return kDtype; }

  static FP8_DEVICE Raw fetch(const fp8_matrix& matrix, Coord coord) {
    Raw raw{};
    load_if<kWords>(coord.count, address_of<Element>(matrix, coord), raw.words);
    return raw;
  }

  static FP8_DEVICE Chunk unpack(const Raw& raw, const fp8_matrix& matrix) {
    Chunk chunk;
    if constexpr (kBytes == 1) {
      with_decoder(matrix, [&](auto decode) { chunk = decode(raw); });
    } else if constexpr (kBytes == 4) {
      FP8_UNROLL for (int i = 0; i < kChunk; ++i) chunk[i] = __uint_as_float(raw.words[i]);
    } else {
      FP8_UNROLL for (int i = 0; i < kChunk / 2; ++i) {
        const float2 pair = unpack_halves(raw.words[i], kDtype);
        chunk[2 * i] = pair.x;
        chunk[2 * i + 1] = pair.y;
      }
    }
    return chunk;
  }

  // Calls visit(decode), where decode(raw) unpacks a chunk. This hoists the branch on the format.
  template <class Visit>
  static FP8_DEVICE void with_decoder(const fp8_matrix& matrix, Visit visit) {
    if constexpr (kBytes == 1) {
      with_format(matrix.dtype, [&](auto format) {
        using Format = decltype(format);
        visit([](const Raw& raw) {
          return decode_chunk<Format::value>({raw.words[0], raw.words[1]});
        });
      });
    } else {
      visit([&](const Raw& raw) { return unpack(raw, matrix); });
    }
  }

  // Rounds to f32, f16 or bf16.
  static FP8_DEVICE void store(const fp8_matrix& matrix, Coord coord, const Chunk& chunk) {
    Raw raw;
    FP8_UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kBytes == 4) {
        raw.words[i] = __float_as_uint(chunk[i]);
      } else {
        raw.words[i] = pack_halves(chunk[2 * i], chunk[2 * i + 1], kDtype);
      }
    }
    store_if<kWords>(coord.count, address_of<Element>(matrix, coord), raw.words);
  }

  // Calls visit(encode), where encode(chunk) casts to FP8. This hoists the branch on the format.
  template <class Visit>
  static FP8_DEVICE void with_encoder(const Target& target, Visit visit) {
    if (target.codes.dtype == FP8_DTYPE_E4M3) {
      visit([](const Chunk& chunk) { return encode_natively<FP8_DTYPE_E4M3>(chunk); });
    } else {
      visit([](const Chunk& chunk) { return encode_natively<FP8_DTYPE_E5M2>(chunk); });
    }
  }

  static FP8_DEVICE void store_codes(const fp8_matrix& matrix, Coord coord, Codes codes) {
    const uint32_t words[] = {codes.x, codes.y};
    store_if<2>(coord.count, address_of<uint8_t>(matrix, coord), words);
  }
};

// For any dtype, alignment, count and overflow mode. Full, aligned chunks still use vectors.
struct GeneralAccess {
  static constexpr bool kRagged = true;
  using Raw = Chunk;

  static FP8_DEVICE fp8_dtype dtype_of(const fp8_matrix& matrix) { return matrix.dtype; }

  template <fp8_dtype kDtype>
  static FP8_DEVICE auto fetch_raw(const fp8_matrix& matrix, Coord coord) {
    using Aligned = VectorAccess<kDtype>;
    const auto* elements = address_of<typename Aligned::Element>(matrix, coord);
    if (coord.count == kChunk && is_aligned(elements, Aligned::kAlignment)) {
      return Aligned::fetch(matrix, coord);
    }
    typename Aligned::Raw raw{};
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      uint32_t bits = 0;
      if constexpr (Aligned::kBytes == 4) {
        if (i < coord.count) bits = __float_as_uint(elements[i]);
      } else {
        if (i < coord.count) bits = elements[i];
      }
      raw.words[i * Aligned::kBytes / 4] |= bits << i * Aligned::kBytes % 4 * 8;
    }
    return raw;
  }

  template <fp8_dtype kDtype>
  static FP8_DEVICE Chunk load(const fp8_matrix& matrix, Coord coord) {
    return VectorAccess<kDtype>::unpack(fetch_raw<kDtype>(matrix, coord), matrix);
  }

  static __device__ __noinline__ Chunk fetch(fp8_matrix matrix, Coord coord) {
    if (matrix.dtype == FP8_DTYPE_BF16) return load<FP8_DTYPE_BF16>(matrix, coord);
    if (matrix.dtype == FP8_DTYPE_F16) return load<FP8_DTYPE_F16>(matrix, coord);
    if (matrix.dtype == FP8_DTYPE_F32) return load<FP8_DTYPE_F32>(matrix, coord);
    return load<kAnyFp8>(matrix, coord);
  }

  static FP8_DEVICE Chunk unpack(const Raw& raw, const fp8_matrix&) { return raw; }

  template <class Visit>
  static FP8_DEVICE void with_decoder(const fp8_matrix&, Visit visit) {
    visit([](const Raw& raw) { return raw; });
  }

  static FP8_DEVICE void store(const fp8_matrix& matrix, Coord coord, const Chunk& chunk) {
    const int64_t first = coord.row * matrix.stride + coord.col;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (i < coord.count) store_from_float(matrix.data, first + i, matrix.dtype, chunk[i]);
    }
  }

  static __device__ __noinline__ Codes encode(Chunk chunk, fp8_dtype format, bool saturates) {
    if (saturates && format == FP8_DTYPE_E4M3) return encode_natively<FP8_DTYPE_E4M3>(chunk);
    if (saturates && format == FP8_DTYPE_E5M2) return encode_natively<FP8_DTYPE_E5M2>(chunk);
    return encode_by_bits(chunk, format, saturates);
  }

  template <class Visit>
  static FP8_DEVICE void with_encoder(const Target& target, Visit visit) {
    visit([&](const Chunk& chunk) { return encode(chunk, target.codes.dtype, target.saturates); });
  }

  static FP8_DEVICE void store_codes(const fp8_matrix& matrix, Coord coord, Codes codes) {
    uint8_t* bytes = address_of<uint8_t>(matrix, coord);
    if (coord.count == kChunk && is_aligned(bytes, sizeof(Codes))) {
      *reinterpret_cast<Codes*>(bytes) = codes;
      return;
    }
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (i < coord.count) bytes[i] = code_at(codes, i);
    }
  }
};

// The coordinates of a chunk that starts `remaining` elements before the end of its row.
template <class Access, class Count>
FP8_DEVICE Coord make_coord(int64_t row, int64_t col, Count remaining) {
  if (Access::kRagged && remaining > 0 && remaining < kChunk) return {row, col, int(remaining)};
  return {row, col, remaining > 0 ? kChunk : 0};
}

// Whether element i lies in the matrix, given that the chunk's first element does.
template <class Access>
FP8_DEVICE bool in_bounds(Coord coord, int i) {
  return !Access::kRagged || i < coord.count;
}

// Calls visit(access) with the policy for another matrix, whose dtype is f32, f16 or bf16.
template <class Access, class Visit>
FP8_DEVICE void with_high_precision_access(const fp8_matrix& matrix, Visit visit) {
  if constexpr (Access::kRagged) {
    visit(GeneralAccess{});
  } else if (matrix.dtype == FP8_DTYPE_F32) {
    visit(VectorAccess<FP8_DTYPE_F32>{});
  } else if (matrix.dtype == FP8_DTYPE_F16) {
    visit(VectorAccess<FP8_DTYPE_F16>{});
  } else {
    visit(VectorAccess<FP8_DTYPE_BF16>{});
  }
}

// The values in one thread's registers: one chunk from each of `kChunks` adjacent 1×128 blocks of a
// row. So a half-warp covers whole blocks, and the offsets between chunks are constants.
template <class AccessType, int kCount>
struct Fragment {
  using Access = AccessType;
  static constexpr int kChunks = kCount;

  FP8_DEVICE Fragment(int64_t row, int64_t col, int extent) : row(row), col(col), extent(extent) {}

  FP8_DEVICE Coord coord(int i) const {
    return make_coord<Access>(row, col + i * kScaleBlock, extent - i * kScaleBlock);
  }

  // Whether this lane of a half-warp has a 1×128 block of the matrix to write the scale of.
  FP8_DEVICE bool owns_block(int lane) const {
    // `extent` counts from the lane's own chunk in the first block.
    return lane < kChunks && lane * (kScaleBlock - kChunk) < extent;
  }

  // Calls visit(chunk, coord) for each chunk.
  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) visit(chunks[i], coord(i));
  }

  int64_t row, col;
  // The columns from `col` to the end of the segment.
  int extent;
  Chunk chunks[kChunks];
};

}  // namespace fp8::quantize

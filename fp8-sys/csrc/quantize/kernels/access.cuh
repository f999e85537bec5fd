// The two ways to move chunks through global memory: whole aligned vectors, or anything at all.
//
// Reading takes two steps, so that a thread can `fetch` all its chunks before it waits to `unpack`
// the first.
#pragma once

#include <type_traits>

#include "quantize/kernels.h"
#include "quantize/kernels/codes.cuh"
#include "quantize/kernels/memory.cuh"

namespace fp8::quantize {

// Where a chunk starts, and how many of its elements lie in the matrix. The rest read as zero.
struct Place {
  int64_t row, col;
  int count;
};

template <class Element>
FP8_DEVICE Element* address_of(const fp8_matrix& matrix, Place place) {
  return static_cast<Element*>(matrix.data) + place.row * matrix.stride + place.col;
}

// For chunks that are aligned, and either full or wholly outside the matrix.
template <fp8_dtype kDtype>
struct Vector {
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

  static FP8_DEVICE Raw fetch(const fp8_matrix& matrix, Place place) {
    Raw raw{};
    load_if<kWords>(place.count, address_of<Element>(matrix, place), raw.words);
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

  // Calls visit(decode), where decode(raw) unpacks with no further branch.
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
  static FP8_DEVICE void store(const fp8_matrix& matrix, Place place, const Chunk& chunk) {
    Raw raw;
    FP8_UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kBytes == 4) {
        raw.words[i] = __float_as_uint(chunk[i]);
      } else {
        raw.words[i] = pack_halves(chunk[2 * i], chunk[2 * i + 1], kDtype);
      }
    }
    store_if<kWords>(place.count, address_of<Element>(matrix, place), raw.words);
  }

  // Calls visit(encode), where encode(chunk) gives its codes with no further branch.
  template <class Visit>
  static FP8_DEVICE void with_encoder(const Target& target, Visit visit) {
    if (target.codes.dtype == FP8_DTYPE_E4M3) {
      visit([](const Chunk& chunk) { return encode_natively<FP8_DTYPE_E4M3>(chunk); });
    } else {
      visit([](const Chunk& chunk) { return encode_natively<FP8_DTYPE_E5M2>(chunk); });
    }
  }

  static FP8_DEVICE void store_codes(const fp8_matrix& matrix, Place place, Codes codes) {
    const uint32_t words[] = {codes.x, codes.y};
    store_if<2>(place.count, address_of<uint8_t>(matrix, place), words);
  }
};

// For any dtype, alignment, count and cast. It still uses vectors where it can.
struct General {
  static constexpr bool kRagged = true;
  using Raw = Chunk;

  static FP8_DEVICE fp8_dtype dtype_of(const fp8_matrix& matrix) { return matrix.dtype; }

  template <fp8_dtype kDtype>
  static FP8_DEVICE typename Vector<kDtype>::Raw gather(const fp8_matrix& matrix, Place place) {
    using Whole = Vector<kDtype>;
    const auto* elements = address_of<typename Whole::Element>(matrix, place);
    if (place.count == kChunk && is_aligned(elements, Whole::kAlignment)) {
      return Whole::fetch(matrix, place);
    }
    typename Whole::Raw raw{};
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      uint32_t bits = 0;
      if constexpr (Whole::kBytes == 4) {
        if (i < place.count) bits = __float_as_uint(elements[i]);
      } else {
        if (i < place.count) bits = elements[i];
      }
      raw.words[i * Whole::kBytes / 4] |= bits << i * Whole::kBytes % 4 * 8;
    }
    return raw;
  }

  template <fp8_dtype kDtype>
  static FP8_DEVICE Chunk load(const fp8_matrix& matrix, Place place) {
    return Vector<kDtype>::unpack(gather<kDtype>(matrix, place), matrix);
  }

  static __device__ __noinline__ Chunk fetch(fp8_matrix matrix, Place place) {
    if (matrix.dtype == FP8_DTYPE_BF16) return load<FP8_DTYPE_BF16>(matrix, place);
    if (matrix.dtype == FP8_DTYPE_F16) return load<FP8_DTYPE_F16>(matrix, place);
    if (matrix.dtype == FP8_DTYPE_F32) return load<FP8_DTYPE_F32>(matrix, place);
    return load<kAnyFp8>(matrix, place);
  }

  static FP8_DEVICE Chunk unpack(const Raw& raw, const fp8_matrix&) { return raw; }

  template <class Visit>
  static FP8_DEVICE void with_decoder(const fp8_matrix&, Visit visit) {
    visit([](const Raw& raw) { return raw; });
  }

  static FP8_DEVICE void store(const fp8_matrix& matrix, Place place, const Chunk& chunk) {
    const int64_t first = place.row * matrix.stride + place.col;
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (i < place.count) store_from_float(matrix.data, first + i, matrix.dtype, chunk[i]);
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

  static FP8_DEVICE void store_codes(const fp8_matrix& matrix, Place place, Codes codes) {
    uint8_t* bytes = address_of<uint8_t>(matrix, place);
    if (place.count == kChunk && is_aligned(bytes, sizeof(Codes))) {
      *reinterpret_cast<Codes*>(bytes) = codes;
      return;
    }
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (i < place.count) bytes[i] = code_at(codes, i);
    }
  }
};

// The place of a chunk that starts `remaining` elements before the end of its row.
template <class Access, class Count>
FP8_DEVICE Place place_at(int64_t row, int64_t col, Count remaining) {
  if (Access::kRagged && remaining > 0 && remaining < kChunk) return {row, col, int(remaining)};
  return {row, col, remaining > 0 ? kChunk : 0};
}

// Whether element i of a chunk that is not wholly outside the matrix lies inside it.
template <class Access>
FP8_DEVICE bool holds(Place place, int i) {
  return !Access::kRagged || i < place.count;
}

// Calls visit(access) with the way to reach another matrix of f32, f16 or bf16.
template <class Access, class Visit>
FP8_DEVICE void with_wide_access(const fp8_matrix& matrix, Visit visit) {
  if constexpr (Access::kRagged) {
    visit(General{});
  } else if (matrix.dtype == FP8_DTYPE_F32) {
    visit(Vector<FP8_DTYPE_F32>{});
  } else if (matrix.dtype == FP8_DTYPE_F16) {
    visit(Vector<FP8_DTYPE_F16>{});
  } else {
    visit(Vector<FP8_DTYPE_BF16>{});
  }
}

// The values that a thread has at one time: its chunk in each of `kChunks` neighbouring groups of
// a row. So half a warp covers whole groups, and the distances between addresses are constants.
template <class AccessType, int kCount>
struct Batch {
  using Access = AccessType;
  static constexpr int kChunks = kCount;

  FP8_DEVICE Batch(int64_t row, int64_t col, int reach) : row(row), col(col), reach(reach) {}

  FP8_DEVICE Place place(int i) const {
    return place_at<Access>(row, col + i * kGroup, reach - i * kGroup);
  }

  // Calls visit(chunk, place) for each.
  template <class Visit>
  FP8_DEVICE void for_each(Visit visit) {
    FP8_UNROLL for (int i = 0; i < kChunks; ++i) visit(chunks[i], place(i));
  }

  int64_t row, col;
  // The columns from `col` to the end of the segment.
  int reach;
  Chunk chunks[kChunks];
};

}  // namespace fp8::quantize

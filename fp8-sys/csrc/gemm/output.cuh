// The last step of a GEMM: adding to the output, tracking amax, rounding and storing.
#pragma once

#include "common/numbers.cuh"
#include "gemm/operands.h"

namespace fp8::gemm {

// One or four neighbouring elements, moved by one instruction.
template <class T, int Size>
struct alignas(sizeof(T) * Size) Vector {
  T values[Size];
};

// How a vector is stored in elements of `Bytes` bytes.
template <int Bytes, int Size>
struct Encoding;

template <int Size>
struct Encoding<4, Size> {
  using Stored = Vector<float, Size>;
  FP8_DEVICE static Stored encode(Stored vector, fp8_dtype, float) { return vector; }
  FP8_DEVICE static Stored decode(Stored vector, fp8_dtype) { return vector; }
};

template <>
struct Encoding<2, 1> {
  using Stored = uint16_t;
  FP8_DEVICE static Stored encode(Vector<float, 1> vector, fp8_dtype dtype, float) {
    return pack_halves(vector.values[0], 0, dtype);
  }
  FP8_DEVICE static Vector<float, 1> decode(Stored half, fp8_dtype dtype) {
    return {unpack_halves(half, dtype).x};
  }
};

template <>
struct Encoding<2, 4> {
  using Stored = uint2;
  FP8_DEVICE static Stored encode(Vector<float, 4> vector, fp8_dtype dtype, float) {
    const float* v = vector.values;
    return {pack_halves(v[0], v[1], dtype), pack_halves(v[2], v[3], dtype)};
  }
  FP8_DEVICE static Vector<float, 4> decode(Stored pairs, fp8_dtype dtype) {
    const float2 low = unpack_halves(pairs.x, dtype), high = unpack_halves(pairs.y, dtype);
    return {low.x, low.y, high.x, high.y};
  }
};

template <>
struct Encoding<1, 1> {
  using Stored = uint8_t;
  FP8_DEVICE static Stored encode(Vector<float, 1> vector, fp8_dtype format, float multiplier) {
    return pack_codes(vector.values[0] * multiplier, 0, format);
  }
};

template <>
struct Encoding<1, 4> {
  using Stored = ushort2;
  FP8_DEVICE static Stored encode(Vector<float, 4> vector, fp8_dtype format, float multiplier) {
    const float* v = vector.values;
    return {pack_codes(v[0] * multiplier, v[1] * multiplier, format),
            pack_codes(v[2] * multiplier, v[3] * multiplier, format)};
  }
};

// Writes one thread's results.
class OutputWriter {
 public:
  FP8_DEVICE explicit OutputWriter(const Output& out) : out_(out) {}

  // Vector b belongs at element `first + b * step`, if `inside(b)`. Both are multiples of Size.
  template <int Size, int Count, class Inside>
  FP8_DEVICE void write(Vector<float, Size> (&vectors)[Count], int64_t first, int64_t step,
                        Inside inside) {
    switch (size_of(out_.dtype)) {
      case 2:
        return write_as<2>(vectors, first, step, inside);
      case 4:
        return write_as<4>(vectors, first, step, inside);
      default:
        return write_as<1>(vectors, first, step, inside);
    }
  }

  // Called by a whole warp. A maximum of integers is the same in any order.
  FP8_DEVICE void report_amax() const {
    if (!out_.amax) return;
    const uint32_t amax = __reduce_max_sync(~0u, amax_);
    if (threadIdx.x % kWarpSize == 0) atomicMax(reinterpret_cast<uint32_t*>(out_.amax), amax);
  }

 private:
  template <int Bytes, int Size, int Count, class Inside>
  FP8_DEVICE void write_as(Vector<float, Size> (&vectors)[Count], int64_t first, int64_t step,
                           Inside inside) {
    using Code = Encoding<Bytes, Size>;
    const auto place = [&](int b) -> typename Code::Stored& {
      uint8_t* bytes = static_cast<uint8_t*>(out_.data) + (first + b * step) * Bytes;
      return *reinterpret_cast<typename Code::Stored*>(bytes);
    };
    const float multiplier = Bytes == 1 && out_.multiplier ? *out_.multiplier : 1.0f;
    if constexpr (Bytes > 1) {
      if (out_.add) {
        // All the loads start before any is used.
        typename Code::Stored old[Count] = {};
#pragma unroll
        for (int b = 0; b < Count; ++b) {
          if (inside(b)) old[b] = place(b);
        }
#pragma unroll
        for (int i = 0; i < Count * Size; ++i) {
          vectors[i / Size].values[i % Size] +=
              Code::decode(old[i / Size], out_.dtype).values[i % Size];
        }
      }
    }
#pragma unroll
    for (int b = 0; b < Count; ++b) {
      if (inside(b)) place(b) = Code::encode(vectors[b], out_.dtype, multiplier);
    }
    if (!out_.amax) return;
#pragma unroll
    for (int i = 0; i < Count * Size; ++i) {
      if (inside(i / Size)) amax_ = max(amax_, magnitude_bits(vectors[i / Size].values[i % Size]));
    }
  }

  const Output& out_;
  uint32_t amax_ = 0;
};

}  // namespace fp8::gemm

// The last step of a GEMM: adding to the output, tracking amax, rounding and storing.
#pragma once

#include "common/numbers.cuh"
#include "gemm/params.h"

namespace fp8::gemm {

// One or four neighbouring elements, moved by one instruction.
template <class T, int Size>
struct alignas(sizeof(T) * Size) Run {
  T values[Size];
};

// How a run is stored in elements of `Bytes` bytes.
template <int Bytes, int Size>
struct Encoding;

template <int Size>
struct Encoding<4, Size> {
  using Stored = Run<float, Size>;
  FP8_DEVICE static Stored encode(Stored run, fp8_dtype, float) { return run; }
  FP8_DEVICE static Stored decode(Stored run, fp8_dtype) { return run; }
};

template <>
struct Encoding<2, 1> {
  using Stored = uint16_t;
  FP8_DEVICE static Stored encode(Run<float, 1> run, fp8_dtype dtype, float) {
    return pack_halves(run.values[0], 0, dtype);
  }
  FP8_DEVICE static Run<float, 1> decode(Stored half, fp8_dtype dtype) {
    return {unpack_halves(half, dtype).x};
  }
};

template <>
struct Encoding<2, 4> {
  using Stored = uint2;
  FP8_DEVICE static Stored encode(Run<float, 4> run, fp8_dtype dtype, float) {
    const float* v = run.values;
    return {pack_halves(v[0], v[1], dtype), pack_halves(v[2], v[3], dtype)};
  }
  FP8_DEVICE static Run<float, 4> decode(Stored pairs, fp8_dtype dtype) {
    const float2 low = unpack_halves(pairs.x, dtype), high = unpack_halves(pairs.y, dtype);
    return {low.x, low.y, high.x, high.y};
  }
};

template <>
struct Encoding<1, 1> {
  using Stored = uint8_t;
  FP8_DEVICE static Stored encode(Run<float, 1> run, fp8_dtype format, float multiplier) {
    return pack_codes(run.values[0] * multiplier, 0, format);
  }
};

template <>
struct Encoding<1, 4> {
  using Stored = ushort2;
  FP8_DEVICE static Stored encode(Run<float, 4> run, fp8_dtype format, float multiplier) {
    const float* v = run.values;
    return {pack_codes(v[0] * multiplier, v[1] * multiplier, format),
            pack_codes(v[2] * multiplier, v[3] * multiplier, format)};
  }
};

// Writes one thread's results.
class Writer {
 public:
  FP8_DEVICE explicit Writer(const Output& out) : out_(out) {}

  // Run b belongs at element `first + b * step`, if `inside(b)`. Both are multiples of Size.
  template <int Size, int Count, class Inside>
  FP8_DEVICE void write(Run<float, Size> (&runs)[Count], int64_t first, int64_t step,
                        Inside inside) {
    switch (size_of(out_.dtype)) {
      case 2:
        return write_as<2>(runs, first, step, inside);
      case 4:
        return write_as<4>(runs, first, step, inside);
      default:
        return write_as<1>(runs, first, step, inside);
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
  FP8_DEVICE void write_as(Run<float, Size> (&runs)[Count], int64_t first, int64_t step,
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
          runs[i / Size].values[i % Size] +=
              Code::decode(old[i / Size], out_.dtype).values[i % Size];
        }
      }
    }
#pragma unroll
    for (int b = 0; b < Count; ++b) {
      if (inside(b)) place(b) = Code::encode(runs[b], out_.dtype, multiplier);
    }
    if (!out_.amax) return;
#pragma unroll
    for (int i = 0; i < Count * Size; ++i) {
      if (inside(i / Size)) amax_ = max(amax_, magnitude_bits(runs[i / Size].values[i % Size]));
    }
  }

  const Output& out_;
  uint32_t amax_ = 0;
};

}  // namespace fp8::gemm

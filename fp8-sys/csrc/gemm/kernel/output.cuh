// The last step of a GEMM, for a run of one or four neighbouring results in any output type.
#pragma once

#include "common/numbers.cuh"
#include "gemm/params.h"

namespace fp8::gemm {

template <class T, int Size>
struct alignas(sizeof(T) * Size) Run {
  T values[Size];
};

// What the output holds at a run, not yet converted, so that several loads can be in flight.
template <int Size>
struct OldRun {
  uint32_t words[Size];

  FP8_DEVICE void load(const Output& out, uint64_t index) {
    if (out.dtype == FP8_DTYPE_F32) {
      const auto run = static_cast<const Run<uint32_t, Size>*>(out.data)[index / Size];
#pragma unroll
      for (int i = 0; i < Size; ++i) words[i] = run.values[i];
    } else if constexpr (Size == 1) {
      words[0] = static_cast<const uint16_t*>(out.data)[index];
    } else {
      const uint2 pairs = static_cast<const uint2*>(out.data)[index / Size];
      words[0] = pairs.x;
      words[1] = pairs.y;
    }
  }

  FP8_DEVICE float value(const Output& out, int i) const {
    if (out.dtype == FP8_DTYPE_F32) return __uint_as_float(words[i]);
    const float2 pair = unpack_halves(words[i / 2], out.dtype);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

// Rounds and stores one thread's results, and tracks their amax.
class Writer {
 public:
  FP8_DEVICE explicit Writer(const Output& out)
      : out_(out), multiplier_(out.multiplier ? *out.multiplier : 1.0f) {}

  // `index` counts elements, and is a multiple of Size.
  template <int Size>
  FP8_DEVICE void write(int64_t index, const Run<float, Size>& run) {
    const float* v = run.values;
#pragma unroll
    for (int i = 0; i < Size; ++i) amax_ = max(amax_, magnitude_bits(v[i]));
    const auto halves = [&](int i) { return pack_halves(v[i], v[(i + 1) % Size], out_.dtype); };
    const auto codes = [&](int i) {
      return pack_codes(v[i] * multiplier_, v[(i + 1) % Size] * multiplier_, out_.dtype);
    };
    if (out_.dtype == FP8_DTYPE_F32) {
      put<Size>(index, run);
    } else if (out_.dtype == FP8_DTYPE_F16 || out_.dtype == FP8_DTYPE_BF16) {
      if constexpr (Size == 1) put<1>(index, uint16_t(halves(0)));
      if constexpr (Size == 4) put<4>(index, uint2{halves(0), halves(2)});
    } else {
      if constexpr (Size == 1) put<1>(index, uint8_t(codes(0)));
      if constexpr (Size == 4) put<4>(index, ushort2{codes(0), codes(2)});
    }
  }

  // Called by a whole warp. A maximum of integers is the same in any order.
  FP8_DEVICE void report_amax() const {
    if (!out_.amax) return;
    const uint32_t amax = __reduce_max_sync(~0u, amax_);
    if (threadIdx.x % kWarpSize == 0) atomicMax(reinterpret_cast<uint32_t*>(out_.amax), amax);
  }

 private:
  template <int Size, class Packed>
  FP8_DEVICE void put(uint64_t index, const Packed& packed) const {
    static_cast<Packed*>(out_.data)[index / Size] = packed;
  }

  const Output& out_;
  const float multiplier_;
  uint32_t amax_ = 0;
};

}  // namespace fp8::gemm

// Computes a scale block's multiplier and scale from its amax, or from what the caller gave.
#pragma once

#include <cfloat>

#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/reduce.cuh"

namespace fp8::quantize {

constexpr float kAmaxFloor = 1e-12f;

FP8_DEVICE float multiplier_for(float amax, const Rule& rule) {
  const float exact = __fdiv_rn(rule.largest, fmaxf(fminf(amax, rule.max_amax), kAmaxFloor));
  const float limited = fmaxf(fminf(exact * rule.headroom, rule.max_multiplier), FLT_MIN);
  const bool finite = magnitude_bits(amax) < kInfinityBits;
  return __uint_as_float(finite ? __float_as_uint(limited) & rule.kept_bits : 0x7FFFFFFF);
}

// The amax of partials first, first + step and so on below `end`, which lie `stride` apart.
template <class Index>
FP8_DEVICE float reduce_partials(const float* partials, int64_t stride, int first, int step,
                                 Index end) {
  float amax = 0;
  // Several loads at a time, so that they are in flight together.
  _Pragma("unroll 1") for (Index base = first; base < end; base += kChunk * step) {
    Chunk loaded{};
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (base + i * step < end) loaded[i] = partials[(base + i * step) * stride];
    }
    amax = abs_max(amax, chunk_amax(loaded));
  }
  return amax;
}

// The amax, multiplier or scale that the caller or an earlier pass gave for a scale block, or 1 if
// there is none. Every lane of a warp must call this.
FP8_DEVICE float read_given(const Target& target, int64_t index, bool is_wanted) {
  if (target.partials == 0) return 1;
  if (target.partials == 1) return load_or(1, is_wanted, target.given + index);
  return warp_amax(reduce_partials(target.given, 1, lane_id(), kWarpSize, target.partials));
}

// Returns the factor of a scale block's values: their multiplier, or their divisor under a given
// scale. `basis` is the block's amax, or else the given multiplier or scale. The one thread that
// `owns` the block also stores its scale and its amax.
FP8_DEVICE float finalize_scale(const Target& target, float basis, int64_t index, bool owns) {
  const float factor = target.uses_rule() ? multiplier_for(basis, target.rule) : basis;
  if (owns) {
    if (target.scales) target.scales[index] = target.divides() ? factor : __frcp_rn(factor);
    if (target.amaxes.data) store_from_float(target.amaxes.data, index, target.amaxes.dtype, basis);
  }
  return factor;
}

// Divides many values by one divisor, with one reciprocal. It has the steps of div.rn.f32 without
// that instruction's branch for each quotient, and rounds correctly throughout FP8's range.
class Divisor {
 public:
  // Dividend and divisor are scaled by a signed power of two that makes the divisor positive and of
  // moderate size, so that the remainder is exact for any quotient in FP8's range.
  explicit FP8_DEVICE Divisor(float divisor) {
    const float size = fabsf(divisor);
    shift_ = copysignf(size < 0x1p-60f ? 0x1p80f : size > 0x1p60f ? 0x1p-80f : 1.0f, divisor);
    divisor_ = __fmul_rn(divisor, shift_);
    reciprocal_ = __frcp_rn(divisor_);
  }

  FP8_DEVICE float divide(float value) const {
    const float dividend = __fmul_rn(value, shift_);
    const float estimate = __fmul_rn(dividend, reciprocal_);
    const float excess = fmaf(estimate, divisor_, -dividend);
    const float quotient = fmaf(-excess, reciprocal_, estimate);
    // An infinite operand makes the correction NaN, but then the estimate is already exact.
    return isnan(quotient) ? estimate : quotient;
  }

 private:
  float shift_, divisor_, reciprocal_;
};

}  // namespace fp8::quantize

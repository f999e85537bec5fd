// From a block's amax, or what the caller gave, to its scale and its scaled values.
#pragma once

#include <cfloat>

#include "quantize/kernels/memory.cuh"
#include "quantize/kernels/team.cuh"

namespace fp8::quantize {

constexpr float kAmaxFloor = 1e-12f;

FP8_DEVICE float multiplier_for(float amax, const Rule& rule) {
  const float exact = __fdiv_rn(rule.largest, fmaxf(fminf(amax, rule.max_amax), kAmaxFloor));
  const float limited = fmaxf(fminf(exact * rule.headroom, rule.max_multiplier), FLT_MIN);
  const bool finite = magnitude_bits(amax) < kInfinityBits;
  return __uint_as_float(finite ? __float_as_uint(limited) & rule.kept_bits : 0x7FFFFFFF);
}

// The amax of parts first, first + step and so on below `end`, which are `stride` apart in memory.
template <class Index>
FP8_DEVICE float amax_of_parts(const float* parts, int64_t stride, int first, int step, Index end) {
  float amax = 0;
  // Several loads at a time, so that they are in flight together.
  _Pragma("unroll 1") for (Index batch = first; batch < end; batch += kChunk * step) {
    Chunk some{};
    FP8_UNROLL for (int i = 0; i < kChunk; ++i) {
      if (batch + i * step < end) some[i] = parts[(batch + i * step) * stride];
    }
    amax = join_amax(amax, chunk_amax(some));
  }
  return amax;
}

// What the caller or an earlier pass gave for a block, or 1. Every lane of a warp must call this.
FP8_DEVICE float read_given(const Target& target, int64_t index, bool is_wanted) {
  if (target.parts == 0) return 1;
  if (target.parts == 1) return load_or(1, is_wanted, target.given + index);
  return warp_amax(amax_of_parts(target.given, 1, lane_id(), kWarpSize, target.parts));
}

// Turns a block's amax or given value into the factor of its values. The one thread that `owns`
// the block also writes its results.
FP8_DEVICE float settle_block(const Target& target, float basis, int64_t index, bool owns) {
  const float factor = target.uses_rule() ? multiplier_for(basis, target.rule) : basis;
  if (owns) {
    if (target.scales) target.scales[index] = target.divides() ? factor : __frcp_rn(factor);
    if (target.amaxes.data) store_from_float(target.amaxes.data, index, target.amaxes.dtype, basis);
  }
  return factor;
}

// Division that rounds correctly wherever an FP8 code could tell, and shares its reciprocal. It
// has the steps of the hardware's own sequence, without the branch for each quotient.
class Divisor {
 public:
  // Both sides move by a power of two that makes the divisor positive and of moderate size, so that
  // the remainder of a quotient in FP8's range is exact.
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
    // An infinity on either side spoils the correction, but then the estimate is exact.
    return isnan(quotient) ? estimate : quotient;
  }

 private:
  float shift_, divisor_, reciprocal_;
};

}  // namespace fp8::quantize

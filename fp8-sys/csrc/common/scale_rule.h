// How an amax becomes a multiplier.
#pragma once

#include <cfloat>

#include "common/basics.h"

namespace fp8 {

FP8_HOST_DEVICE constexpr float largest_of(fp8_dtype format) {
  return format == FP8_DTYPE_E4M3 ? 448.0f : format == FP8_DTYPE_E4M3FNUZ ? 240.0f : 57344.0f;
}

// An fp8_scale_rule with its defaults filled in, so that applying it takes no branch.
struct ScaleRule {
  float largest, max_amax, headroom, max_multiplier;
  uint32_t kept_bits;

  // Checks the argument `name`.
  static ScaleRule read(const char* name, const fp8_scale_rule& rule, fp8_dtype format);

#ifdef __CUDACC__
  FP8_DEVICE float multiplier_for(float amax) const {
    constexpr float kAmaxFloor = 1e-12f;
    const float exact = __fdiv_rn(largest, fmaxf(fminf(amax, max_amax), kAmaxFloor));
    const float limited = fmaxf(fminf(exact * headroom, max_multiplier), FLT_MIN);
    return __uint_as_float(isfinite(amax) ? __float_as_uint(limited) & kept_bits : 0x7FFFFFFF);
  }
#endif
};

}  // namespace fp8

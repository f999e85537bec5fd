#include "common/scale_rule.h"

#include <cmath>

#include "common/error.h"

namespace fp8 {
namespace {

constexpr int kMaxMargin = 64;
constexpr uint32_t kExponentBits = 0x7F800000;

float read_limit(const char* rule, const char* field, float limit) {
  require(limit == 0 || (limit >= FLT_MIN && limit <= FLT_MAX), "`", rule, ".", field, "` is ",
          limit, ", but it must be finite and at least ", FLT_MIN, ", or 0 for no limit");
  return limit == 0 ? FLT_MAX : limit;
}

}  // namespace

ScaleRule ScaleRule::read(const char* name, const fp8_scale_rule& rule, fp8_dtype format) {
  require(rule.margin >= 0 && rule.margin <= kMaxMargin, "`", name, ".margin` is ", rule.margin,
          ", but it must be from 0 to ", kMaxMargin);
  return {largest_of(format), read_limit(name, "max_amax", rule.max_amax),
          std::ldexp(1.0f, -rule.margin), read_limit(name, "max_multiplier", rule.max_multiplier),
          rule.power_of_two ? kExponentBits : UINT32_MAX};
}

}  // namespace fp8

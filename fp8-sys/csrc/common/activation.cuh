// The activations of gated layers.
#pragma once

#include "common/basics.h"

namespace fp8 {

// Each .ftz form is one instruction. The subnormals that it flushes would vanish in 1 + exp(-x).
FP8_DEVICE float sigmoid(float x) {
  constexpr float kLog2E = 1.44269504f;
  float exponential, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(x * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + exponential));
  return result;
}

FP8_DEVICE float silu(float x) { return x * sigmoid(x); }

FP8_DEVICE float activate(float x, fp8_activation activation) {
  constexpr float kSqrtHalf = 0.70710678f, kSqrt8OverPi = 1.59576912f;
  if (activation == FP8_ACTIVATION_SILU) return silu(x);
  if (activation == FP8_ACTIVATION_GELU) return 0.5f * x * (1 + erff(x * kSqrtHalf));
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  return x * sigmoid(x * fmaf(x * x, kSqrt8OverPi * 0.044715f, kSqrt8OverPi));
}

}  // namespace fp8

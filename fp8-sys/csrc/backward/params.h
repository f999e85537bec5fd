// The kernels that recompute a norm or an activation for a backward pass, and their parameters.
#pragma once

#include "quantize/kernels.h"

namespace fp8::backward {

// SiLU-multiply has three results: its own values, and the gradients of its two inputs.
constexpr int kMaxResults = 3;

struct Params {
  uint32_t tiles, tiles_across;
  fp8_matrix in, up, grad, weight;
  const float* inverse_rms = nullptr;
  // The first kernel fills each target's `given` with amaxes, and the second reads them. Only the
  // gradients have an untransposed target, so plain[0] is absent.
  quantize::Target plain[kMaxResults]{}, transposed[kMaxResults]{};
};

struct Kernels {
  quantize::Kernel<Params> find_amaxes, cast;
};

// For f16 or bf16.
Kernels kernels_for(fp8_producer producer, fp8_dtype dtype);

void load_kernels();

}  // namespace fp8::backward

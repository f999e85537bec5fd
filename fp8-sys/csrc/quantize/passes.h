// Breaks a checked request into passes over its input.
#pragma once

#include "quantize/launcher.h"

namespace fp8::quantize {

struct Job {
  Source source;
  // The codes of targets[1] are transposed.
  Target targets[2]{};
  // Optional: receives the amax of all the values.
  fp8_matrix amax{};
};

// Depends on no pointer or stride, and never decreases as the number of rows grows.
size_t workspace_bytes(const Job& job);

void run(Job job, void* workspace, cudaStream_t stream);

}  // namespace fp8::quantize

// Counters in global memory, from which the blocks of one launch claim their work.
//
// A kernel finds its counter at zero and leaves it so, which spares a memset and a workspace. So
// two launches that could run at the same time must never have the same one.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace fp8 {

constexpr uint32_t kCounters = 1 << 15, kNoCounter = 0;

// The index of the counter for a launch on `stream`. A stream's launches run in order, so they
// share one. A graph can run on any stream, so each captured launch keeps its own for good. Once
// all are taken this returns kNoCounter, and the kernel divides its work without one.
uint32_t assign_counter(cudaStream_t stream);

}  // namespace fp8

// The device's half of programmatic dependent launch. Both calls do nothing in a plain launch.
#pragma once

#include "common/basics.h"

namespace fp8 {

// Returns once the stream's previous kernel has ended and its writes are visible. No thread reads
// or writes global memory before this, though it may prefetch into L2, which is always coherent.
FP8_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start once every block has called this, from any thread, or has ended.
FP8_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fp8

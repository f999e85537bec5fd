// Kernels with the gated epilogue. Each half of their tile is one 1×128 block of the output wide.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_gated(KernelList& list) {
  Gated<Scales::kOuter>::add<Accumulation::kFast, Schedule::kCooperative, 128, 256>(list);
  Gated<Scales::kOuter>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 256>(list);
  Gated<Scales::k1D2D>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 256>(list);
}

}  // namespace fp8::gemm::sm90

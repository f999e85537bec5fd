// The few kernels that each pair of formats with an E5M2 side gets: one small and one large, in
// each mode.
#pragma once

#include "gemm/sm90/kernel/gemm.cuh"

namespace fp8::gemm::sm90 {

template <class Set>
void add_small_and_large(KernelList& list) {
  Set::template add<Accumulation::kFast, Schedule::kSolo, 64, 32>(list);
  Set::template add<Accumulation::kFast, Schedule::kCooperative, 128, 256>(list);
  Set::template add<Accumulation::kPipelined, Schedule::kSolo, 64, 32>(list);
  Set::template add<Accumulation::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

template <bool Sparse>
void add_e5m2_pairs(KernelList& list) {
  add_small_and_large<Kernels<Sparse, Scales::kOuter, FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>>(list);
  add_small_and_large<Kernels<Sparse, Scales::kOuter, FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>>(list);
  add_small_and_large<Kernels<Sparse, Scales::kOuter, FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>>(list);
}

}  // namespace fp8::gemm::sm90

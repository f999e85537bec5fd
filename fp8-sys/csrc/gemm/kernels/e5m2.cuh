// The few kernels that each pair of formats with an E5M2 side gets: one narrow and one wide, in
// each mode.
#pragma once

#include "gemm/kernel/gemm.cuh"

namespace fp8::gemm {

template <class Kernels>
void add_narrow_and_wide(KernelList& list) {
  Kernels::template add<Sums::kFast, Schedule::kSolo, 64, 32>(list);
  Kernels::template add<Sums::kFast, Schedule::kCooperative, 128, 256>(list);
  Kernels::template add<Sums::kPipelined, Schedule::kSolo, 64, 32>(list);
  Kernels::template add<Sums::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

template <bool Sparse>
void add_e5m2_pairs(KernelList& list) {
  add_narrow_and_wide<Family<Sparse, Scales::kOuter, FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>>(list);
  add_narrow_and_wide<Family<Sparse, Scales::kOuter, FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>>(list);
  add_narrow_and_wide<Family<Sparse, Scales::kOuter, FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>>(list);
}

}  // namespace fp8::gemm

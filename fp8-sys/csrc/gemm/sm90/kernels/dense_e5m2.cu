// Dense kernels with an E5M2 side.
#include "gemm/sm90/kernels/e5m2.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_e5m2(KernelList& list) {
  add_e5m2_pairs<false>(list);
  // The backward pass multiplies E5M2 by E4M3 with precise accumulation, so it gets more.
  using Straight = Dense<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>;
  using Swapped = Dense<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>;
  Straight::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 208>(list);
  Straight::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 128>(list);
  Swapped::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
}

}  // namespace fp8::gemm::sm90

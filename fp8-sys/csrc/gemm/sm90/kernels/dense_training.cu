// More large kernels for the backward pass, which multiplies E5M2 by E4M3 with precise
// accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_training(KernelList& list) {
  using Straight = Dense<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>;
  using Swapped = Dense<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>;
  Straight::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 208>(list);
  Straight::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 128>(list);
  Straight::add<Accumulation::kPipelined, Schedule::kCooperative, 256, 104>(list);
  Swapped::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
  Swapped::add<Accumulation::kPipelined, Schedule::kCooperative, 256, 104>(list);
}

}  // namespace fp8::gemm::sm90

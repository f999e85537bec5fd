// More large kernels for the backward pass, which multiplies E5M2 by E4M3 with promoted sums.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_dense_training(KernelList& list) {
  using Straight = Dense<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>;
  using Transposed = Dense<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>;
  Straight::add<Sums::kPromoted, Schedule::kCooperative, 128, 208>(list);
  Straight::add<Sums::kPromoted, Schedule::kCooperative, 256, 128>(list);
  Straight::add<Sums::kPipelined, Schedule::kCooperative, 256, 104>(list);
  Transposed::add<Sums::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
  Transposed::add<Sums::kPipelined, Schedule::kCooperative, 256, 104>(list);
}

}  // namespace fp8::gemm

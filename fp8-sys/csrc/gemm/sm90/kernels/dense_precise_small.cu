// E4M3 kernels with precise accumulation, for problems of about one wave.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_precise_small(KernelList& list) {
  Dense<>::add<Accumulation::kPipelined, Schedule::kSolo, 64, 8, 16, 32, 48, 64, 96>(list);
  Dense<>::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 16, 32, 64, 80, 96, 112, 120>(
      list);
}

}  // namespace fp8::gemm::sm90

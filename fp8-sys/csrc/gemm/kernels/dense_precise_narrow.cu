// E4M3 kernels with promoted sums, for problems of about one wave.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_dense_precise_narrow(KernelList& list) {
  Dense<>::add<Sums::kPipelined, Schedule::kSolo, 64, 8, 16, 32, 48, 64, 96>(list);
  Dense<>::add<Sums::kPipelined, Schedule::kCooperative, 128, 16, 32, 64, 80, 96, 112, 120>(list);
}

}  // namespace fp8::gemm

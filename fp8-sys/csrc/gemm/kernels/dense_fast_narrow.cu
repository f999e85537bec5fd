// E4M3 kernels with fast sums, for problems of about one wave.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_dense_fast_narrow(KernelList& list) {
  Dense<>::add<Sums::kFast, Schedule::kSolo, 64, 8, 16, 32, 48, 64, 96, 128>(list);
  Dense<>::add<Sums::kFast, Schedule::kCooperative, 128, 16, 32, 64, 80, 96, 104, 112, 120, 128>(
      list);
}

}  // namespace fp8::gemm

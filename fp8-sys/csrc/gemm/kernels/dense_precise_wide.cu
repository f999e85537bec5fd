// E4M3 kernels with promoted sums, for problems that keep the tensor cores busy.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_dense_precise_wide(KernelList& list) {
  Dense<>::add<Sums::kPipelined, Schedule::kCooperative, 128, 128, 144>(list);
  Dense<>::add<Sums::kPipelined, Schedule::kCooperative, 256, 80, 96, 104>(list);
  Dense<>::add<Sums::kPromoted, Schedule::kCooperative, 128, 160, 192, 208>(list);
  Dense<>::add<Sums::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
}

}  // namespace fp8::gemm

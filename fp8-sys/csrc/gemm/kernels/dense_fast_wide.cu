// E4M3 kernels with fast sums, for problems that keep the tensor cores busy.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_dense_fast_wide(KernelList& list) {
  Dense<>::add<Sums::kFast, Schedule::kCooperative, 128, 144, 160, 192, 208, 232, 256>(list);
  Dense<>::add<Sums::kFast, Schedule::kCooperative, 256, 112, 128>(list);
  Dense<>::add<Sums::kFast, Schedule::kPingPong, 128, 128, 160, 176, 192>(list);
}

}  // namespace fp8::gemm

// E4M3 kernels with fast accumulation, for problems that keep the tensor cores busy.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_fast_large(KernelList& list) {
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 128, 144, 160, 192, 208, 232, 256>(
      list);
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 256, 112, 128>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kPingPong, 128, 128, 160, 176>(list);
}

}  // namespace fp8::gemm::sm90

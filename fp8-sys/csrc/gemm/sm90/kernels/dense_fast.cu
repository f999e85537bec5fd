// E4M3 kernels with fast accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_fast(KernelList& list) {
  Dense<>::add<Accumulation::kFast, Schedule::kSolo, 64, 8, 16, 32, 48, 64, 80, 96>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 32, 64, 72, 80, 96, 104, 112,
               120, 128, 144, 160, 192, 208, 224, 256>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 256, 128>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kPingPong, 128, 128, 144, 160, 176>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kPingPong, 192, 80, 96>(list);
}

}  // namespace fp8::gemm::sm90

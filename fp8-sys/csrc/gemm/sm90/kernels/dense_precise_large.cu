// E4M3 kernels with precise accumulation, for problems that keep the tensor cores busy.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_precise_large(KernelList& list) {
  Dense<>::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 128, 144>(list);
  Dense<>::add<Accumulation::kPipelined, Schedule::kCooperative, 256, 80, 96, 104>(list);
  Dense<>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 160, 192, 208, 256>(list);
  Dense<>::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
  Dense<>::add<Accumulation::kPipelined, Schedule::kPingPong, 128, 96>(list);
}

}  // namespace fp8::gemm::sm90

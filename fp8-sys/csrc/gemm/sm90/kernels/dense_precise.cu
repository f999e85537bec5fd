// E4M3 kernels with precise accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_precise(KernelList& list) {
  Dense<>::add<Accumulation::kPipelined, Schedule::kSolo, 64, 8, 16, 32, 40, 48, 56, 64, 72, 80,
               96>(list);
  Dense<>::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 16, 32, 64, 72, 80, 96, 104,
               112, 120, 128, 136, 144>(list);
  Dense<>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 160, 176, 192, 208, 256>(list);
  Dense<>::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 112, 120, 128>(list);
  Dense<>::add<Accumulation::kPipelined, Schedule::kPingPong, 128, 96>(list);
}

}  // namespace fp8::gemm::sm90

// Ping-pong kernels for E4M3, with fast accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_ping_pong(KernelList& list) {
  Dense<>::add<Accumulation::kFast, Schedule::kPingPong, 128, 104, 112, 120, 128, 136, 144, 152,
               160, 168, 176>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kPingPong, 192, 80, 88, 96, 104, 112>(list);
}

}  // namespace fp8::gemm::sm90

// Sparse E4M3 kernels with fast accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_sparse_fast(KernelList& list) {
  Sparse<>::add<Accumulation::kFast, Schedule::kSolo, 64, 8, 16, 32, 64, 128>(list);
  Sparse<>::add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 32, 64, 96, 120, 128, 176,
                192, 232, 256>(list);
  Sparse<>::add<Accumulation::kFast, Schedule::kCooperative, 256, 80, 128>(list);
}

}  // namespace fp8::gemm::sm90

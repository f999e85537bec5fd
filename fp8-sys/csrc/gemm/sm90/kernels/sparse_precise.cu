// Sparse E4M3 kernels with precise accumulation.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_sparse_precise(KernelList& list) {
  Sparse<>::add<Accumulation::kPipelined, Schedule::kSolo, 64, 16, 32, 64>(list);
  Sparse<>::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64, 120, 128>(list);
  Sparse<>::add<Accumulation::kPipelined, Schedule::kCooperative, 256, 96>(list);
  Sparse<>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 192, 208>(list);
  Sparse<>::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 128>(list);
}

}  // namespace fp8::gemm::sm90

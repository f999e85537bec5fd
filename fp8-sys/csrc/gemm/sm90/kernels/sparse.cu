// Kernels for a 2:4 sparse B.
#include "gemm/sm90/kernels/e5m2.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_sparse(KernelList& list) {
  Sparse<>::add<Accumulation::kFast, Schedule::kSolo, 64, 16, 32, 64, 128>(list);
  Sparse<>::add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 32, 96, 128, 176, 192, 232,
                256>(list);
  Sparse<>::add<Accumulation::kPipelined, Schedule::kSolo, 64, 16, 32, 64>(list);
  Sparse<>::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64, 128>(list);
  Sparse<>::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 192, 208>(list);
  Sparse<>::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 128>(list);
  add_e5m2_pairs<true>(list);
}

}  // namespace fp8::gemm::sm90

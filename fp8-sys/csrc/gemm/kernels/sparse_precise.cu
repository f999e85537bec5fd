// Sparse E4M3 kernels with promoted sums.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_sparse_precise(KernelList& list) {
  Sparse<>::add<Sums::kPipelined, Schedule::kSolo, 64, 16, 32, 64>(list);
  Sparse<>::add<Sums::kPipelined, Schedule::kCooperative, 128, 64, 120, 128>(list);
  Sparse<>::add<Sums::kPipelined, Schedule::kCooperative, 256, 96>(list);
  Sparse<>::add<Sums::kPromoted, Schedule::kCooperative, 128, 192>(list);
  Sparse<>::add<Sums::kPromoted, Schedule::kCooperative, 256, 128>(list);
}

}  // namespace fp8::gemm

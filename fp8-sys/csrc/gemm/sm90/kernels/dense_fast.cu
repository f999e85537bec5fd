// E4M3 kernels with fast accumulation.
//
// A GEMM takes about as long as its waves of tiles, however full the last one is. So the widths are
// close together, and the planner can find one that fills it.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_dense_fast(KernelList& list) {
  Dense<>::add<Accumulation::kFast, Schedule::kSolo, 64, 8, 16, 32, 40, 48, 56, 64, 72, 80, 96,
               112>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 32, 48, 64, 72, 80, 88, 96,
               104, 112, 120, 128, 136, 144, 160, 176, 184, 192, 200, 208, 216, 224, 232, 240, 248,
               256>(list);
  Dense<>::add<Accumulation::kFast, Schedule::kCooperative, 256, 128>(list);
}

}  // namespace fp8::gemm::sm90

// A few dense kernels for each pair of formats with an E5M2 side.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {
namespace {

template <class Kernels>
void add_basics(KernelList& list) {
  Kernels::template add<Sums::kFast, Schedule::kSolo, 64, 32>(list);
  Kernels::template add<Sums::kFast, Schedule::kCooperative, 128, 256>(list);
  Kernels::template add<Sums::kPipelined, Schedule::kSolo, 64, 32>(list);
  Kernels::template add<Sums::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

}  // namespace

void add_dense_e5m2(KernelList& list) {
  add_basics<Dense<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>>(list);
  add_basics<Dense<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>>(list);
  add_basics<Dense<FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>>(list);
}

}  // namespace fp8::gemm

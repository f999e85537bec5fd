// Kernels for a 2:4 sparse B.
#include "gemm/sm80/kernel/gemm.cuh"
#include "gemm/sm80/kernels/list.h"

namespace fp8::gemm::sm80 {

void add_sparse(KernelList& list) {
  using E4M3 = Kernels<true, FP8_DTYPE_E4M3, FP8_DTYPE_E4M3>;
  E4M3::add<32, 16, 1, 1>(list);
  E4M3::add<64, 32, 2, 1>(list);
  E4M3::add<128, 128, 2, 4>(list);
  Kernels<true, kEitherFormat, kEitherFormat>::add<64, 32, 2, 1>(list);
}

}  // namespace fp8::gemm::sm80

// Kernels for two dense operands of FP8.
#include "gemm/sm80/kernel/gemm.cuh"
#include "gemm/sm80/kernels/list.h"

namespace fp8::gemm::sm80 {

void add_dense(KernelList& list) {
  using E4M3 = Kernels<false, FP8_DTYPE_E4M3, FP8_DTYPE_E4M3>;
  E4M3::add<32, 8, 1, 1>(list);
  E4M3::add<32, 16, 1, 1>(list);
  E4M3::add<64, 16, 1, 1>(list);
  E4M3::add<128, 16, 4, 1>(list);
  E4M3::add<64, 32, 2, 1>(list);
  E4M3::add<128, 64, 4, 1>(list);
  E4M3::add<128, 128, 2, 4>(list);
  E4M3::add<256, 128, 4, 2, 64, false>(list);

  using Either = Kernels<false, kEitherFormat, kEitherFormat>;
  Either::add<32, 16, 1, 1>(list);
  Either::add<128, 128, 2, 4>(list);
}

}  // namespace fp8::gemm::sm80

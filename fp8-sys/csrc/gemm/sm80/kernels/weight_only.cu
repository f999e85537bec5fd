// Kernels for FP8 weights against f16 or bf16 activations.
#include "gemm/sm80/kernel/gemm.cuh"
#include "gemm/sm80/kernels/list.h"

namespace fp8::gemm::sm80 {
namespace {

template <fp8_dtype Activations>
void add_for(KernelList& list) {
  using E4M3 = Kernels<false, Activations, FP8_DTYPE_E4M3>;
  E4M3::template add<32, 8, 1, 1>(list);
  E4M3::template add<32, 16, 1, 1>(list);
  E4M3::template add<64, 16, 2, 1>(list);
  E4M3::template add<128, 16, 4, 1>(list);
  E4M3::template add<64, 32, 2, 1>(list);
  E4M3::template add<64, 64, 2, 1, 64>(list);
  E4M3::template add<128, 64, 4, 1, 64>(list);
  E4M3::template add<256, 128, 8, 1, 64, false>(list);
  Kernels<false, Activations, FP8_DTYPE_E5M2>::template add<64, 32, 2, 1>(list);
}

}  // namespace

void add_weight_only(KernelList& list) {
  add_for<FP8_DTYPE_F16>(list);
  add_for<FP8_DTYPE_BF16>(list);
}

}  // namespace fp8::gemm::sm80

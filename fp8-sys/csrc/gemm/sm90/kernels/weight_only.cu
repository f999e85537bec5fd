// Kernels for FP8 weights against f16 or bf16 activations.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {
namespace {

template <fp8_dtype Activations>
void add_for(KernelList& list) {
  using E4M3 = Dense<FP8_DTYPE_E4M3, Activations>;
  using E5M2 = Dense<FP8_DTYPE_E5M2, Activations>;
  E4M3::template add<Accumulation::kFast, Schedule::kSolo, 64, 16>(list);
  E4M3::template add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 32, 64, 128, 192, 256>(
      list);
  E5M2::template add<Accumulation::kFast, Schedule::kCooperative, 128, 16, 128>(list);

  using BlockE4M3 = BlockScaled<Scales::k2D, FP8_DTYPE_E4M3, Activations>;
  using BlockE5M2 = BlockScaled<Scales::k2D, FP8_DTYPE_E5M2, Activations>;
  BlockE4M3::template add<Accumulation::kPromoted, Schedule::kSolo, 64, 16>(list);
  BlockE4M3::template add<Accumulation::kPromoted, Schedule::kCooperative, 128, 16, 64, 160>(list);
  BlockE5M2::template add<Accumulation::kPromoted, Schedule::kCooperative, 128, 64>(list);
}

}  // namespace

void add_weight_only(KernelList& list) {
  add_for<FP8_DTYPE_F16>(list);
  add_for<FP8_DTYPE_BF16>(list);
}

}  // namespace fp8::gemm::sm90

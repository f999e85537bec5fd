// Kernels for two operands in groups of 1×128. They also serve blocks, in any pair of formats.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {
namespace {

template <fp8_dtype RowFormat, fp8_dtype ColFormat>
void add_pair(KernelList& list) {
  using Kernels = BlockScaled<Scales::kBothGroups, RowFormat, ColFormat>;
  Kernels::template add<Sums::kPipelined, Schedule::kSolo, 64, 32>(list);
  Kernels::template add<Sums::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

}  // namespace

void add_group_scaled(KernelList& list) {
  add_pair<FP8_DTYPE_E4M3, FP8_DTYPE_E4M3>(list);
  add_pair<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>(list);
  add_pair<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>(list);
  add_pair<FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>(list);
}

}  // namespace fp8::gemm

// Kernels for two operands in 1×128 blocks. They also serve a B in 128×128 blocks, in any pair of
// formats.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {
namespace {

template <fp8_dtype RowFormat, fp8_dtype ColFormat>
void add_pair(KernelList& list) {
  using Set = BlockScaled<Scales::k1D1D, RowFormat, ColFormat>;
  Set::template add<Accumulation::kPipelined, Schedule::kSolo, 64, 32>(list);
  Set::template add<Accumulation::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

}  // namespace

void add_block_scaled_1d1d(KernelList& list) {
  using Large = BlockScaled<Scales::k1D1D>;
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 96, 112>(list);
  Large::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64>(list);
  add_pair<FP8_DTYPE_E4M3, FP8_DTYPE_E4M3>(list);
  add_pair<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>(list);
  add_pair<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>(list);
  add_pair<FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>(list);
}

}  // namespace fp8::gemm::sm90

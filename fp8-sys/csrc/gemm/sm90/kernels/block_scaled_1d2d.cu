// E4M3 kernels for A in blocks of 1×128 against B in blocks of 128×128.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {

void add_block_scaled_1d2d(KernelList& list) {
  using Small = BlockScaled<Scales::k2D1D>;
  using Large = BlockScaled<Scales::k1D2D>;
  Small::add<Accumulation::kPipelined, Schedule::kSolo, 64, 16, 32, 64>(list);
  Small::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 16, 32, 64, 96>(list);
  Large::add<Accumulation::kPipelined, Schedule::kSolo, 64, 64>(list);
  Large::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64, 96, 128>(list);
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 192, 256>(list);
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 112, 128>(list);
}

}  // namespace fp8::gemm::sm90

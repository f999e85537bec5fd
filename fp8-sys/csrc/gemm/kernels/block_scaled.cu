// E4M3 kernels for A in groups of 1×128 against B in blocks of 128×128.
#include "gemm/kernel/gemm.cuh"
#include "gemm/kernels/list.h"

namespace fp8::gemm {

void add_block_scaled(KernelList& list) {
  using Narrow = BlockScaled<Scales::kColGroups>;
  using Wide = BlockScaled<Scales::kRowGroups>;
  Narrow::add<Sums::kPipelined, Schedule::kSolo, 64, 16, 32, 64>(list);
  Narrow::add<Sums::kPipelined, Schedule::kCooperative, 128, 16, 32, 64, 96>(list);
  Wide::add<Sums::kPipelined, Schedule::kSolo, 64, 64>(list);
  Wide::add<Sums::kPipelined, Schedule::kCooperative, 128, 64, 96, 128>(list);
  Wide::add<Sums::kPromoted, Schedule::kCooperative, 128, 192>(list);
  Wide::add<Sums::kPromoted, Schedule::kCooperative, 256, 128>(list);
}

}  // namespace fp8::gemm

// Kernels for A in blocks of 1×128.
#include "gemm/sm90/kernel/gemm.cuh"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {
namespace {

// Against an E4M3 B in blocks of 128×128.
void add_1d2d(KernelList& list) {
  using Small = BlockScaled<Scales::k2D1D>;
  using Large = BlockScaled<Scales::k1D2D>;
  Small::add<Accumulation::kPipelined, Schedule::kSolo, 64, 16, 32>(list);
  Small::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 16, 32, 64>(list);
  Large::add<Accumulation::kPipelined, Schedule::kSolo, 64, 64>(list);
  Large::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64, 96, 128>(list);
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 128, 192, 256>(list);
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 128>(list);
}

// Against a B in blocks of 1×128. These also serve one in blocks of 128×128.
template <fp8_dtype RowFormat, fp8_dtype ColFormat>
void add_1d1d(KernelList& list) {
  using Set = BlockScaled<Scales::k1D1D, RowFormat, ColFormat>;
  Set::template add<Accumulation::kPipelined, Schedule::kSolo, 64, 32>(list);
  Set::template add<Accumulation::kPipelined, Schedule::kCooperative, 128, 128>(list);
}

}  // namespace

void add_block_scaled(KernelList& list) {
  add_1d2d(list);
  using Large = BlockScaled<Scales::k1D1D>;
  Large::add<Accumulation::kPromoted, Schedule::kCooperative, 256, 96, 112>(list);
  Large::add<Accumulation::kPipelined, Schedule::kCooperative, 128, 64>(list);
  add_1d1d<FP8_DTYPE_E4M3, FP8_DTYPE_E4M3>(list);
  add_1d1d<FP8_DTYPE_E4M3, FP8_DTYPE_E5M2>(list);
  add_1d1d<FP8_DTYPE_E5M2, FP8_DTYPE_E4M3>(list);
  add_1d1d<FP8_DTYPE_E5M2, FP8_DTYPE_E5M2>(list);
}

}  // namespace fp8::gemm::sm90

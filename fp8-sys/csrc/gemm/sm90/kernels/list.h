// Every compiled GEMM kernel. They are spread over translation units that compile in parallel.
#pragma once

#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

void add_dense_fast_small(KernelList& list);
void add_dense_fast_large(KernelList& list);
void add_dense_precise_small(KernelList& list);
void add_dense_precise_large(KernelList& list);
void add_dense_e5m2(KernelList& list);
void add_dense_training(KernelList& list);
void add_block_scaled_1d2d(KernelList& list);
void add_block_scaled_1d1d(KernelList& list);
void add_gated(KernelList& list);
void add_weight_only(KernelList& list);
void add_sparse_fast(KernelList& list);
void add_sparse_precise(KernelList& list);
void add_sparse_e5m2(KernelList& list);

}  // namespace fp8::gemm::sm90

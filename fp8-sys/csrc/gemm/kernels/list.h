// Every compiled GEMM kernel. They are spread over translation units that compile in parallel.
#pragma once

#include "gemm/shape.h"

namespace fp8::gemm {

void add_dense_fast_narrow(KernelList& list);
void add_dense_fast_wide(KernelList& list);
void add_dense_precise_narrow(KernelList& list);
void add_dense_precise_wide(KernelList& list);
void add_dense_e5m2(KernelList& list);
void add_dense_training(KernelList& list);
void add_block_scaled(KernelList& list);
void add_group_scaled(KernelList& list);
void add_weight_only(KernelList& list);
void add_sparse_fast(KernelList& list);
void add_sparse_precise(KernelList& list);
void add_sparse_e5m2(KernelList& list);

}  // namespace fp8::gemm

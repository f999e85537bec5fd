// Every compiled GEMM kernel. They are spread over translation units that compile in parallel.
// Each unit takes about 15 seconds to parse, and each kernel 2 to 10 more.
#pragma once

#include "gemm/sm90/shape.h"

namespace fp8::gemm::sm90 {

void add_dense_fast(KernelList& list);
void add_dense_ping_pong(KernelList& list);
void add_dense_precise(KernelList& list);
void add_dense_e5m2(KernelList& list);
void add_block_scaled(KernelList& list);
void add_gated(KernelList& list);
void add_weight_only(KernelList& list);
void add_sparse(KernelList& list);

}  // namespace fp8::gemm::sm90

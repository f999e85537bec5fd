// Every compiled GEMM kernel. A driver compiles the PTX of a whole translation unit at once.
#pragma once

#include "gemm/sm80/shape.h"

namespace fp8::gemm::sm80 {

void add_dense(KernelList& list);
void add_weight_only(KernelList& list);
void add_sparse(KernelList& list);

}  // namespace fp8::gemm::sm80

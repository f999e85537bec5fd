// Dense kernels with an E5M2 side.
#include "gemm/kernels/e5m2.cuh"
#include "gemm/kernels/list.h"

void fp8::gemm::add_dense_e5m2(KernelList& list) { add_e5m2_pairs<false>(list); }

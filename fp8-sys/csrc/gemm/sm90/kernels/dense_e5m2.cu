// Dense kernels with an E5M2 side.
#include "gemm/sm90/kernels/e5m2.cuh"
#include "gemm/sm90/kernels/list.h"

void fp8::gemm::sm90::add_dense_e5m2(KernelList& list) { add_e5m2_pairs<false>(list); }

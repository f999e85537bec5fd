// A GEMM whose output has unaligned rows, restated as GEMMs that store almost all of it aligned.
#pragma once

#include <vector>

#include "gemm/arguments.h"

namespace fp8::gemm {

// Calls that together, in order, do the work of `call`. There are none if it is best left whole.
std::vector<Call> realign(const Call& call);

}  // namespace fp8::gemm

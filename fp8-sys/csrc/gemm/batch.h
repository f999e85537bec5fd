// The rules for a batched or a grouped GEMM.
#pragma once

#include "gemm/arguments.h"

namespace fp8::gemm {

// Copies `args.batch` into the call, and checks all of it that does not depend on the matrices.
void read_batch(Call& call);

// Checks the strides of a call whose first GEMM is checked, and widens its regions and its problem
// to the whole batch.
void check_batch(Call& call, Engine engine);

}  // namespace fp8::gemm

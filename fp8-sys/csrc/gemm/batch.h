// The rules for a batched or a grouped GEMM.
#pragma once

#include "gemm/arguments.h"

namespace fp8::gemm {

// Checks all that does not depend on the matrices.
void check_batch_fields(Call& call);

// Checks the strides of a call whose first GEMM is checked, and widens its regions and its problem
// to the whole batch.
void check_batch(Call& call, Engine engine);

}  // namespace fp8::gemm

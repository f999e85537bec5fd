// The rules for a batched or a grouped GEMM.
#pragma once

#include <vector>

#include "gemm/arguments.h"

namespace fp8::gemm {

// Checks all that does not depend on the matrices.
void check_batch_fields(Call& call);

// Checks the strides of a call whose first GEMM is checked, and widens its regions and its problem
// to the whole batch.
void check_batch(Call& call, Engine engine);

// Checks a copy of a grouped call's offsets or counts.
void check_ends(const Call& call, const std::vector<int32_t>& ends);

}  // namespace fp8::gemm
